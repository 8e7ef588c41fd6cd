# A migration between clusters with TLS, logins and ACLs, for applications that are already stopped.
# Each config is a Java client's properties file. docs/security.md lists the rights that they need.
#
#   SOURCE=old:9093 SOURCE_CONFIG=$PWD/old.properties \
#   DESTINATION=new:9093 DESTINATION_CONFIG=$PWD/new.properties migrate run playbooks/secured.yaml

name: secured
source:
  bootstrap: ${SOURCE}
  config: ${SOURCE_CONFIG}
destination:
  bootstrap: ${DESTINATION}
  config: ${DESTINATION_CONFIG}
steps:
  - preflight
  - create_mirror
  - discover_topics
  - wait_for_zero_lag
  - verify_data
  - stop_mirror
  - verify_offsets
  - verify_groups
  - delete_mirror # The destination then no longer holds the source's credentials as settings.
