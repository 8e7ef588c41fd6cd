//! Seeded walks through the transaction APIs get the same answers from Kafka 4.4 and from Ferry.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ferry_client::Connection;
use ferry_compat_tests::{Client, Ferry, KAFKA_4_4, Kafka, eventually, files_ending};
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Now, ProducerEpoch, ProducerId, text, topic_name};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::dump_log::dump;

const WALKS: u64 = 60;
const STEPS: usize = 30;

/// How long these last depends on timing, so they are retried rather than compared.
const TRANSIENT: [ResponseError; 6] = [
    ConcurrentTransactions,
    CoordinatorLoadInProgress,
    CoordinatorNotAvailable,
    NotCoordinator,
    NotLeaderOrFollower,
    NotEnoughReplicas,
];

#[tokio::test]
async fn ferry_answers_as_kafka_does() -> Result<()> {
    let (kafka, ferry) = (Kafka::start(KAFKA_4_4).await?, Ferry::start().await?);
    let (mut differences, mut seen) = (Vec::new(), String::new());
    for seed in 0..WALKS {
        let expected = Walk::run(&kafka.client(), seed).await?;
        let found = Walk::run(&ferry.client(), seed).await?;
        seen.extend(expected.iter().map(String::as_str));
        if let Some(at) = expected.iter().zip(&found).position(|(a, b)| a != b) {
            let before = expected[at.saturating_sub(4)..at].join("\n  ");
            differences.push(format!(
                "seed {seed}:\n  {before}\nKafka: {}\nFerry: {}",
                expected[at], found[at]
            ));
        }
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n\n"));
    for error in [ProducerFenced, InvalidProducerEpoch, InvalidTxnState, TransactionAbortable] {
        ensure!(seen.contains(&format!("{error:?}")), "no walk meets {error}");
    }
    Ok(())
}

#[tokio::test]
async fn kafka_decodes_our_transaction_log() -> Result<()> {
    let mut ferry = Ferry::start_with(&[("transaction.state.log.num.partitions", "1")]).await?;
    for seed in 0..4 {
        Walk::run(&ferry.client(), seed).await?;
    }
    ferry.stop().await?;
    let segments = files_ending(&ferry.data_dir().join("__transaction_state-0"), ".log")?;
    let text = dump(&segments, &["--transaction-log-decoder"]).await?;
    let states =
        ["Empty", "Ongoing", "PrepareCommit", "PrepareAbort", "CompleteCommit", "CompleteAbort"];
    let states = states.iter().map(|state| format!(r#""transactionStatus":"{state}""#));
    let others =
        [r#""transactionalId":"walk-1""#, r#""topic":"walk-1""#, r#""clientTransactionVersion":2"#];
    for expected in states.chain(others.map(String::from)) {
        assert!(text.contains(&expected), "no {expected} in {text}");
    }
    Ok(())
}

#[derive(Debug, Clone, Copy)]
enum Step {
    Start { version: i16 },
    Bump { version: i16 },
    AddPartition { version: i16, partition: i32 },
    AddOffsets { version: i16 },
    Produce { version: i16, partition: i32 },
    CommitOffset { version: i16 },
    End { version: i16, commit: bool },
}

impl Step {
    /// A walk keeps to one protocol, as a client does.
    fn draw(random: &mut StdRng, kip_890: bool) -> Self {
        let (partition, commit) = (random.random_range(0..2), random.random());
        let kind = random.random_range(0..14);
        let mut version =
            |classic, newer| if kip_890 { newer } else { random.random_range(classic) };
        match kind {
            0 => Self::Start { version: version(0..=4, 5) },
            1 => Self::Bump { version: version(3..=4, 5) },
            2..5 if !kip_890 => Self::AddPartition { version: version(0..=3, 3), partition },
            5 if !kip_890 => Self::AddOffsets { version: version(0..=4, 4) },
            2..9 => Self::Produce { version: version(3..=11, 12), partition },
            9 | 10 => Self::CommitOffset { version: version(0..=4, 5) },
            _ => Self::End { version: version(0..=4, 5), commit },
        }
    }
}

struct Walk {
    connection: Connection,
    /// The transactional id, the topic and the group.
    name: String,
    producer_id: i64,
    /// Every epoch that the coordinator has handed out, oldest first.
    epochs: Vec<i16>,
    sequences: BTreeMap<(i32, i16), i32>,
}

impl Walk {
    async fn run(client: &Client, seed: u64) -> Result<Vec<String>> {
        let name = format!("walk-{seed}");
        client.create_topic(&name, 2, &[]).await?;
        let connection = client.connect().await?;
        for key_type in [0, 1] {
            let request =
                FindCoordinatorRequest::default().with_key(text(&name)).with_key_type(key_type);
            let found = async || settled(connection.send_at(&request, 3).await?.error_code);
            eventually("a coordinator", found).await?;
        }
        let (epochs, sequences) = Default::default();
        let mut walk = Self { connection, name, producer_id: -1, epochs, sequences };
        let mut random = StdRng::seed_from_u64(seed);
        let mut transcript = vec![walk.take(Step::Start { version: 0 }, 0).await?];
        for _ in 0..STEPS {
            let step = Step::draw(&mut random, seed % 2 == 1);
            // On purpose, Ferry does not let a fenced producer's bump abort its successor's work.
            let stale = random.random_bool(0.15) && !matches!(step, Step::Bump { .. });
            let epoch = walk.epochs.iter().rev().take(1 + usize::from(stale)).min();
            transcript.push(walk.take(step, epoch.copied().unwrap_or_default()).await?);
        }
        Ok(transcript)
    }

    async fn take(&mut self, step: Step, epoch: i16) -> Result<String> {
        let error =
            eventually("an answer", async || settled(self.send(step, epoch).await?)).await?;
        let state = eventually("the markers", async || self.describe().await).await?;
        Ok(format!("{step:?} at epoch {epoch}: {error:?}; told {:?}; {state}", self.epochs.last()))
    }

    async fn describe(&self) -> Result<String> {
        let request =
            DescribeTransactionsRequest::default().with_transactional_ids(vec![self.id()]);
        let found = self.connection.send(&request).await?.transaction_states.remove(0);
        ensure!(
            !found.transaction_state.starts_with("Prepare"),
            "it is {}",
            found.transaction_state
        );
        let ours = found.topics.iter().filter(|topic| topic.topic.as_str() == self.name);
        let mut partitions: Vec<_> = ours.flat_map(|topic| &topic.partitions).collect();
        partitions.sort();
        let (state, epoch, topics) =
            (&found.transaction_state, found.producer_epoch, found.topics.len());
        Ok(format!("{state} at epoch {epoch} with {topics} topics and {partitions:?}"))
    }

    fn id(&self) -> TransactionalId {
        text(&self.name).into()
    }

    /// Returns the error code.
    async fn send(&mut self, step: Step, epoch: i16) -> Result<i16> {
        let (id, topic, group) = (self.id(), topic_name(&self.name), GroupId(text(&self.name)));
        let (connection, producer) = (self.connection.clone(), self.producer_id.into());
        Ok(match step {
            Step::Start { version } | Step::Bump { version } => {
                let mut request = InitProducerIdRequest::default().with_transactional_id(Some(id));
                if matches!(step, Step::Bump { .. }) {
                    request = request.with_producer_id(producer).with_producer_epoch(epoch);
                }
                let reply = connection
                    .send_at(&request.with_transaction_timeout_ms(900_000), version)
                    .await?;
                self.learn(reply.error_code, reply.producer_id.0, reply.producer_epoch)
            }
            Step::AddPartition { version, partition } => {
                let topic = AddPartitionsToTxnTopic::default()
                    .with_name(topic)
                    .with_partitions(vec![partition]);
                let request = AddPartitionsToTxnRequest::default()
                    .with_v3_and_below_transactional_id(id)
                    .with_v3_and_below_producer_id(producer)
                    .with_v3_and_below_producer_epoch(epoch)
                    .with_v3_and_below_topics(vec![topic]);
                let reply = connection.send_at(&request, version).await?;
                reply.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
            }
            Step::AddOffsets { version } => {
                let request = AddOffsetsToTxnRequest::default()
                    .with_transactional_id(id)
                    .with_group_id(group);
                let request = request.with_producer_id(producer).with_producer_epoch(epoch);
                connection.send_at(&request, version).await?.error_code
            }
            Step::Produce { version, partition } => self.produce(version, partition, epoch).await?,
            Step::CommitOffset { version } => {
                let topic = TxnOffsetCommitRequestTopic::default().with_name(topic);
                let topic = topic.with_partitions(vec![TxnOffsetCommitRequestPartition::default()]);
                let request = TxnOffsetCommitRequest::default()
                    .with_transactional_id(id)
                    .with_group_id(group);
                let request = request
                    .with_producer_id(producer)
                    .with_producer_epoch(epoch)
                    .with_topics(vec![topic]);
                connection.send_at(&request, version).await?.topics[0].partitions[0].error_code
            }
            Step::End { version, commit } => {
                let request =
                    EndTxnRequest::default().with_transactional_id(id).with_committed(commit);
                let request = request.with_producer_id(producer).with_producer_epoch(epoch);
                let reply = connection.send_at(&request, version).await?;
                self.learn(reply.error_code, reply.producer_id.0, reply.producer_epoch)
            }
        })
    }

    async fn produce(&mut self, version: i16, partition: i32, epoch: i16) -> Result<i16> {
        let id = self.id();
        let sequence = self.sequences.entry((partition, epoch)).or_default();
        let batch = BatchBuilder::new(Now::read().wall)
            .producer(ProducerId(self.producer_id), ProducerEpoch(epoch), *sequence)
            .transactional()
            .push(None, Some(b"value"))
            .finish();
        let data =
            PartitionProduceData::default().with_index(partition).with_records(Some(batch.into()));
        let topic = TopicProduceData::default().with_name(topic_name(&self.name));
        let request = ProduceRequest::default()
            .with_transactional_id(Some(id))
            .with_acks(-1)
            .with_timeout_ms(60_000)
            .with_topic_data(vec![topic.with_partition_data(vec![data])]);
        let reply = self.connection.send_at(&request, version).await?;
        let code = reply.responses[0].partition_responses[0].error_code;
        *sequence += i32::from(code == 0);
        Ok(code)
    }

    fn learn(&mut self, code: i16, producer_id: i64, epoch: i16) -> i16 {
        if code == 0 && producer_id >= 0 && self.epochs.last() != Some(&epoch) {
            self.producer_id = producer_id;
            self.epochs.push(epoch);
        }
        code
    }
}

fn settled(code: i16) -> Result<Option<ResponseError>> {
    let error = ResponseError::try_from_code(code);
    ensure!(error.is_none_or(|error| !TRANSIENT.contains(&error)), "it answers {error:?}");
    Ok(error)
}
