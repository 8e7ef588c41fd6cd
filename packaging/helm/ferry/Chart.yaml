apiVersion: v2
name: ferry
description: A Ferry cluster, and a Job that migrates a Kafka cluster to it
version: 0.1.0
