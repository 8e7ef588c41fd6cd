//! An idempotent writer, a transactional one and a consumer group, which keep account of their work.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Isolation, Record, Transactor, eventually};
use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaError;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::equality::check_equal;

const PLAIN: &str = "plain";
const LEDGER: &str = "ledger";
pub const TOPICS: &[&str] = &[LEDGER, PLAIN];
const GROUP: &str = "audit";
/// Keeps the logs small, and leaves the cluster some of the machine.
const WRITE_INTERVAL: Duration = Duration::from_millis(20);

/// A client gives up soon on a broker that hangs, and never on a record.
const BRISK: [(&str, &str); 4] = [
    ("socket.timeout.ms", "3000"),
    ("topic.metadata.refresh.interval.ms", "500"),
    ("reconnect.backoff.max.ms", "500"),
    ("socket.connection.setup.timeout.ms", "2000"),
];
const PRODUCER: [(&str, &str); 2] =
    [("enable.idempotence", "true"), ("request.timeout.ms", "2000")];

type Entry = (TopicPartition, Offset, String);

#[derive(Default)]
struct Account {
    acknowledged: Mutex<Vec<Entry>>,
    committed: Mutex<Vec<Entry>>,
    consumed: Mutex<Vec<Entry>>,
    writers_stop: AtomicBool,
    reader_stops: AtomicBool,
}

impl Account {
    fn sizes(&self) -> [usize; 3] {
        [&self.acknowledged, &self.committed, &self.consumed].map(|list| list.lock().len())
    }
}

pub struct Traffic {
    client: Client,
    account: Arc<Account>,
    writers: JoinSet<Result<()>>,
    reader: JoinSet<Result<()>>,
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.account.reader_stops.store(true, Ordering::Relaxed);
    }
}

impl Traffic {
    pub async fn start(client: Client) -> Result<Self> {
        Self::start_with(client, &[]).await
    }

    pub async fn start_with(client: Client, topic_configs: &[(&str, &str)]) -> Result<Self> {
        let configs = [&[("min.insync.replicas", "2")], topic_configs].concat();
        for topic in TOPICS {
            client.create_replicated_topic(topic, 3, 3, &configs).await?;
        }
        let (account, mut writers, mut reader) = (Arc::default(), JoinSet::new(), JoinSet::new());
        writers.spawn(write(client.clone(), Arc::clone(&account)));
        writers.spawn(transact(client.clone(), Arc::clone(&account)));
        let (of, into) = (client.clone(), Arc::clone(&account));
        reader.spawn_blocking(move || consume(&of, &into));
        Ok(Self { client, account, writers, reader })
    }

    /// Waits until all three have done some more work on every partition.
    pub async fn goes_on(&mut self) -> Result<()> {
        self.grows(&[0, 1, 2]).await
    }

    /// As in Kafka, a transaction waits while its coordinator cannot reach one of its leaders.
    pub async fn goes_on_but_for_transactions(&mut self) -> Result<()> {
        self.grows(&[0, 2]).await
    }

    /// `lists` are places in [`Account::sizes`].
    async fn grows(&mut self, lists: &[usize]) -> Result<()> {
        let before = self.account.sizes();
        eventually("the traffic to go on", async || {
            if let Some(ended) = self.writers.try_join_next().or(self.reader.try_join_next()) {
                return Ok(ended?);
            }
            let now = self.account.sizes();
            ensure!(
                lists.iter().all(|&at| now[at] > before[at] + 30),
                "{before:?}, and now {now:?}"
            );
            Ok(Ok(()))
        })
        .await?
    }

    /// Returns what was acknowledged and committed, which is just what the group must have read.
    pub async fn stop(mut self) -> Result<Written> {
        let account = self.account.clone();
        account.writers_stop.store(true, Ordering::Relaxed);
        std::mem::take(&mut self.writers).join_all().await.into_iter().collect::<Result<()>>()?;
        eventually("the group to read it all", async || {
            let [acknowledged, committed, consumed] = account.sizes();
            ensure!(consumed >= acknowledged + committed, "{:?}", account.sizes());
            Ok(())
        })
        .await?;
        account.reader_stops.store(true, Ordering::Relaxed);
        std::mem::take(&mut self.reader).join_all().await.into_iter().collect::<Result<()>>()?;

        // The sort is stable, so each partition stays in the order of writing, or of reading.
        let by_partition = |lists: &[&Mutex<Vec<Entry>>]| {
            let mut all = Vec::from_iter(lists.iter().flat_map(|list| list.lock().clone()));
            all.sort_by(|a, b| a.0.cmp(&b.0));
            all
        };
        let written = by_partition(&[&account.acknowledged, &account.committed]);
        check_equal(&written, &by_partition(&[&account.consumed]))?;
        Ok(Written(written))
    }

    /// The logs must hold exactly what was acknowledged, and the group must have read just that.
    pub async fn stop_and_check(self) -> Result<()> {
        let client = self.client.clone();
        self.stop().await?.check_all_is_kept(&client).await
    }
}

/// By partition and offset.
pub struct Written(Vec<Entry>);

