//! Transactions, through raw requests.

mod admin;
mod lifecycle;
mod writes;

use ferry_client::{Isolation, OffsetSpec};
use ferry_wire::batch::{BatchBuilder, Control, batches};
use ferry_wire::{Now, Offset, ProducerEpoch, ProducerId, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::*;

use crate::support::{Client, TestNode, eventually, finish, produce_request};

const TOPIC: &str = "orders";

/// The newest versions of the classic protocol, and those of KIP-890.
const CLASSIC_PRODUCE: i16 = 11;
const CLASSIC_END: i16 = 4;
const ADDING_PRODUCE: i16 = 12;
const BUMPING_END: i16 = 5;

type Answer<T = ()> = Result<T, ResponseError>;

fn answer(code: i16) -> Answer {
    ResponseError::try_from_code(code).map_or(Ok(()), Err)
}

/// A node with both coordinators, and two partitions of [`TOPIC`].
async fn start_node(settings: &[(&str, &str)]) -> TestNode {
    let small =
        [("transaction.state.log.num.partitions", "2"), ("offsets.topic.num.partitions", "2")];
    let node = TestNode::with(&[&small, settings].concat()).await;
    node.create_topic(TOPIC, 2, &[]).await;
    for key_type in [0, 1] {
        let request =
            FindCoordinatorRequest::default().with_key(text("any")).with_key_type(key_type);
        assert_eq!(node.send(&request, 3).await.error_code, 0);
    }
    node
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Producer {
    name: TransactionalId,
    id: i64,
    epoch: i16,
}

impl Producer {
    fn init_request(name: &str) -> InitProducerIdRequest {
        let request = InitProducerIdRequest::default().with_transaction_timeout_ms(900_000);
        request.with_transactional_id(Some(text(name).into()))
    }

    async fn init(client: &Client, request: &InitProducerIdRequest, version: i16) -> Answer<Self> {
        let reply =
            settled(async || client.send(request, version).await, |reply| reply.error_code).await;
        let name = request.transactional_id.clone().unwrap_or_default();
        answer(reply.error_code).map(|()| Self {
            name,
            id: reply.producer_id.0,
            epoch: reply.producer_epoch,
        })
    }

    pub async fn start(client: &Client, name: &str) -> Self {
        Self::init(client, &Self::init_request(name), 4).await.unwrap()
    }

    fn add_request(&self, partitions: &[i32]) -> AddPartitionsToTxnRequest {
        let topic = AddPartitionsToTxnTopic::default().with_name(topic_name(TOPIC));
        AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.name.clone())
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(partitions.to_vec())])
    }

    pub async fn add(&self, client: &Client, partition: i32) {
        let reply = client.send(&self.add_request(&[partition]), 3).await;
        assert_eq!(
            reply.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code,
            0
        );
    }

    fn produce_request(&self, partition: i32, sequence: i32) -> ProduceRequest {
        let batch = BatchBuilder::new(Now::read().wall).producer(
            ProducerId(self.id),
            ProducerEpoch(self.epoch),
            sequence,
        );
        let request = produce_request(TOPIC, partition, finish(batch.transactional(), &["value"]));
        request.with_transactional_id(Some(self.name.clone()))
    }

    pub async fn write(
        &self,
        client: &Client,
        partition: i32,
        sequence: i32,
        version: i16,
    ) -> Answer {
        let mut request = self.produce_request(partition, sequence);
        if version >= 13 {
            request.topic_data[0].topic_id = client.topic_id(TOPIC).await;
        }
        answer(client.send(&request, version).await.responses[0].partition_responses[0].error_code)
    }

    /// Commits an offset of partition 0 in the open transaction.
    pub async fn send_offset(&self, client: &Client, group: &str, offset: i64) {
        let add = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(text(group).into());
        assert_eq!(client.send(&add, 3).await.error_code, 0);
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(topic_name(TOPIC));
        let commit = TxnOffsetCommitRequest::default()
            .with_transactional_id(add.transactional_id)
            .with_producer_id(add.producer_id)
            .with_producer_epoch(self.epoch)
            .with_group_id(add.group_id)
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        assert_eq!(client.send(&commit, 3).await.topics[0].partitions[0].error_code, 0);
    }

    pub fn end_request(&self, commit: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commit)
    }

    /// Waits for the markers too. Returns the producer as it goes on.
    pub async fn end(&self, client: &Client, commit: bool, version: i16) -> Answer<Self> {
        let reply = client.send(&self.end_request(commit), version).await;
        answer(reply.error_code)?;
        self.wait_for(client, if commit { "CompleteCommit" } else { "CompleteAbort" }).await;
        let epoch = if version >= BUMPING_END { reply.producer_epoch } else { self.epoch };
        Ok(Self { epoch, ..self.clone() })
    }

    async fn describe(&self, client: &Client) -> TransactionState {
        let request =
            DescribeTransactionsRequest::default().with_transactional_ids(vec![self.name.clone()]);
        client.send(&request, 0).await.transaction_states.remove(0)
    }

    pub async fn wait_for(&self, client: &Client, state: &str) {
        let reached = async || {
            (self.describe(client).await.transaction_state.as_str() == state).then_some(())
        };
        eventually(&format!("the transaction is {state}"), reached).await;
    }

    /// Aborts on one partition, behind the coordinator's back.
    async fn abort_by_hand(&self, client: &Client, topic: &str, coordinator_epoch: i32) -> Answer {
        let marker = WritableTxnMarker::default().with_coordinator_epoch(coordinator_epoch);
        self.send_marker(client, marker, &TopicPartition::new(topic, 0)).await
    }

    async fn send_marker(
        &self,
        client: &Client,
        marker: WritableTxnMarker,
        to: &TopicPartition,
    ) -> Answer {
        let topic = WritableTxnMarkerTopic::default().with_name(topic_name(&to.topic));
        let marker = marker
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_topics(vec![topic.with_partition_indexes(vec![to.partition])]);
        let reply =
            client.send(&WriteTxnMarkersRequest::default().with_markers(vec![marker]), 1).await;
        answer(reply.markers[0].topics[0].partitions[0].error_code)
    }
}

