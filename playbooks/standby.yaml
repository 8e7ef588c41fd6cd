# Starts a copy and leaves it running, ready for failover.yaml.
#
#   SOURCE=old:9092 DESTINATION=new:9092 migrate run playbooks/standby.yaml

name: standby
source:
  bootstrap: ${SOURCE}
destination:
  bootstrap: ${DESTINATION}
steps:
  - preflight
  - create_mirror
  - discover_topics
  - wait_for_lag: { below: 1000 }
  - sync_groups
  - verify_data
