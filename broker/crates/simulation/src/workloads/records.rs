//! Writes and reads one partition. A record that was acknowledged or read stays at its offset.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use ferry_env::clock;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Offset, topic_name};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, DeleteRecordsRequest, ElectLeadersRequest,
};
use rand::seq::IndexedRandom;
use tokio::time::Instant;

use super::{Calm, topics};
use crate::client::{Client, insist};
use crate::cluster::Cluster;
use crate::log_files::sound_batches;
use crate::machine::disk;
use crate::sights::Sight;

const TOPIC: &str = "records";
pub const PARTITION: &str = "records-0";
const TIME_FOR_REPAIRS: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Ledger {
    committed: RefCell<BTreeMap<Offset, String>>,
    /// The operator may have deleted what lies before it.
    deleted_to: Cell<Offset>,
    written: Cell<u32>,
}

pub async fn set_up(cluster: &Cluster) {
    topics::create(cluster, TOPIC, 1).await;
}

pub async fn run(cluster: &Cluster, calm: &Calm) {
    let ledger = Ledger::default();
    let produce = async || {
        let mut client = cluster.client();
        while calm.is_awaited_after(300).await {
            ledger.write(&mut client).await;
        }
    };
    let consume = async {
        let mut client = cluster.client();
        while calm.is_awaited_after(500).await {
            ledger.read(&mut client, ledger.some_offset()).await;
        }
    };
    let operate = async {
        let mut client = cluster.client();
        while calm.is_awaited_after(5000).await {
            ledger.operate(cluster, &mut client).await;
        }
    };
    tokio::join!(produce(), produce(), consume, operate);

    let mut client = cluster.client();
    let repairs_end = Instant::now() + TIME_FOR_REPAIRS;
    let write = async || {
        if Instant::now() > repairs_end {
            give_up_holes(cluster);
        }
        ledger.write(&mut client).await
    };
    let last = insist("a write is acknowledged", write).await;
    let mut next = ledger.deleted_to.get();
    while next <= last {
        next =
            insist("every record can be read", async || ledger.read(&mut client, next).await).await;
    }
    topics::compare_replicas(cluster, TOPIC, ledger.deleted_to.get(), |_| true).await;
}

/// A batch may be damaged before any follower has it, and only the operator can give that up. The
/// reads notice if it was committed.
fn give_up_holes(cluster: &Cluster) {
    for folder in cluster.hosts.iter().map(|host| disk::folder(*host).join(PARTITION)) {
        if ferry_log::has_holes(&folder).unwrap_or(false) {
            std::fs::write(folder.join("accept-loss"), "").unwrap();
        }
    }
}

impl Ledger {
    fn some_offset(&self) -> Offset {
        let (first, last) = (self.deleted_to.get(), self.committed.borrow().keys().last().copied());
        Offset(rand::random_range(first.0..=last.unwrap_or(first).max(first).0))
    }

    fn commit(&self, offset: Offset, value: String) {
        let before = self.committed.borrow_mut().insert(offset, value.clone());
        assert!(
            before.as_ref().is_none_or(|it| *it == value),
            "offset {offset} held {before:?}, and now {value}"
        );
    }

    async fn write(&self, client: &mut Client) -> Option<Offset> {
        let first = self.written.replace(self.written.get() + 3);
        let values =
            Vec::from_iter((first..first + rand::random_range(1..=3)).map(|it| it.to_string()));
        let mut batch = BatchBuilder::new(clock::wall());
        values.iter().for_each(|value| _ = batch.push(None, Some(value.as_bytes())));
        let base = client.produce(TOPIC, batch.finish()).await.ok()?;
        tracing::debug!("{values:?} are acknowledged at {base}");
        (0..).zip(values).for_each(|(place, value)| self.commit(base + place, value));
        Some(base)
    }

    /// Returns the offset after the last record that came.
    async fn read(&self, client: &mut Client, from: Offset) -> Option<Offset> {
        let records = client.fetch(TOPIC, 0, from).await.ok()?.records?;
        let read =
            BTreeMap::from_iter(sound_batches(&records).iter().flat_map(|batch| batch.values()));
        let end = Some(*read.keys().last()? + 1).filter(|end| *end > from)?;
        let skipped = self
            .committed
            .borrow()
            .range(from..end)
            .map(|it| *it.0)
            .find(|it| !read.contains_key(it));
        assert_eq!(skipped, None, "a read from {from} has passed over a committed record");
        read.into_iter().for_each(|(offset, value)| self.commit(offset, value));
        Some(end)
    }

    /// Any of these may fail, or take effect unbeknown to the operator.
    async fn operate(&self, cluster: &Cluster, client: &mut Client) {
        match rand::random_range(0..3) {
            0 => {
                self.deleted_to.set(self.some_offset());
                let partition =
                    DeleteRecordsPartition::default().with_offset(self.deleted_to.get().0);
                let topic = DeleteRecordsTopic::default()
                    .with_name(topic_name(TOPIC))
                    .with_partitions(vec![partition]);
                let request =
                    DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(500);
                _ = client
                    .call_again(&request, 2, |it| it.topics[0].partitions[0].error_code)
                    .await;
            }
            1 => {
                let chosen = cluster.hosts.choose_multiple(&mut rand::rng(), 3);
                let replicas = Some(chosen.map(|host| BrokerId(host.0.into())).collect());
                // A list that is absent cancels the reassignment that is under way.
                let partition = ReassignablePartition::default()
                    .with_replicas(replicas.filter(|_| rand::random_bool(0.8)));
                let topic = ReassignableTopic::default()
                    .with_name(topic_name(TOPIC))
                    .with_partitions(vec![partition]);
                let request =
                    AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
                if client.call(&request, 0, |it| it.error_code).await.is_ok() {
                    Sight::Reassignment.note();
                }
            }
            _ => {
                let preferred_for_all = ElectLeadersRequest::default().with_topic_partitions(None);
                _ = client.call(&preferred_for_all, 2, |it| it.error_code).await;
            }
        }
    }
}