/// Asks again while the coordinator is loading, or busy with markers.
async fn settled<T>(ask: impl AsyncFn() -> T, code: impl Fn(&T) -> i16) -> T {
    let busy = [ResponseError::ConcurrentTransactions, ResponseError::CoordinatorLoadInProgress];
    let probe = async || {
        Some(ask().await).filter(|reply| !busy.iter().any(|error| error.code() == code(reply)))
    };
    eventually("the coordinator is ready", probe).await
}

/// A partition's batches, each as its kind and producer epoch: `data@0`, `commit@1`, `abort@1`.
pub async fn log(client: &Client, partition: i32) -> Vec<String> {
    let partition = TopicPartition::new(TOPIC, partition);
    let fetched = client
        .cluster
        .fetch(&partition, Offset(0), 1 << 24, Isolation::ReadUncommitted)
        .await
        .unwrap();
    let describe = |batch: ferry_wire::batch::Batch<'_>| {
        let kind = match batch.control() {
            None => "data",
            Some(Control::Commit) => "commit",
            Some(_) => "abort",
        };
        format!("{kind}@{}", batch.producer_epoch())
    };
    batches(&fetched.records).map(Result::unwrap).map(describe).collect()
}

/// How many offsets of partition 0 an open transaction keeps from `read_committed` consumers.
async fn held_back(client: &Client) -> i64 {
    let partition = [TopicPartition::new(TOPIC, 0)];
    let offset = async |spec| {
        client.cluster.list_offsets(&partition, spec).await.all().unwrap()[&partition[0]]
    };
    offset(OffsetSpec::Latest).await - offset(OffsetSpec::LastStable).await
}
