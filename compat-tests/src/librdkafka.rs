//! Administering, writing and reading through librdkafka, which shares no code with Ferry.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use ferry_wire::{Offset, TopicPartition};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, Message, TopicPartitionList};
use tokio::task::spawn_blocking;

use crate::{Client, Closing, Isolation, PATIENCE, eventually};

/// A record as a consumer sees it. Tests write only text.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub partition: TopicPartition,
    pub offset: Offset,
    pub timestamp: Option<i64>,
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<(String, Option<String>)>,
}

impl From<BorrowedMessage<'_>> for Record {
    fn from(message: BorrowedMessage<'_>) -> Self {
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8_lossy(bytes).into());
        let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
        Self {
            partition: TopicPartition::new(message.topic(), message.partition()),
            offset: Offset(message.offset()),
            timestamp: message.timestamp().to_millis(),
            key: text(message.key()),
            value: text(message.payload()),
            headers: headers.map(|header| (header.key.into(), text(header.value))).collect(),
        }
    }
}

impl Client {
    /// The settings of a librdkafka client of this cluster.
    pub fn librdkafka(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.bootstrap());
        for &(key, value) in settings {
            config.set(key, value);
        }
        config
    }

    /// With one replica. Returns once every partition is served.
    pub async fn create_topic(
        &self,
        name: &str,
        partitions: i32,
        configs: &[(&str, &str)],
    ) -> Result<()> {
        self.create_replicated_topic(name, partitions, 1, configs).await
    }

    pub async fn create_replicated_topic(
        &self,
        name: &str,
        partitions: i32,
        replicas: i32,
        configs: &[(&str, &str)],
    ) -> Result<()> {
        self.create(name, partitions, TopicReplication::Fixed(replicas), configs).await
    }

    /// Each list is a partition's replicas, its leader first.
    pub async fn create_topic_on(
        &self,
        name: &str,
        replicas: &[&[i32]],
        configs: &[(&str, &str)],
    ) -> Result<()> {
        let partitions = replicas.len().try_into()?;
        self.create(name, partitions, TopicReplication::Variable(replicas), configs).await
    }

    async fn create(
        &self,
        name: &str,
        partitions: i32,
        replicas: TopicReplication<'_>,
        configs: &[(&str, &str)],
    ) -> Result<()> {
        let mut topic = NewTopic::new(name, partitions, replicas);
        topic.config = configs.to_vec();
        for outcome in self.admin()?.create_topics([&topic], &admin_options()).await? {
            outcome.map_err(|(name, error)| anyhow!("cannot create {name}: {error}"))?;
        }
        for number in 0..partitions {
            let partition = TopicPartition::new(name, number);
            eventually("a new partition's leader", async || self.offsets(&partition).await).await?;
        }
        Ok(())
    }

    /// Effective values, defaults included.
    pub async fn topic_configs(&self, topic: &str) -> Result<BTreeMap<String, String>> {
        let wanted = [&ResourceSpecifier::Topic(topic)];
        let described = self.admin()?.describe_configs(wanted, &admin_options()).await?;
        let entries = described.into_iter().next().context("no topic was described")??.entries;
        Ok(entries.into_iter().filter_map(|entry| Some((entry.name, entry.value?))).collect())
    }

    pub async fn delete_records(&self, partition: &TopicPartition, before: Offset) -> Result<()> {
        let wanted = offset_list([(partition, before)])?;
        let outcome = self.admin()?.delete_records(&wanted, &admin_options()).await?;
        Ok(outcome.elements().iter().try_for_each(|element| element.error())?)
    }

    pub fn writer(&self, settings: &[(&str, &str)]) -> Result<Writer> {
        Ok(Writer(self.librdkafka(settings).create::<FutureProducer>()?.into()))
    }

    pub async fn transactor(&self, transactional_id: &str) -> Result<Transactor> {
        self.transactor_with(transactional_id, &[]).await
    }

    pub async fn transactor_with(&self, id: &str, settings: &[(&str, &str)]) -> Result<Transactor> {
        // The longest that Kafka allows: a transaction left open must stay so.
        let own = [("transactional.id", id), ("transaction.timeout.ms", "900000")];
        let transactor = Transactor(self.writer(&[&own, settings].concat())?);
        transactor.call(|producer| producer.init_transactions(PATIENCE)).await?;
        Ok(transactor)
    }

    /// All records of topics that nobody is writing to, by partition and offset.
    pub async fn read(&self, topics: &[&str], isolation: Isolation) -> Result<Vec<Record>> {
        let partitions = self.partitions(topics).await?;
        let level = match isolation {
            Isolation::ReadCommitted => "read_committed",
            Isolation::ReadUncommitted => "read_uncommitted",
        };
        // librdkafka wants a group id even from a consumer that joins no group.
        let consumer = self.consumer("unused", &[("isolation.level", level)])?;
        spawn_blocking(move || {
            let mut all = TopicPartitionList::new();
            for TopicPartition { topic, partition } in &partitions {
                all.add_partition_offset(topic, *partition, rdkafka::Offset::Beginning)?;
            }
            consumer.assign(&all)?;
            read_to_end(&consumer, partitions.len())
        })
        .await?
    }

    /// The values in a topic, by partition and offset.
    pub async fn values(&self, topic: &str, isolation: Isolation) -> Result<Vec<String>> {
        let records = self.read(&[topic], isolation).await?;
        Ok(records.into_iter().map(|record| record.value.unwrap_or_default()).collect())
    }

    /// Joins `group`, takes up to `limit` committed records from each partition, commits its place
    /// in all of them and leaves. `reset` is librdkafka's `auto.offset.reset`.
    pub async fn read_as_group(
        &self,
        group: &str,
        topics: &[&str],
        reset: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let mut places = BTreeMap::new();
        for partition in self.partitions(topics).await? {
            places.insert(partition.clone(), self.offsets(&partition).await?.end);
        }
        let consumer = self.consumer(group, &[("auto.offset.reset", reset)])?;
        consumer.subscribe(topics)?;
        spawn_blocking(move || {
            let mut taken = Vec::new();
            let records = read_to_end(&consumer, places.len())?;
            for partition in records.chunk_by(|a, b| a.partition == b.partition) {
                taken.extend(partition.iter().take(limit).cloned());
                if let Some(first_left) = partition.get(limit) {
                    places.insert(first_left.partition.clone(), first_left.offset);
                }
            }
            let places = offset_list(places.iter().map(|(partition, place)| (partition, *place)))?;
            consumer.commit(&places, CommitMode::Sync)?;
            Ok(taken)
        })
        .await?
    }

    /// Commits an offset for a group that has no members.
    pub async fn commit(&self, group: &str, partition: &TopicPartition, to: Offset) -> Result<()> {
        // librdkafka gives up on a coordinator that is moving, or whose topic is being created.
        eventually("a commit", async || {
            let (consumer, offsets) = (self.consumer(group, &[])?, offset_list([(partition, to)])?);
            let committed = spawn_blocking(move || {
                consumer.committed_offsets(offsets.clone(), PATIENCE)?;
                consumer.commit(&offsets, CommitMode::Sync)
            });
            Ok(committed.await??)
        })
        .await
    }

    pub async fn committed(&self, group: &str, of: &TopicPartition) -> Result<Option<Offset>> {
        eventually("the group's coordinator", async || {
            let (consumer, wanted) = (self.consumer(group, &[])?, offset_list([(of, Offset(0))])?);
            let found =
                spawn_blocking(move || consumer.committed_offsets(wanted, PATIENCE)).await??;
            let found = found.find_partition(&of.topic, of.partition).context("no answer")?;
            found.error()?;
            Ok(found.offset().to_raw().and_then(|offset| Offset(offset).known()))
        })
        .await
    }

    fn admin(&self) -> Result<Closing<AdminClient<DefaultClientContext>>> {
        Ok(self.librdkafka(&[]).create::<AdminClient<_>>()?.into())
    }

    pub fn consumer(
        &self,
        group: &str,
        settings: &[(&str, &str)],
    ) -> Result<Closing<BaseConsumer>> {
        let defaults = [
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("check.crcs", "true"),
            ("fetch.wait.max.ms", "50"),
        ];
        Ok(self.librdkafka(&[&defaults, settings].concat()).create::<BaseConsumer>()?.into())
    }
}

