name: example
source:
  bootstrap: 127.0.0.1:19092
destination:
  bootstrap: 127.0.0.1:19201,127.0.0.1:19202,127.0.0.1:19203
steps:
  - run: sleep 10 # The old cluster is still starting.
  - create_mirror: { config: { replication.factor: "3" } }
  - discover_topics
  - wait_for_zero_lag: { quiet_for: 5s } # Until the traffic ends.
  - verify_data
  - stop_mirror
  - verify_offsets
  - verify_groups
