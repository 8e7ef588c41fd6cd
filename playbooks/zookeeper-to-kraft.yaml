# A whole cluster on ZooKeeper, with its users, quotas and ACLs. `migrate init` writes one like it.
#
#   SOURCE=old:9092 ZOOKEEPER=zk:2181 DESTINATION=new:9092 migrate run playbooks/zookeeper-to-kraft.yaml

name: zookeeper-to-kraft
source:
  bootstrap: ${SOURCE}
  zookeeper: ${ZOOKEEPER}
destination:
  bootstrap: ${DESTINATION}
max_pause: 15m # Past this, the run lifts its fence and calls the cutover off.
steps:
  - preflight
  - copy_users
  - copy_quotas
  - throttle: 50MB # For each destination broker.
  - create_mirror
  - discover_topics
  - wait_for_lag: { below: 10000, timeout: 24h }
  - verify_data
  - verify_configs
  - verify_acls
  - throttle: off
  - confirm: The copy is ready. Begin the cutover?
  - verify_data # Only what is new, to keep the pause short.
  - confirm: Stop the producers and consumers. Are they stopped?
  - fence_source
  - wait_for_zero_lag: { timeout: 5m }
  - verify_data
  - stop_mirror
  - verify_offsets
  - verify_groups
  - confirm: Start them on the new cluster. Are they running?
  - verify_configs
  - verify_acls
  - mirror_back: { required: false } # Keeps the old cluster up to date, if the rights allow it.