impl Written {
    pub async fn check_all_is_kept(&self, client: &Client) -> Result<()> {
        let written = &self.0;
        let stored = client.read(TOPICS, Isolation::ReadCommitted).await?;
        check_equal(written, &Vec::from_iter(stored.into_iter().map(entry)))?;
        let with_aborted = client.read(TOPICS, Isolation::ReadUncommitted).await?;
        assert!(with_aborted.len() > written.len(), "no transaction was aborted");
        for last in written.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last) {
            assert!(client.committed(GROUP, &last.0).await? > Some(last.1), "{last:?}");
        }
        Ok(())
    }

    /// Each partition may have lost its newest records, but no others. Returns how many are lost.
    pub async fn check_a_prefix_is_kept(&self, client: &Client) -> Result<usize> {
        let stored = client.read(TOPICS, Isolation::ReadUncommitted).await?;
        let stored = Vec::from_iter(stored.into_iter().map(entry));
        let mut lost = 0;
        for written in self.0.chunk_by(|a, b| a.0 == b.0) {
            let partition = &written[0].0;
            let log = eventually("a leader", async || client.raw_log(partition).await).await?;
            let mut next = Offset(0);
            for batch in log.batches() {
                ensure!(batch.base_offset() == next, "{partition} has a hole at {next}");
                next = batch.next_offset();
            }
            // The ledger also holds the records of aborted transactions.
            let values = BTreeSet::from_iter(written.iter().map(|it| &it.2));
            let counts = |it: &&Entry| &*partition.topic == PLAIN || values.contains(&it.2);
            let kept = stored.iter().filter(|it| it.0 == *partition).filter(counts);
            let kept = Vec::from_iter(kept.cloned());
            check_equal(&written[..kept.len().min(written.len())], &kept)?;
            lost += written.len() - kept.len();
        }
        Ok(lost)
    }
}

fn entry(record: Record) -> Entry {
    (record.partition, record.offset, record.value.unwrap_or_default())
}

async fn write_round(
    writer: &ferry_compat_tests::Writer,
    topic: &str,
    round: usize,
) -> Result<Vec<Entry>> {
    let each = (0..3).map(async |index| {
        let partition = TopicPartition::new(topic, index);
        let values = [0, 1].map(|n| format!("{round}.{n}"));
        let offsets = writer.write(&partition, values.clone()).await?;
        let entries = offsets.into_iter().zip(values);
        anyhow::Ok(Vec::from_iter(entries.map(|(at, value)| (partition.clone(), at, value))))
    });
    Ok(futures::future::try_join_all(each).await?.concat())
}

async fn write(client: Client, account: Arc<Account>) -> Result<()> {
    let writer =
        client.writer(&[&BRISK[..], &PRODUCER, &[("message.timeout.ms", "0")]].concat())?;
    for round in (0..).take_while(|_| !account.writers_stop.load(Ordering::Relaxed)) {
        let entries = write_round(&writer, PLAIN, round).await?;
        account.acknowledged.lock().extend(entries);
        sleep(WRITE_INTERVAL).await;
    }
    Ok(())
}

/// Aborts every third transaction, and any that the client says it must.
async fn transact(client: Client, account: Arc<Account>) -> Result<()> {
    let till = client.transactor_with("till", &[&BRISK[..], &PRODUCER].concat()).await?;
    for round in (0..).take_while(|_| !account.writers_stop.load(Ordering::Relaxed)) {
        till.begin()?;
        match write_round(&till, LEDGER, round).await {
            Ok(entries) if round % 3 > 0 && try_commit(&till).await? => {
                account.committed.lock().extend(entries);
            }
            _ => till.abort().await?,
        }
        sleep(WRITE_INTERVAL).await;
    }
    Ok(())
}

async fn try_commit(till: &Transactor) -> Result<bool> {
    let Err(error) = till.commit().await else { return Ok(true) };
    match error.downcast_ref() {
        Some(KafkaError::Transaction(cause)) if cause.txn_requires_abort() => Ok(false),
        _ => Err(error),
    }
}

/// Its session outlasts the test, so a record that it reads twice is the cluster's fault.
fn consume(client: &Client, account: &Account) -> Result<()> {
    let own = [
        ("auto.offset.reset", "earliest"),
        ("enable.partition.eof", "false"),
        ("session.timeout.ms", "280000"),
        ("heartbeat.interval.ms", "500"),
    ];
    let consumer = client.consumer(GROUP, &[&BRISK[..], &own].concat())?;
    consumer.subscribe(TOPICS)?;
    while !account.reader_stops.load(Ordering::Relaxed) {
        if let Some(Ok(message)) = consumer.poll(Duration::from_millis(50)) {
            let mut consumed = account.consumed.lock();
            consumed.push(entry(message.into()));
            if consumed.len().is_multiple_of(50) {
                consumer.commit_consumer_state(CommitMode::Async)?;
            }
        }
    }
    // By position: the client refuses to commit its state if the last commit covered it all.
    Ok(consumer.commit(&consumer.position()?, CommitMode::Sync)?)
}
