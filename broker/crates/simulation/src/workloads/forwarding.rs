//! Clients write, commit and transact through a cluster that forwards to a real node, while an
//! operator tries to switch. Each acknowledged write ends up there once, at its offset.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use ferry_env::clock;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::forwarding::{
    DescribeForwardingRequest, ForwardMirrorRequest, PromoteMirrorRequest, SwitchPhase,
};
use ferry_wire::mirror::{CreateMirrorRequest, ForwardingState, MirrorSetting, StartMirrorRequest};
use ferry_wire::{Offset, ProducerEpoch, ProducerId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::InitProducerIdRequest;
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use super::{Calm, groups, topics, transactions};
use crate::client::{CLIENT_PORT, Client, insist};
use crate::cluster::Cluster;
use crate::log_files::sound_batches;
use crate::machine::process::Host;
use crate::machine::{network, up_to_millis};
use crate::sights::Sight;

const MIRROR: &str = "m";
const TOPIC: &str = "shared";

/// The values that were acknowledged, by their offsets.
#[derive(Default)]
struct Ledger(RefCell<BTreeMap<Offset, String>>);

impl Ledger {
    fn note(&self, offset: Offset, value: String) {
        tracing::debug!("{value} is acknowledged at {offset}");
        let before = self.0.borrow_mut().insert(offset, value);
        assert_eq!(before, None, "offset {offset} was given to two writes");
    }
}

/// Returns the source.
pub async fn set_up(cluster: &Cluster) -> &'static Cluster {
    let source = Cluster::found_source().await;
    transactions::set_up(source).await;
    transactions::find_coordinators(cluster).await;
    topics::create(source, TOPIC, 1).await;
    let address = format!("{}:{CLIENT_PORT}", Host::SOURCE.ip());
    let settings = [
        ("bootstrap.servers", &*address),
        ("replication.factor", "3"),
        ("socket.timeout.ms", "2000"),
        ("request.timeout.ms", "2000"),
    ];
    let settings =
        settings.map(|(key, value)| MirrorSetting { key: key.into(), value: value.into() });
    let (mirror, all) = (|| MIRROR.to_owned(), || ".*".to_owned());
    let create =
        CreateMirrorRequest { mirror: mirror(), settings: settings.into(), validate_only: false };
    let start = StartMirrorRequest { mirror: mirror(), include: all(), ..Default::default() };
    let forward =
        ForwardMirrorRequest { mirror: mirror(), later_include: all(), ..Default::default() };
    let mut client = cluster.client();
    insist("the topics are forwarded", async || {
        client.call(&create, 0, |it| it.status.error_code).await.ok()?;
        client.call(&start, 0, |it| it.status.error_code).await.ok()?;
        let reply = client.call(&forward, 0, |it| it.status.error_code).await.ok()?;
        (reply.topics.len() == 2).then_some(())
    })
    .await;
    source
}

pub async fn run(cluster: &'static Cluster, source: &'static Cluster, calm: &Calm) {
    // The clients go on until the switch is over and the source is dead, and only then check.
    let (ledger, end) = (Ledger::default(), Calm::default());
    let operate = async {
        tokio::join!(switch(cluster, calm), harm(cluster, source, calm));
        cluster.boot_all().await;
        source.boot_all().await;
        network::mend_all();
        let mut client = cluster.client();
        insist("the switch is decided", async || promote(&mut client).await.then_some(())).await;
        sleep(up_to_millis(1000)).await;
        source.kill(Host::SOURCE);
        sleep(up_to_millis(1000)).await;
        end.0.cancel();
    };
    tokio::join!(
        operate,
        write_idempotently(cluster, &ledger, &end),
        write_directly(source, &ledger, &end),
        groups::run(cluster, &end),
        transactions::run(cluster, &end, false),
    );
    check(cluster, ledger).await;
}

/// Returns whether the topics are switched, by this call or an earlier one.
async fn promote(client: &mut Client) -> bool {
    let request = PromoteMirrorRequest { mirror: MIRROR.into(), ..Default::default() };
    let reply = client.call(&request, 0, |it| it.status.error_code).await;
    tracing::info!("operator: promote: {:?}", reply.as_ref().map(|it| &it.obstacles));
    reply.is_ok_and(|reply| reply.obstacles.is_empty())
}

