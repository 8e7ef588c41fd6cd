//! The demo's applications: an ordinary librdkafka producer and consumer group, and their ledger.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_client::{Cluster, NewTopic};
use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::failure;
use crate::failure::Result;
use crate::playbook::Endpoint;

/// This many orders are there before the migration starts.
pub const BACKLOG: usize = 50_000;
/// This allows some minutes of trade, should the machine be that slow.
const MAX_ORDERS: usize = 2_000_000;
const ORDERS_PER_TICK: usize = 20;
const TICK: Duration = Duration::from_millis(10);
/// On the old cluster the consumer stays this far behind, so that it has a place to resume from.
const CONSUMER_LAG: usize = 500;
const PATIENCE: Duration = Duration::from_secs(60);
const TOPIC: &str = "orders";

#[derive(Default)]
struct OrderBook {
    /// An order's number is its index here.
    orders: Vec<Order>,
    written: usize,
    read: usize,
    /// This counts each order once, where `read` counts repeats too.
    seen: usize,
}

#[derive(Default, Clone, Copy)]
struct Order {
    is_acknowledged: bool,
    reads: usize,
}

#[derive(Clone, Default)]
pub struct Shop(Arc<Mutex<OrderBook>>);

pub struct RunningShop {
    shop: Shop,
    producer: Worker,
    consumer: Worker,
}

struct Worker {
    stop: DropGuard,
    thread: JoinHandle<Result<()>>,
}

impl Shop {
    pub async fn open(cluster: &Endpoint) -> Result<Self> {
        let topics = [NewTopic::new(TOPIC, 6, 1), NewTopic::new("tmp-scratch", 1, 1)];
        Cluster::new(cluster.client.clone()).create_topics(&topics).await.map_err(failure)?;
        Ok(Self::default())
    }

    pub fn start(&self, bootstrap: &str) -> RunningShop {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", bootstrap).set("client.id", "shop");
        let lag = if self.written() == 0 { CONSUMER_LAG } else { 0 };
        let producing = (self.clone(), config.clone());
        let consuming = (self.clone(), config);
        RunningShop {
            shop: self.clone(),
            producer: Worker::start(move |stop| producing.0.produce(producing.1, stop)),
            consumer: Worker::start(move |stop| consuming.0.consume(consuming.1, lag, stop)),
        }
    }

    /// Counts the orders that a broker has acknowledged.
    pub fn written(&self) -> usize {
        self.0.lock().written
    }

    pub fn read(&self) -> usize {
        self.0.lock().read
    }

    pub fn lost_and_repeated(&self) -> (usize, usize) {
        let book = self.0.lock();
        let lost = book.orders.iter().filter(|order| order.is_acknowledged && order.reads == 0);
        (lost.count(), book.read - book.seen)
    }

    fn produce(&self, mut config: ClientConfig, stop: &CancellationToken) -> Result<()> {
        config.set("enable.idempotence", "true").set("compression.type", "zstd");
        let producer: BaseProducer<Self> =
            config.create_with_context(self.clone()).map_err(failure)?;
        while !stop.is_cancelled() {
            let first = self.0.lock().orders.len();
            let end = (first + ORDERS_PER_TICK).clamp(BACKLOG, MAX_ORDERS);
            self.0.lock().orders.resize(end, Order::default());
            for number in first..end {
                let key = number.to_string();
                let value = format!(r#"{{"order":{number},"item":"tea"}}"#);
                let record = BaseRecord::with_opaque_to(TOPIC, number).key(&key).payload(&value);
                producer.send(record).map_err(|(error, _)| failure(error))?;
            }
            producer.poll(TICK);
        }
        producer.flush(PATIENCE).map_err(failure)
    }

    fn consume(
        &self,
        mut config: ClientConfig,
        lag: usize,
        stop: &CancellationToken,
    ) -> Result<()> {
        // Were the group's position lost on the way, `earliest` would show it as repeats.
        config.set("group.id", "billing").set("auto.offset.reset", "earliest");
        config.set("enable.auto.commit", "false").set("fetch.wait.max.ms", "50");
        let consumer: BaseConsumer = config.create().map_err(failure)?;
        consumer.subscribe(&[TOPIC]).map_err(failure)?;
        let read_before = self.read();
        while !stop.is_cancelled() {
            if lag > 0 && self.read() + lag >= self.written() {
                std::thread::sleep(TICK);
                continue;
            }
            match consumer.poll(TICK) {
                Some(Ok(record)) => self.note_read(record.key())?,
                Some(Err(error @ KafkaError::MessageConsumptionFatal(_))) => {
                    return Err(failure(error));
                }
                Some(Err(_)) | None => {}
            }
        }
        if self.read() > read_before {
            consumer.commit_consumer_state(CommitMode::Sync).map_err(failure)?;
        }
        Ok(())
    }

    fn note_read(&self, key: Option<&[u8]>) -> Result<()> {
        let number = key.and_then(|key| str::from_utf8(key).ok()?.parse::<usize>().ok());
        let book = &mut *self.0.lock();
        let order = number.and_then(|number| book.orders.get_mut(number));
        let order = order.ok_or_else(|| failure("the shop read an order that it never wrote"))?;
        order.reads += 1;
        book.seen += usize::from(order.reads == 1);
        book.read += 1;
        Ok(())
    }
}

impl ClientContext for Shop {}

impl ProducerContext for Shop {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, number: usize) {
        if result.is_ok() {
            let mut book = self.0.lock();
            book.orders[number].is_acknowledged = true;
            book.written += 1;
        }
    }
}

impl RunningShop {
    pub async fn until_read(&self, orders: usize) -> Result<()> {
        // An application that has ended says why when it is stopped.
        let has_ended = || self.producer.thread.is_finished() || self.consumer.thread.is_finished();
        if wait_until(|| has_ended() || self.shop.0.lock().seen >= orders).await {
            return Ok(());
        }
        Err(failure(format!("the shop has read only {} of {orders} orders", self.shop.read())))
    }

    pub async fn stop(self) -> Result<()> {
        tokio::try_join!(self.producer.stop(), self.consumer.stop()).map(drop)
    }

    /// Stops taking orders, and reads the rest. What does not come in time counts as lost.
    pub async fn finish(self) -> Result<()> {
        self.producer.stop().await?;
        wait_until(|| self.consumer.thread.is_finished() || self.shop.lost_and_repeated().0 == 0)
            .await;
        self.consumer.stop().await
    }
}

impl Worker {
    fn start(work: impl FnOnce(&CancellationToken) -> Result<()> + Send + 'static) -> Self {
        let stop = CancellationToken::new();
        Self { stop: stop.clone().drop_guard(), thread: spawn_blocking(move || work(&stop)) }
    }

    async fn stop(self) -> Result<()> {
        drop(self.stop);
        self.thread.await.map_err(failure)?
    }
}

async fn wait_until(condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !condition() && Instant::now() < deadline {
        tokio::time::sleep(TICK).await;
    }
    condition()
}
