//! An embedded cluster, and what applications and accidents do to one.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use ferry_broker::{Broker, BrokerConfig};
use ferry_client::{
    ClientConfig, Cluster, CommittedOffset, ConfigResource, Configs, NewTopic, OffsetSpec,
};
use ferry_wire::batch::{BatchBuilder, batches};
use ferry_wire::mirror::{MirrorState, SteerAction};
use ferry_wire::security::{Acl, AclFilter};
use ferry_wire::{Now, Offset, TopicPartition, text, topic_name};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{DeleteGroupsRequest, GroupId};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, FutureProducer, FutureRecord, Producer};
use tempfile::TempDir;
use tokio::runtime::Runtime;

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Everyone may use what has no ACL, and nobody is a super user.
pub const AUTHORIZER: &[(&str, &str)] = &[
    ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
    ("allow.everyone.if.no.acl.found", "true"),
];

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

async fn start_broker(data: &TempDir, settings: &[(&str, &str)]) -> Broker {
    let usual = [
        ("group.initial.rebalance.delay.ms", "0"),
        ("offsets.topic.num.partitions", "2"),
        ("mirror.state.topic.num.partitions", "2"),
        ("transaction.state.log.num.partitions", "2"),
    ];
    let settings = usual.into_iter().chain(settings.iter().copied());
    Broker::start(BrokerConfig::standalone(data, settings).unwrap()).await.unwrap()
}

pub struct TestCluster {
    pub address: String,
    pub client: Cluster,
    broker: Option<Broker>,
    runtime: Runtime,
    data: TempDir,
}

impl TestCluster {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(settings: &[(&str, &str)]) -> Self {
        let (runtime, data) = (Runtime::new().unwrap(), TempDir::new().unwrap());
        let broker = runtime.block_on(start_broker(&data, settings));
        let address = broker.bootstrap_servers().to_owned();
        let client = Cluster::new(ClientConfig::new(&address).unwrap());
        Self { address, client, broker: Some(broker), runtime, data }
    }

    /// After [`Self::shut_down`], at the same address.
    pub fn start_again(&mut self) {
        let listener = format!("PLAINTEXT://{}", self.address);
        self.broker = Some(self.wait(start_broker(&self.data, &[("listeners", &listener)])));
    }

    pub fn shut_down(&mut self) {
        if let Some(broker) = self.broker.take() {
            self.runtime.block_on(broker.shutdown()).unwrap();
        }
    }

