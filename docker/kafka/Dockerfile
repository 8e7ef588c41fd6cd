# One Apache Kafka release for tests: broker, clients and tools. Built by `build`, beside this file.
# The base needs a shell, and `java` and `javac` on its PATH.
ARG BASE_IMAGE=eclipse-temurin:17-jdk
FROM ${BASE_IMAGE}

COPY libs /opt/kafka/libs
COPY kafka-run /usr/local/bin/kafka-run
ENTRYPOINT ["kafka-run"]
