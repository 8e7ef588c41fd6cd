# Copies everything at once, then moves the applications a few at a time.
# `migrate init` proposes waves. In a `run` step, MIGRATE_WAVE holds the wave's name.
#
#   export SOURCE=old:9092 DESTINATION=new:9092
#   migrate run playbooks/waves.yaml --wave orders   # one wave, in any order
#   migrate run playbooks/waves.yaml                 # all that is left

name: waves
source:
  bootstrap: ${SOURCE}
destination:
  bootstrap: ${DESTINATION}
max_pause: 15m # For each wave.
steps:
  - preflight
  - create_mirror
  - discover_topics
  - wait_for_lag
  - verify_data
  - wave:
      name: orders
      topics: ["orders.*"]
      steps: &cutover
        - confirm: Begin this wave?
        - verify_data
        - confirm: Stop its producers and consumers. Are they stopped?
        - fence_source
        - wait_for_zero_lag: { timeout: 5m }
        - verify_data
        - stop_mirror
        - verify_offsets
        - verify_groups
        - confirm: Start them on the new cluster. Are they running?
        - verify_configs
  - wave:
      name: rest # With no `topics`, it takes all that are left, and any that came too late for their wave.
      steps: *cutover
  - delete_mirror
