# Makes the copy that standby.yaml began writable, even if the source is gone.
# It has that playbook's name, which is the mirror's, and so needs a journal of its own:
#
#   SOURCE=old:9092 DESTINATION=new:9092 migrate run playbooks/failover.yaml --state-dir failover

name: standby
source:
  bootstrap: ${SOURCE}
destination:
  bootstrap: ${DESTINATION}
steps:
  - confirm: Whatever has not been copied yet will be missing. Fail over?
  - stop_mirror: { force: true }
