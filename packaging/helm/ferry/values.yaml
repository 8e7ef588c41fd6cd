# The cluster's id. It is required, and cannot change. `ferry-broker random-uuid` makes one.
clusterId: ""

image:
  # Build it with docker/build, and push it to a registry that your nodes can reach.
  name: ferry:latest
  pullPolicy: IfNotPresent
  pullSecrets: []

# Every pod is a broker.
replicas: 3
# The first pods are the quorum's static voters too. Their number cannot change.
controllers: 3

clusterDomain: cluster.local

listeners:
  clients: { port: 9092, protocol: PLAINTEXT }
  # A NetworkPolicy lets only the cluster's own pods reach these two.
  internal: { port: 9094, protocol: PLAINTEXT }
  controller: { port: 9093, protocol: PLAINTEXT }
metricsPort: 9404
networkPolicy: true

# Further broker configs. Name a secret as ${env:NAME} or by its file, since these go into a ConfigMap.
config: {}
# Each Secret is mounted at /etc/ferry/secrets/NAME.
secrets: []
# The keys of each Secret become variables.
secretVariables: []

storage:
  size: 100Gi
  className: ""

resources: {}
nodeSelector: {}
tolerations: []
# A pod hands over its partitions and syncs every log before it exits.
terminationGracePeriodSeconds: 300
# An update waits this long after each pod, so that it can rejoin its ISRs.
minReadySeconds: 60

migration:
  # The playbook's text. With one, a Job runs it: --set-file migration.playbook=migration.yaml
  playbook: ""
  # As above, for the files and variables that the playbook names.
  secrets: []
  secretVariables: []
  # This volume holds the journal and the reports, and outlasts the release.
  storage:
    size: 5Gi
    className: ""
  resources: {}
