# Moves every application by an ordinary rolling restart, and then switches while they all run.
# `migrate demo` runs this file.
#
#   SOURCE=old:9092 DESTINATION=new:9092 migrate run playbooks/no-stop.yaml

name: no-stop
source:
  bootstrap: ${SOURCE}
destination:
  bootstrap: ${DESTINATION}
topics:
  include: [".*"]
  exclude: ["tmp-.*"]
steps:
  - preflight
  - create_mirror
  - discover_topics
  - wait_for_lag: { below: 1000, timeout: 24h }
  - verify_data # The bulk. A later verify_data reads only what is new.
  - forward_clients
  - confirm:
      question: Restart each application against the new cluster. Have they all moved?
      timeout: 90d
  - wait_for_clients: { quiet_for: 10s } # Raise it past the longest silence of any producer.
  - verify_data # The last moment at which a difference costs nothing.
  - switch_over
  - verify_offsets
  - verify_groups
  - verify_data
  - mirror_back: { required: false } # Keeps the old cluster up to date, if the rights allow it.
