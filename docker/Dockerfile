# Ferry, from a release archive. `build`, beside this file, makes the context.
# The base needs bash, and a glibc as new as the one that the archive was built against.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

COPY ferry /opt/ferry
COPY ferry-start /opt/ferry/bin/
# The second is where files for Apache Kafka's image often put the data.
RUN install -d -o 10001 -g 10001 /var/lib/ferry /var/lib/kafka/data
USER 10001:10001
WORKDIR /var/lib/ferry
VOLUME /var/lib/ferry

ENV PATH=/opt/ferry/bin:$PATH \
    KAFKA_LOG_DIRS=/var/lib/ferry/data \
    KAFKA_LISTENERS=PLAINTEXT://:9092 \
    KAFKA_METRICS_LISTENER=0.0.0.0:9404
EXPOSE 9092 9404

# Asks /ready with bash alone, so that the image needs no HTTP client.
HEALTHCHECK --interval=5s --start-period=60s CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/${KAFKA_METRICS_LISTENER##*:} && printf 'GET /ready HTTP/1.0\\r\\n\\r\\n' >&3 && read -r _ status _ <&3 && [[ $status == 200 ]]"]
CMD ["ferry-start"]