/// A producer.
#[derive(Clone)]
pub struct Writer(Closing<FutureProducer>);

impl Writer {
    /// Writes values with no key, and returns their offsets once all are acknowledged.
    pub async fn write(
        &self,
        partition: &TopicPartition,
        values: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Vec<Offset>> {
        let records = values.into_iter().map(|value| (None, Some(value.into())));
        self.write_keyed(partition, records.collect()).await
    }

    /// Writes keys and values.
    pub async fn write_keyed(
        &self,
        partition: &TopicPartition,
        records: Vec<(Option<String>, Option<String>)>,
    ) -> Result<Vec<Offset>> {
        let mut deliveries = Vec::new();
        for (key, value) in &records {
            let mut record = FutureRecord::to(&partition.topic).partition(partition.partition);
            (record.key, record.payload) = (key.as_ref(), value.as_ref());
            deliveries.push(self.0.send_result(record).map_err(|(error, _)| error)?);
        }
        let mut offsets = Vec::new();
        for delivery in deliveries {
            offsets.push(Offset(delivery.await?.map_err(|(error, _)| error)?.offset));
        }
        Ok(offsets)
    }
}

/// A transactional producer.
pub struct Transactor(Writer);

impl Transactor {
    pub fn begin(&self) -> Result<()> {
        Ok(self.0.0.begin_transaction()?)
    }

