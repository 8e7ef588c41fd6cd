# After failover.yaml, returns to the cluster that failed. Both clusters must be Ferry.
# Only what is new is copied. What the old cluster took and never handed on is cut from it, and named.
# The sides are the other way round now: SOURCE is the cluster that took over.
#
#   SOURCE=new:9092 DESTINATION=old:9092 migrate run playbooks/failback.yaml

name: failback
source:
  bootstrap: ${SOURCE}
destination:
  bootstrap: ${DESTINATION}
steps:
  - preflight
  - confirm: Records that the failover left behind will be deleted for good. Fail back?
  - create_mirror
  - discover_topics
  - wait_for_lag: { below: 1000 }
  - verify_data
  - verify_configs
  - confirm: Stop the producers and consumers. Are they stopped?
  - wait_for_zero_lag: { timeout: 5m }
  - verify_data
  - stop_mirror
  - verify_offsets
  - verify_groups
  - confirm: Start them on the old cluster. Are they running?
