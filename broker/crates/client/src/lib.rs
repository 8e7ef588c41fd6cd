//! An async client for Kafka 2.1 and later.
