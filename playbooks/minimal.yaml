# The shortest useful migration, for applications that are already stopped.
#
#   SOURCE=old:9092 DESTINATION=new:9092 migrate run playbooks/minimal.yaml

name: minimal
source:
  bootstrap: ${SOURCE}
destination:
  bootstrap: ${DESTINATION}
steps:
  - preflight
  - create_mirror
  - discover_topics
  - wait_for_zero_lag
  - verify_data
  - stop_mirror
  - verify_offsets
  - verify_groups