    pub fn wait<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }

    pub fn create(&self, topic: NewTopic) {
        self.wait(self.client.create_topics(&[topic])).unwrap();
    }

    fn config(&self) -> rdkafka::ClientConfig {
        let mut config = rdkafka::ClientConfig::new();
        config.set("bootstrap.servers", &self.address);
        config
    }

    /// Writes one batch of records numbered from the partition's end.
    pub fn write(&self, topic: &str, partition: i32, records: i64) {
        self.write_with(&self.config().create().unwrap(), topic, partition, records);
    }

    /// Writes a value or a tombstone to partition 0, as a batch of its own.
    pub fn put(&self, topic: &str, key: &str, value: Option<&str>) {
        let producer: BaseProducer = self.config().create().unwrap();
        let record = BaseRecord { payload: value, ..BaseRecord::to(topic).partition(0).key(key) };
        producer.send(record).unwrap();
        producer.flush(PATIENCE).unwrap();
    }

    /// Writes a record to partition 0, without the cost of starting a producer.
    pub fn write_raw(&self, topic: &str, value: &str) {
        let batch = BatchBuilder::new(Now::read().wall).push(None, Some(value.as_bytes())).finish();
        let partition = PartitionProduceData::default().with_records(Some(batch.into()));
        let topic = TopicProduceData::default().with_name(topic_name(topic));
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(60_000)
            .with_topic_data(vec![topic.with_partition_data(vec![partition])]);
        let connection = self.wait(self.client.any_connection()).unwrap();
        let reply = self.wait(connection.send_at(&request, 9)).unwrap();
        assert_eq!(reply.responses[0].partition_responses[0].error_code, 0);
    }

    pub fn write_with(&self, producer: &BaseProducer, topic: &str, partition: i32, records: i64) {
        let first = self.end(topic, partition);
        for number in first..first + records {
            let (key, value, trace) =
                (format!("key-{number}."), format!("value-{number}."), format!("trace-{number}."));
            let headers = OwnedHeaders::new().insert(Header { key: "trace", value: Some(&trace) });
            let record = BaseRecord::to(topic).partition(partition).key(&key).payload(&value);
            producer.send(record.headers(headers)).unwrap();
        }
        producer.flush(PATIENCE).unwrap();
        assert_eq!(self.end(topic, partition), first + records);
    }

    /// Writes `records` to partition 0, in a transaction that the caller ends.
    pub fn begin_transaction(&self, topic: &str, records: i64) -> BaseProducer {
        let id = format!("{topic}-{}", self.end(topic, 0));
        let mut config = self.config();
        config.set("transactional.id", id).set("transaction.timeout.ms", "600000");
        let producer: BaseProducer = config.create().unwrap();
        producer.init_transactions(PATIENCE).unwrap();
        producer.begin_transaction().unwrap();
        self.write_with(&producer, topic, 0, records);
        producer
    }

    /// Returns once the marker is in the log.
    pub fn end_transaction(&self, topic: &str, producer: BaseProducer, commit: bool) {
        let end = self.end(topic, 0);
        if commit {
            producer.commit_transaction(PATIENCE).unwrap()
        } else {
            producer.abort_transaction(PATIENCE).unwrap()
        }
        wait_until("the marker is written", || self.end(topic, 0) > end);
    }

    /// Tries to write a record to partition 0.
    pub fn takes_writes(&self, topic: &str) -> bool {
        let producer: FutureProducer = self.config().create().unwrap();
        let record = FutureRecord::to(topic).partition(0).key("probe").payload("of some length");
        self.wait(producer.send(record, PATIENCE)).is_ok()
    }

    pub fn grant(&self, acl: Acl) {
        self.wait(self.client.create_acls(&[acl])).unwrap();
    }

    pub fn acls(&self) -> BTreeSet<Acl> {
        self.wait(self.client.describe_acls(&AclFilter::ALL)).unwrap()
    }

    pub fn configs(&self, topic: &str) -> Configs {
        let described =
            self.wait(self.client.describe_configs(&[ConfigResource::Topic(topic.into())]));
        described.all().unwrap().into_values().next().unwrap()
    }

    pub fn set_config(&self, topic: &str, key: &str, value: &str) {
        let change = [(key.to_owned(), Some(value.to_owned()))].into();
        let changes = [(ConfigResource::Topic(topic.into()), change)].into();
        self.wait(self.client.alter_configs(&changes)).all().unwrap();
    }

    pub fn end(&self, topic: &str, partition: i32) -> i64 {
        let place = [TopicPartition::new(topic, partition)];
        self.wait(self.client.list_offsets(&place, OffsetSpec::Latest)).all().unwrap()[&place[0]].0
    }

    pub fn trim(&self, topic: &str, partition: i32, before: i64) {
        let starts = [(TopicPartition::new(topic, partition), Offset(before))].into();
        self.wait(self.client.delete_records(&starts)).all().unwrap();
    }

    /// As a tool would, or a consumer that assigns its own partitions.
    pub fn commit(&self, group: &str, topic: &str, partition: i32, offset: i64) {
        let offset =
            CommittedOffset { offset: Offset(offset), leader_epoch: None, metadata: String::new() };
        let offsets = [(TopicPartition::new(topic, partition), offset)].into();
        self.wait(self.client.commit_offsets(group, &offsets)).unwrap();
    }

    pub fn delete_group(&self, group: &str) {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![GroupId(text(group))]);
        assert_eq!(self.wait(self.client.send(&request)).unwrap().results[0].error_code, 0);
    }

    pub fn committed(&self, group: &str, topic: &str, partition: i32) -> Option<i64> {
        let groups = self.wait(self.client.committed_offsets(&[group.to_owned()])).all().unwrap();
        groups[group].get(&TopicPartition::new(topic, partition)).map(|it| it.offset.0)
    }

    pub fn consumer(&self, group: &str) -> BaseConsumer {
        let mut config = self.config();
        config.set("group.id", group).set("auto.offset.reset", "earliest");
        config.set("enable.auto.commit", "false").create().unwrap()
    }

    /// Joins the group, reads and commits some records, and stays a member until dropped.
    pub fn consume(&self, group: &str, topic: &str, records: usize) -> BaseConsumer {
        let consumer = self.consumer(group);
        consumer.subscribe(&[topic]).unwrap();
        for _ in 0..records {
            wait_until("a record comes", || {
                matches!(consumer.poll(Duration::from_millis(100)), Some(Ok(_)))
            });
        }
        consumer.commit_consumer_state(CommitMode::Sync).unwrap();
        consumer
    }

    pub fn states(&self, mirror: &str) -> Vec<MirrorState> {
        let mirrors = self.wait(self.client.describe_mirrors(Some(mirror))).unwrap();
        mirrors[0].topics.iter().flat_map(|topic| &topic.partitions).map(|it| it.state).collect()
    }

    pub fn steer(&self, mirror: &str, action: SteerAction, until: MirrorState) {
        self.wait(self.client.steer_mirror(mirror, action, None)).unwrap();
        wait_until("the mirror obeys", || self.states(mirror).iter().all(|state| *state == until));
    }

    /// Changes, on disk, the batch that holds `offset`.
    pub fn damage(
        &self,
        partition: &str,
        offset: i64,
        repair_checksum: bool,
        change: impl Fn(&mut [u8]),
    ) {
        let path = self.data.path().join(partition).join(format!("{:020}.log", 0));
        let segment = fs::read(&path).unwrap();
        let mut position = 0;
        for batch in batches(&segment).map(Result::unwrap) {
            let mut bytes = batch.bytes().to_vec();
            if batch.last_offset() >= Offset(offset) {
                change(&mut bytes);
                if repair_checksum {
                    let checksum = crc32c::crc32c(&bytes[21..]);
                    bytes[17..21].copy_from_slice(&checksum.to_be_bytes());
                }
                let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
                return file.write_all_at(&bytes, position).unwrap();
            }
            position += bytes.len() as u64;
        }
        panic!("{partition} has no offset {offset}");
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.shut_down();
        }
    }
}

/// A change for [`TestCluster::damage`], which a second use undoes.
pub fn flip(text: &str) -> impl Fn(&mut [u8]) {
    move |batch| {
        let found =
            batch.windows(text.len()).position(|bytes| bytes.eq_ignore_ascii_case(text.as_bytes()));
        batch[found.unwrap()] ^= 0x20;
    }
}
