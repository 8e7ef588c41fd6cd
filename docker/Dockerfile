# Ferry, from a release archive. `build`, beside this file, makes the context.
# The base needs bash, and a glibc as new as the one that the archive was built against.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

COPY ferry /opt/ferry
COPY ferry-ready /opt/ferry/bin/
# The second is where files for Apache Kafka's image often put the data. Both work with any --user.
RUN install -d -o 10001 -g 10001 -m 1777 /var/lib/ferry /var/lib/kafka/data
USER 10001:10001
WORKDIR /var/lib/ferry
VOLUME /var/lib/ferry

# The second gives the broker the image's defaults, which any file or variable overrides.
ENV PATH=/opt/ferry/bin:$PATH FERRY_IMAGE_ROOT=/
EXPOSE 9092 9404

HEALTHCHECK --interval=5s --start-period=60s CMD ["ferry-ready"]
CMD ["ferry-broker", "start"]
