# Kafka 2.1 on ZooKeeper under traffic, three Ferry nodes, and a playbook that moves it over.
# It needs the images of docker/build and docker/kafka/build, and loopback ports 12181 to 19403.
#
#   docker compose run --rm migrate

x-kafka: &kafka
  image: ferry-test-kafka:2.1.1
  network_mode: host
  hostname: localhost
  volumes: [".:/example:ro"]

x-ferry: &ferry
  image: ${FERRY_IMAGE:-ferry}
  network_mode: host

x-cluster: &cluster
  KAFKA_CLUSTER_ID: example
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:19301,2@127.0.0.1:19302,3@127.0.0.1:19303
  KAFKA_MIN_INSYNC_REPLICAS: 2

services:
  zookeeper:
    <<: *kafka
    command: org.apache.zookeeper.server.ZooKeeperServerMain /example/zookeeper.properties

  old:
    <<: *kafka
    command: kafka.Kafka /example/old.properties
    depends_on: [zookeeper]

  # Writes 200 orders a second for twenty seconds.
  traffic:
    <<: *kafka
    command: >-
      org.apache.kafka.tools.VerifiableProducer --broker-list 127.0.0.1:19092 --topic orders
      --throughput 200 --max-messages 4000
    depends_on: [old]

  ferry-1:
    <<: *ferry
    environment:
      <<: *cluster
      KAFKA_NODE_ID: 1
      KAFKA_LISTENERS: PLAINTEXT://127.0.0.1:19201,CONTROLLER://127.0.0.1:19301
      KAFKA_METRICS_LISTENER: 127.0.0.1:19401

  ferry-2:
    <<: *ferry
    environment:
      <<: *cluster
      KAFKA_NODE_ID: 2
      KAFKA_LISTENERS: PLAINTEXT://127.0.0.1:19202,CONTROLLER://127.0.0.1:19302
      KAFKA_METRICS_LISTENER: 127.0.0.1:19402

  ferry-3:
    <<: *ferry
    environment:
      <<: *cluster
      KAFKA_NODE_ID: 3
      KAFKA_LISTENERS: PLAINTEXT://127.0.0.1:19203,CONTROLLER://127.0.0.1:19303
      KAFKA_METRICS_LISTENER: 127.0.0.1:19403

  migrate:
    <<: *ferry
    command: migrate run /example/playbook.yaml --yes --state-dir state
    volumes: [".:/example:ro"]
    healthcheck: { disable: true }
    depends_on:
      traffic: { condition: service_started }
      ferry-1: { condition: service_healthy }
      ferry-2: { condition: service_healthy }
      ferry-3: { condition: service_healthy }