async fn switch(cluster: &Cluster, calm: &Calm) {
    let mut client = cluster.client();
    while calm.is_awaited_after(2000).await {
        if promote(&mut client).await {
            return Sight::SwitchUnderFaults.note();
        }
    }
}

/// Adds to the other faults those of the source, and some that are aimed at a switch's phases.
async fn harm(cluster: &Cluster, source: &Cluster, calm: &Calm) {
    let request = DescribeForwardingRequest { mirror: MIRROR.into(), ..Default::default() };
    let (mut client, mut last) = (cluster.client(), None);
    while calm.is_awaited_after(60).await {
        let described = client.call(&request, 0, |it| it.status.error_code).await;
        let now = described.ok().map(|it| (it.topics[0].state, it.topics[0].switch));
        let is_news = now.is_some() && std::mem::replace(&mut last, now) != now;
        let Some((state, phase)) = now else { continue };
        let is_aimed =
            is_news && (phase != SwitchPhase::Unknown || state == ForwardingState::Switched);
        if rand::random_bool(0.1) {
            source.boot(Host::SOURCE).await;
        }
        if !rand::random_bool(if is_aimed { 0.35 } else { 0.005 }) {
            continue;
        }
        Sight::FaultAt(phase).note();
        let victim = *cluster.hosts.choose(&mut rand::rng()).unwrap();
        match rand::random_range(0..4) {
            0 if source.is_serving(Host::SOURCE) => source.kill(Host::SOURCE),
            1 => network::cut(victim, Host::SOURCE),
            2 => network::cut(Host::SOURCE, victim),
            _ if cluster.is_serving(victim) => {
                cluster.kill(victim);
                cluster.boot(victim).await;
            }
            _ => {}
        }
    }
}

/// Repeats each batch until it is acknowledged, and meets no error that would end a real producer.
async fn write_idempotently(cluster: &Cluster, ledger: &Ledger, end: &Calm) {
    let mut client = cluster.client();
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let granted = async || client.call(&request, 4, |it| it.error_code).await.ok();
    let id = ProducerId(insist("there is a producer id", granted).await.producer_id.0);
    let mut sequence = 0;
    while end.is_awaited_after(200).await {
        let value = format!("moved write {sequence}");
        let mut batch = BatchBuilder::new(clock::wall()).producer(id, ProducerEpoch(0), sequence);
        let batch = batch.push(None, Some(value.as_bytes())).finish();
        let write = async || match client.produce(TOPIC, batch.clone()).await {
            Err(error) if !error.is_retriable() => panic!("{value} has failed with {error}"),
            answer => answer.ok(),
        };
        ledger.note(insist("a write is acknowledged", write).await, value);
        sequence += 1;
    }
}

/// A forgotten producer, which writes too seldom to be seen. The fence must stop it in time.
async fn write_directly(source: &Cluster, ledger: &Ledger, end: &Calm) {
    let (mut client, mut count) = (source.client(), 0);
    while end.is_awaited_after(1500).await {
        count += 1;
        let value = format!("direct write {count}");
        let batch = BatchBuilder::new(clock::wall()).push(None, Some(value.as_bytes())).finish();
        match client.produce(TOPIC, batch).await {
            Ok(offset) => ledger.note(offset, value),
            Err(ResponseError::MessageTooLarge) => Sight::DirectWriteFenced.note(),
            Err(_) => {}
        }
    }
}

async fn check(cluster: &Cluster, ledger: Ledger) {
    let (mut client, mut stored) = (cluster.client(), BTreeMap::new());
    let last = BatchBuilder::new(clock::wall()).push(None, Some(b"last")).finish();
    let write = async || client.produce(TOPIC, last.clone()).await.ok();
    let (end, mut next) = (insist("a write is acknowledged", write).await, Offset(0));
    while next < end {
        let read = async || client.fetch(TOPIC, 0, next).await.ok()?.records;
        for batch in sound_batches(&insist("every record can be read", read).await) {
            stored.extend(batch.values());
            next = batch.id.next;
        }
    }
    for (offset, value) in ledger.0.take() {
        assert_eq!(stored.get(&offset), Some(&value), "the write at {offset} is lost");
    }
    let values = Vec::from_iter(stored.values().filter(|value| *value != "last"));
    assert_eq!(BTreeSet::from_iter(&values).len(), values.len(), "a write is there twice");
    topics::compare_replicas(cluster, TOPIC, Offset(0), |_| true).await;
}