    /// Makes a group's next position part of the open transaction.
    pub fn send_offset(&self, group: &BaseConsumer, of: &TopicPartition, to: Offset) -> Result<()> {
        let group = group.group_metadata().context("the consumer has no group")?;
        Ok(self.0.0.send_offsets_to_transaction(&offset_list([(of, to)])?, &group, PATIENCE)?)
    }

    pub async fn commit(&self) -> Result<()> {
        self.call(|producer| producer.commit_transaction(PATIENCE)).await
    }

    pub async fn abort(&self) -> Result<()> {
        self.call(|producer| producer.abort_transaction(PATIENCE)).await
    }

    async fn call(&self, call: fn(&FutureProducer) -> KafkaResult<()>) -> Result<()> {
        let producer = self.0.0.clone();
        Ok(spawn_blocking(move || call(&producer)).await??)
    }
}

impl Deref for Transactor {
    type Target = Writer;

    fn deref(&self) -> &Writer {
        &self.0
    }
}

/// A broker that misses the moment at which its work is done answers only at the operation's
/// time-out. That must come before librdkafka gives the request up, after 60 seconds.
fn admin_options() -> AdminOptions {
    let operation = Duration::from_secs(45);
    AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(operation))
}

fn offset_list<'a>(
    offsets: impl IntoIterator<Item = (&'a TopicPartition, Offset)>,
) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (TopicPartition { topic, partition }, offset) in offsets {
        list.add_partition_offset(topic, *partition, rdkafka::Offset::Offset(offset.0))?;
    }
    Ok(list)
}

/// Keeps each partition's records in the order in which they came, repeats included.
fn read_to_end(consumer: &BaseConsumer, partitions: usize) -> Result<Vec<Record>> {
    let deadline = Instant::now() + PATIENCE;
    let (mut records, mut ended) = (Vec::<Record>::new(), 0);
    while ended < partitions {
        let left = deadline.checked_duration_since(Instant::now());
        let Some(left) = left else { bail!("only {ended} of {partitions} partitions ended") };
        match consumer.poll(left) {
            Some(Err(KafkaError::PartitionEOF(_))) => ended += 1,
            // Some other broker than the leader may be down.
            Some(Err(KafkaError::MessageConsumption(RDKafkaErrorCode::BrokerTransportFailure))) => {
            }
            Some(message) => records.push(message?.into()),
            None => {}
        }
    }
    records.sort_by(|a, b| a.partition.cmp(&b.partition));
    Ok(records)
}
