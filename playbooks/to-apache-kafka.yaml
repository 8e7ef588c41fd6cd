# From Kafka 2.1 or later to Apache Kafka 4, with Ferry as the bridge. When this has finished,
# docs/handover.md replaces each Ferry node; `migrate verify` then still proves the data.
#
#   SOURCE=old:9092 DESTINATION=new:9092 migrate run playbooks/to-apache-kafka.yaml

name: to-apache-kafka
source:
  bootstrap: ${SOURCE}
destination:
  bootstrap: ${DESTINATION}
steps:
  - preflight
  - create_mirror
  - discover_topics
  - wait_for_lag: { below: 10000, timeout: 24h }
  - verify_data
  - confirm: Stop the producers and consumers. Are they stopped?
  - wait_for_zero_lag: { timeout: 5m }
  - verify_data
  - stop_mirror
  - verify_offsets
  - verify_groups
  - confirm: Start them on the new cluster. Are they running?
  - delete_mirror
  - verify_handover
