# Copies and verifies while the applications run, so that they pause only for the last few records.
# To script the pause, replace each `confirm` with `run: ./script.sh`.
#
#   SOURCE=old:9092 DESTINATION=new:9092 migrate run playbooks/live-cutover.yaml

name: live-cutover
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
  - confirm: Stop the producers and consumers. Are they stopped?
  - wait_for_zero_lag: { quiet_for: 2s, timeout: 5m }
  - verify_data # The last moment at which a difference costs nothing.
  - stop_mirror
  - verify_offsets
  - verify_groups
  - confirm: Start them on the new cluster. Are they running?
  - mirror_back: { required: false } # Keeps the old cluster up to date, if the rights allow it.
