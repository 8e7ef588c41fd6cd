//! Tests and benchmarks against real Apache Kafka and real clients.
