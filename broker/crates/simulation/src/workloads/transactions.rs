//! Runs transactions over two partitions and a group's offset. Each takes effect in all three
//! places exactly once, or in none, as its producer was told.

use std::cell::RefCell;

use ferry_env::clock;
use ferry_wire::batch::{BatchBuilder, Control};
use ferry_wire::{Offset, ProducerEpoch, ProducerId, text, topic_name};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, FindCoordinatorRequest,
    InitProducerIdRequest, TransactionalId, TxnOffsetCommitRequest,
};

use super::groups::{self, TOPIC};
use super::{Calm, topics};
use crate::client::{Answer, Client, insist, produce_error, produce_request};
use crate::cluster::Cluster;
use crate::log_files::sound_batches;
use crate::sights::Sight;

const PARTITIONS: [i32; 2] = [0, 1];

/// What the producer knows of a transaction's end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Told {
    Committed,
    /// It never asked for a commit.
    Aborted,
    InDoubt,
}

#[derive(Clone, Copy)]
struct Producer {
    id: i64,
    epoch: i16,
    /// With KIP-890 each transaction has its own epoch, and a write adds its partition.
    uses_kip_890: bool,
}

fn transactional_id() -> TransactionalId {
    text("writer").into()
}

pub async fn set_up(cluster: &Cluster) {
    topics::create(cluster, TOPIC, 2).await;
    find_coordinators(cluster).await;
}

/// A search for a coordinator creates its topic.
pub async fn find_coordinators(cluster: &Cluster) {
    for key_type in [0, 1] {
        let request =
            FindCoordinatorRequest::default().with_key(text("any")).with_key_type(key_type);
        let find = async || cluster.client().call(&request, 3, |it| it.error_code).await.ok();
        insist("the coordinators have their topics", find).await;
    }
}

impl Told {
    /// `effects` counts how often the transaction shows in each partition and in its group.
    pub fn allows(self, effects: [usize; 3]) -> bool {
        match self {
            Self::Committed => effects == [1; 3],
            Self::Aborted => effects == [0; 3],
            Self::InDoubt => effects == [1; 3] || effects == [0; 3],
        }
    }
}

/// `has_kip_890` says whether the cluster offers that protocol to the producer.
pub async fn run(cluster: &Cluster, calm: &Calm, has_kip_890: bool) {
    let told = RefCell::default();
    transact(cluster, calm, has_kip_890, &told).await;
    let told = told.take();
    for (number, (effects, told)) in
        effects(cluster, told.len()).await.into_iter().zip(told).enumerate()
    {
        assert!(
            told.allows(effects),
            "transaction {number} was {told:?}, and took effect {effects:?} times"
        );
        match told {
            Told::Committed => {}
            Told::Aborted => Sight::TransactionAborted.note(),
            Told::InDoubt => Sight::TransactionInDoubt.note(),
        }
    }
    for topic in [TOPIC, "__transaction_state"] {
        topics::compare_replicas(cluster, topic, Offset(0), |_| true).await;
    }
}

/// Runs transactions until there is calm. Each has its place in `told` as its number.
pub async fn transact(
    cluster: &Cluster,
    calm: &Calm,
    has_kip_890: bool,
    told: &RefCell<Vec<Told>>,
) {
    let (mut clients, mut producer) = ([(); 4].map(|()| cluster.client()), None);
    while calm.is_awaited_after(200).await {
        let Some(current) = producer.take() else {
            let uses_kip_890 = has_kip_890 && rand::random();
            producer = init(&mut clients[3]).await.ok().map(|it| Producer { uses_kip_890, ..it });
            continue;
        };
        let number = told.borrow().len();
        let (is_written, commit) =
            (current.write(&mut clients, number).await.is_ok(), rand::random_bool(0.7));
        let ended = if is_written { current.end(&mut clients[3], commit).await.ok() } else { None };
        let outcome = match ended {
            _ if !is_written || !commit => Told::Aborted,
            Some(_) => Told::Committed,
            None => Told::InDoubt,
        };
        tracing::debug!("transaction {number} is {outcome:?}");
        told.borrow_mut().push(outcome);
        // Without KIP-890, only a new epoch keeps a late request out of the next transaction.
        producer = ended.filter(|it| it.uses_kip_890);
    }
}

