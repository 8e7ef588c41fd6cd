//! Mirroring between two nodes, and from a scripted source.

mod barrier;
mod cli;
mod copy;
mod damage;
mod evidence;
mod faults;
mod forwarding;
mod old_source;
mod pace;
mod restart;
mod seal;
mod sync;
mod sync_source;
mod synchronous;
mod vouched;

use ferry_client::{Isolation, OffsetSpec, Properties};
use ferry_wire::batch::{Batch, batches};
use ferry_wire::mirror::{FailureKind, MirrorState, MirroredPartition, SteerAction};
use ferry_wire::{Offset, TopicPartition};

use crate::support::*;

/// Keeps refreshes and retries from slowing the tests down.
const BRISK: [(&str, &str); 4] = [
    ("mirror.metadata.refresh.interval.ms", "100"),
    ("mirror.failed.retry.max.backoff.ms", "200"),
    ("mirror.failed.retry.max.attempts", "1000"),
    ("mirror.state.topic.num.partitions", "2"),
];

async fn two_nodes() -> (TestNode, TestNode) {
    let source = TestNode::with(&[("offsets.topic.num.partitions", "2")]);
    tokio::join!(source, destination())
}

async fn destination() -> TestNode {
    TestNode::with(&[&BRISK[..], &[("offsets.topic.num.partitions", "2")]].concat()).await
}

fn settings(source: &str, more: &[(&str, &str)]) -> Properties {
    let pairs = [("bootstrap.servers", source), ("fetch.wait.max.ms", "50")];
    pairs.iter().chain(more).map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

/// Every test's mirror is named "m".
impl Client {
    async fn mirror(&self, source: &str, topics: &str, more: &[(&str, &str)]) {
        self.cluster.create_mirror("m", &settings(source, more)).await.unwrap();
        self.cluster.start_mirror("m", topics, "").await.unwrap();
    }

    /// Waits until every partition of the topic passes, and returns them.
    async fn until(
        &self,
        topic: &str,
        passes: impl Fn(&MirroredPartition) -> bool,
    ) -> Vec<MirroredPartition> {
        let mut last = None;
        eventually(&format!("{topic} is as expected"), async || {
            let mut mirrors = self.cluster.describe_mirrors(Some("m")).await.unwrap();
            let found = mirrors.remove(0).topics.into_iter().find(|each| each.name == topic)?;
            let waiting = found.partitions.iter().find(|each| !passes(each)).cloned();
            if waiting.is_some() && waiting != last {
                println!("waiting for {waiting:?}");
                last.clone_from(&waiting);
            }
            waiting.is_none().then_some(found.partitions)
        })
        .await
    }

    async fn copied_up_to(&self, topic: &str, end: i64) -> MirroredPartition {
        let there = |each: &MirroredPartition| each.source_offset.0 == end && each.lag() == Some(0);
        self.until(topic, there).await.remove(0)
    }

    /// Returns the message.
    async fn fails_for_good(&self, topic: &str, kind: FailureKind) -> String {
        let failed = self.until(topic, |each| each.needs_operator).await.remove(0);
        assert_eq!((failed.state, failed.failure, failed.lag()), (MirrorState::Failed, kind, None));
        failed.error_message.unwrap()
    }

    async fn stop(&self, topic: &str) -> Vec<MirroredPartition> {
        self.cluster.stop_mirror("m", Some(topic)).await.unwrap();
        self.until(topic, |each| each.state == MirrorState::Stopped).await
    }

    /// Returns once "t" is no longer fetched.
    async fn pause(&self) {
        self.cluster.steer_mirror("m", SteerAction::Pause, None).await.unwrap();
        self.until("t", |each| each.state == MirrorState::Paused).await;
    }

    async fn log_start(&self, name: &TopicPartition) -> Offset {
        let starts = self.cluster.list_offsets(std::slice::from_ref(name), OffsetSpec::Earliest);
        starts.await.all().unwrap()[name]
    }

    /// A partition's start offset, and its bytes from there up to `end`.
    async fn log(&self, topic: &str, partition: i32, end: i64) -> (i64, Vec<u8>) {
        let name = TopicPartition::new(topic, partition);
        let start = self.log_start(&name).await;
        let (mut next, mut bytes) = (start, Vec::new());
        while next < Offset(end) {
            let fetched = self.cluster.fetch(&name, next, 1 << 24, Isolation::ReadUncommitted);
            let records = fetched.await.unwrap().records;
            assert!(!records.is_empty(), "{name} ends at {next}");
            let wanted = |batch: &Batch<'_>| batch.base_offset() < Offset(end);
            for batch in batches(&records).map_while(Result::ok).take_while(wanted) {
                bytes.extend(batch.bytes());
                next = batch.next_offset();
            }
        }
        (start.0, bytes)
    }

    async fn trim(&self, topic: &str, before: i64) {
        let before = [(TopicPartition::new(topic, 0), Offset(before))].into();
        self.cluster.delete_records(&before).await.all().unwrap();
    }
}
