//! What is counted of requests.

use std::time::Duration;

use kafka_protocol::ResponseError;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

type Label<T> = [(&'static str, T); 1];

#[derive(Debug)]
pub(crate) struct RequestMetrics {
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub produced_records: Counter,
    pub refused_writes: Family<Label<String>, Counter>,
    pub request_seconds: Family<Label<&'static str>, Histogram>,
}

impl Default for RequestMetrics {
    fn default() -> Self {
        let from_100_microseconds = || Histogram::new(exponential_buckets(0.0001, 4.0, 10));
        let metrics = Self {
            received_bytes: Counter::default(),
            sent_bytes: Counter::default(),
            produced_records: Counter::default(),
            refused_writes: Family::default(),
            request_seconds: Family::new_with_constructor(from_100_microseconds),
        };
        // A counter that first appears above zero shows no rate, so its alert would miss the errors.
        metrics.refused_writes_with(ResponseError::KafkaStorageError);
        metrics
    }
}

impl RequestMetrics {
    pub fn observe_request(&self, api: &'static str, took: Duration) {
        self.request_seconds.get_or_create(&[("api", api)]).observe(took.as_secs_f64());
    }

    pub fn refused_writes_with(&self, error: ResponseError) -> Counter {
        self.refused_writes.get_or_create(&[("error", format!("{error:?}"))]).clone()
    }
}
