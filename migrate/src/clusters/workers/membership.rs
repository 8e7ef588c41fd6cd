//! A worker's place in the consumer group.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::results_topic;
use crate::clusters::librdkafka;
use crate::clusters::migration::Migration;
use crate::failure::{Failure, Result};
use crate::judge::workers_group;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);
const SETTINGS: [(&str, &str); 4] = [
    ("partition.assignment.strategy", "roundrobin"),
    // A dead worker's shares wait this long.
    ("session.timeout.ms", "10000"),
    ("heartbeat.interval.ms", "1000"),
    // The consumer is there for its assignment, and `Results` reads the topic.
    ("auto.offset.reset", "latest"),
];

pub struct Membership {
    shares: watch::Receiver<Result<BTreeSet<i32>>>,
    leaving: CancellationToken,
}

impl Membership {
    /// The topic of the results must exist.
    pub fn join(migration: &Migration<'_>) -> Result<Self> {
        let name = &migration.playbook.name;
        let group = workers_group(name);
        let cannot = |why: String| Failure::unfinished(format!("cannot join group {group}: {why}"));
        let settings = [&SETTINGS[..], &[("group.id", &group)]].concat();
        let consumer =
            librdkafka::consumer(&migration.destination.client, &settings).map_err(cannot)?;
        consumer.subscribe(&[&results_topic(name)]).map_err(|it| cannot(it.to_string()))?;

        let denied = cannot("access is denied".into())
            .remedy("Grant this client Read on that group, on the destination.");
        let (publish, shares) = watch::channel(Ok(BTreeSet::new()));
        let leaving = CancellationToken::new();
        let has_left = leaving.clone();
        std::thread::spawn(move || {
            while !has_left.is_cancelled() {
                let error = consumer.poll(POLL_INTERVAL).and_then(|polled| polled.err());
                if error.and_then(|it| it.rdkafka_error_code())
                    == Some(Code::GroupAuthorizationFailed)
                {
                    return drop(publish.send_replace(Err(denied)));
                }
                let assigned = consumer.assignment().unwrap_or_default();
                let shares = assigned.elements().iter().map(|it| it.partition()).collect();
                drop(publish.send_replace(Ok(shares)));
            }
            // The channel closes after the consumer, which `leave` waits for.
            drop(consumer);
        });
        Ok(Self { shares, leaving })
    }

    /// It is empty while the group shares the work out anew.
    pub fn shares(&self) -> Result<BTreeSet<i32>> {
        self.shares.borrow().clone()
    }

    /// The others then take over at once. If this fails, they do when the session ends.
    pub async fn leave(mut self) {
        self.leaving.cancel();
        let closed = async { while self.shares.changed().await.is_ok() {} };
        drop(timeout(LEAVE_TIMEOUT, closed).await);
    }
}