/// Ends the last transaction, and counts the effects of each of the first `count`.
pub async fn effects(cluster: &Cluster, count: usize) -> Vec<[usize; 3]> {
    let (client, mut effects) = (&mut cluster.client(), Vec::new());
    insist("the last transaction has ended", async || init(client).await.ok()).await;
    let logs = [committed_values(client, 0).await, committed_values(client, 1).await];
    for number in 0..count {
        let group = format!("transaction-{number}");
        let offset =
            insist("no offset is pending", async || groups::fetch(client, &group).await.ok()).await;
        let [first, second] =
            logs.each_ref().map(|log| log.iter().filter(|it| **it == number.to_string()).count());
        effects.push([first, second, usize::from(offset >= 0)]);
    }
    effects
}

async fn init(client: &mut Client) -> Answer<Producer> {
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(transactional_id()))
        .with_transaction_timeout_ms(5000);
    let granted = client.call_again(&request, 4, |it| it.error_code).await?;
    Ok(Producer { id: granted.producer_id.0, epoch: granted.producer_epoch, uses_kip_890: false })
}

impl Producer {
    /// The clients are for the two partitions, the group and the transaction's coordinator.
    async fn write(self, clients: &mut [Client; 4], number: usize) -> Answer<()> {
        let group = text(format!("transaction-{number}"));
        if !self.uses_kip_890 {
            let topic = AddPartitionsToTxnTopic::default()
                .with_name(topic_name(TOPIC))
                .with_partitions(PARTITIONS.into());
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(transactional_id())
                .with_v3_and_below_producer_id(self.id.into())
                .with_v3_and_below_producer_epoch(self.epoch)
                .with_v3_and_below_topics(vec![topic]);
            let adding = clients[3].call_again(&request, 3, |it| {
                it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
            });
            adding.await?;
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(transactional_id())
                .with_producer_id(self.id.into())
                .with_producer_epoch(self.epoch)
                .with_group_id(group.clone().into());
            clients[3].call_again(&request, 3, |it| it.error_code).await?;
        }
        let (produce_version, commit_version) = if self.uses_kip_890 { (12, 5) } else { (9, 3) };
        for (client, partition) in clients.iter_mut().zip(PARTITIONS) {
            let batch = BatchBuilder::new(clock::wall()).producer(
                ProducerId(self.id),
                ProducerEpoch(self.epoch),
                0,
            );
            let batch =
                batch.transactional().push(None, Some(number.to_string().as_bytes())).finish();
            let request = produce_request(TOPIC, partition, batch)
                .with_transactional_id(Some(transactional_id()));
            client.call_again(&request, produce_version, produce_error).await?;
        }
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(1);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(topic_name(TOPIC))
            .with_partitions(vec![partition]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(transactional_id())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(group.into())
            .with_topics(vec![topic]);
        clients[2]
            .call_again(&request, commit_version, |it| it.topics[0].partitions[0].error_code)
            .await
            .map(drop)
    }

    async fn end(self, client: &mut Client, commit: bool) -> Answer<Self> {
        let request = EndTxnRequest::default()
            .with_transactional_id(transactional_id())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commit);
        let ended = client
            .call_again(&request, if self.uses_kip_890 { 5 } else { 3 }, |it| it.error_code)
            .await?;
        Ok(Self { id: ended.producer_id.0, epoch: ended.producer_epoch, ..self })
    }
}

/// Waits until the partition has no open transaction, and returns what its markers have committed.
async fn committed_values(client: &mut Client, partition: i32) -> Vec<String> {
    // The acknowledgement shows that the node that serves now has the whole log committed.
    let last = BatchBuilder::new(clock::wall()).push(None, Some(b"last")).finish();
    let request = produce_request(TOPIC, partition, last);
    let written = insist("a write is acknowledged", async || {
        client.call(&request, 9, produce_error).await.ok()
    })
    .await;
    let end = Offset(written.responses[0].partition_responses[0].base_offset);
    let (mut next, mut open, mut committed) = (Offset(0), Vec::new(), Vec::new());
    while next < end {
        let stable = async || {
            client
                .fetch(TOPIC, partition, next)
                .await
                .ok()
                .filter(|it| it.last_stable_offset > end.0)
        };
        for batch in sound_batches(&insist("no transaction is open", stable).await.records.unwrap())
        {
            match batch.batch().control() {
                Some(Control::Commit) => committed.append(&mut open),
                Some(_) => open.clear(),
                None => open.extend(batch.values().into_iter().map(|(_, value)| value)),
            }
            next = batch.id.next;
        }
    }
    committed
}
