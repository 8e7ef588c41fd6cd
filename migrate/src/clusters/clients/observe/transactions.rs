//! Transactional ids, and the topics that they write.
//!
//! A coordinator names the topics of an open transaction only, and nothing before Kafka 3.0. Its
//! log names those of past ones too, until it is compacted. The topics' own producers fill in the
//! rest.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ferry_client::ClientError;
use ferry_metadata::names::{TRANSACTIONS_TOPIC, is_internal};
use ferry_wire::fields::Reader;
use ferry_wire::{Offset, ProducerId, Timestamp, WireError};
use kafka_protocol::messages::{DescribeTransactionsRequest, ListTransactionsRequest};

use super::Round;
use super::follower::{Coverage, TopicFollower};
use crate::judge::clients::{Cause, LastUse, TransactionalId, Writes};
use crate::words::some_of;

/// The codes of the states in which the producer has just started, and has a transaction open.
const EMPTY: i8 = 0;
const ONGOING: i8 = 1;
const ONGOING_NAME: &str = "Ongoing";

#[derive(Default)]
pub struct TransactionTracker {
    log: TopicFollower,
    known: BTreeMap<String, Known>,
}

#[derive(Default)]
struct Known {
    id: TransactionalId,
    /// The topics of its open transaction.
    open: BTreeSet<String>,
    /// The newest record that has been read. All of one id's records are in one partition.
    offset: Option<Offset>,
    has_expired: bool,
    /// These are its epoch and the start of its latest transaction, as its coordinator last
    /// described them.
    described: Option<(i16, i64)>,
}

/// The parts of Kafka's `TransactionLogValue` that matter here.
#[derive(Debug, PartialEq, Eq)]
pub struct LogValue {
    producer_id: ProducerId,
    state: i8,
    topics: Vec<String>,
    updated: Timestamp,
}

pub fn read_value(value: &[u8]) -> Result<LogValue, WireError> {
    let mut input = Reader::new(value, false);
    let version: i16 = input.get()?;
    input.set_flexible(version >= 1);
    let producer_id = input.get()?;
    let _epoch: i16 = input.get()?;
    let _timeout_ms: i32 = input.get()?;
    let state = input.get()?;
    let topics = input.nullable_array(|input| {
        let topic: String = input.get()?;
        input.get::<Vec<i32>>()?;
        input.skip_tags().map(|()| topic)
    })?;
    Ok(LogValue { producer_id, state, topics: topics.unwrap_or_default(), updated: input.get()? })
}

fn read_key(key: &[u8]) -> Option<String> {
    let mut input = Reader::new(key, false);
    input.get::<i16>().ok().filter(|kind| *kind == 0).and_then(|_| input.get().ok())
}

impl Known {
    fn note(&mut self, topics: &[String], made: LastUse) {
        self.id.last.add(made);
        for topic in topics.iter().filter(|topic| !is_internal(topic)) {
            self.id.topics.entry(topic.clone()).or_default().add(made);
        }
    }

    /// A producer that starts names no topic yet, and is taken to want those that it had.
    fn note_start(&mut self, made: LastUse) {
        self.id.topics.values_mut().for_each(|it| it.add(made));
    }

    fn set_state(&mut self, producer_id: ProducerId, is_open: bool, topics: Vec<String>) {
        self.id.producer_id = producer_id;
        self.id.is_open = is_open;
        self.open = topics.into_iter().filter(|_| is_open).collect();
    }
}

impl TransactionTracker {
    pub async fn look(&mut self, round: &Round<'_>) {
        for Known { id, .. } in self.known.values_mut() {
            id.topics.values_mut().chain([&mut id.last]).for_each(|it| it.is_current = false);
        }
        let coverage = self.read_log(round).await;
        if matches!(coverage, Coverage::Whole) {
            self.known.retain(|_, it| !it.has_expired);
            return;
        }
        let listed = self.ask_coordinators(round).await;
        let grant = format!("grant this client Read on topic {TRANSACTIONS_TOPIC}");
        match (coverage, listed) {
            (Coverage::Failed(error), _) => {
                round.gap(Cause::Failed, format!("transactional ids may be missing: {error}"));
            }
            (Coverage::Partial, _) => round.gap(
                Cause::Limit,
                format!("older parts of {TRANSACTIONS_TOPIC} are not read yet, so idle transactional ids may be missing or lack topics"),
            ),
            (Coverage::Absent, Err(ClientError::Unsupported { .. })) => {
                // Without an authorizer nothing is hidden, so no transaction has ever begun.
                if !matches!(round.cluster.client.acls_if_any().await, Ok(None)) {
                    round.gap(Cause::Limit, format!("no transactional id shows; if there are any, {grant}"));
                }
            }
            (_, Err(ClientError::Unsupported { .. })) => {
                round.gap(Cause::Denied, format!("transactional ids cannot be seen; {grant}"));
            }
            (_, Err(error)) => {
                round.gap(Cause::Failed, format!("transactional ids may be missing: {error}"));
            }
            (Coverage::Absent, Ok(())) if self.known.is_empty() => {}
            (_, Ok(())) => round.gap(
                Cause::Denied,
                format!("only transactional ids that this client may describe show, and not all their topics; {grant}"),
            ),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    async fn read_log(&mut self, round: &Round<'_>) -> Coverage {
        let all = &mut self.known;
        let follow = self.log.follow(round, TRANSACTIONS_TOPIC, |record, is_new| {
            let Some(name) = record.key.and_then(read_key) else { return };
            let Ok(value) = record.value.map(read_value).transpose() else { return };
            let known = all.entry(name).or_default();
            let is_newest = known.offset <= Some(record.offset);
            if is_newest {
                known.offset = Some(record.offset);
                known.has_expired = value.is_none();
            }
            let Some(value) = value else { return };
            let made = if is_new { round.lately() } else { LastUse::at(value.updated) };
            known.note(&value.topics, made);
            if is_new && value.state == EMPTY {
                known.note_start(made);
            }
            if is_newest {
                known.set_state(value.producer_id, value.state == ONGOING, value.topics);
            }
        });
        follow.await
    }

    async fn ask_coordinators(&mut self, round: &Round<'_>) -> Result<(), ClientError> {
        let mut listed = BTreeSet::new();
        for (address, reply) in round.ask_all(&ListTransactionsRequest::default()).await {
            let reply = reply?;
            ClientError::check(address, reply.error_code, None)?;
            let ids: Vec<_> =
                reply.transaction_states.iter().map(|it| it.transactional_id.clone()).collect();
            if ids.is_empty() {
                continue;
            }
            let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
            let described = round.ask(address, &request).await?.transaction_states;
            for it in described.into_iter().filter(|it| it.error_code == 0) {
                listed.insert(it.transactional_id.to_string());
                let known = self.known.entry(it.transactional_id.to_string()).or_default();
                let topics: Vec<_> = it.topics.iter().map(|it| it.topic.to_string()).collect();
                let mark = (it.producer_epoch, it.transaction_start_time_ms);
                known.note(&topics, LastUse::at(Timestamp(it.transaction_start_time_ms)));
                if known.described.replace(mark).is_some_and(|earlier| earlier != mark) {
                    known.note(&topics, round.lately());
                }
                let is_open = &*it.transaction_state == ONGOING_NAME;
                known.set_state(ProducerId(it.producer_id.0), is_open, topics);
            }
        }
        self.known.retain(|name, it| it.offset.is_some() || listed.contains(name));
        Ok(())
    }

    /// Adds the topics in which each one's producer id has been seen.
    pub fn with_topics(
        &mut self,
        round: &Round<'_>,
        writes: &BTreeMap<String, Writes>,
    ) -> BTreeMap<String, TransactionalId> {
        let mut by_producer: HashMap<_, _> =
            self.known.values_mut().map(|it| (it.id.producer_id, it)).collect();
        for (topic, writes) in writes {
            for (id, producer) in &writes.producers {
                if let Some(known) = id.and_then(|id| by_producer.get_mut(&id)) {
                    known.note(std::slice::from_ref(topic), producer.last);
                }
            }
        }
        let mut ids = BTreeMap::new();
        for (name, known) in self.known.iter_mut().filter(|(_, it)| !it.has_expired) {
            if known.id.is_open {
                known.note(&Vec::from_iter(known.open.clone()), LastUse::current(round.now));
            }
            ids.insert(name.clone(), known.id.clone());
        }
        let unplaced = some_of(ids.iter().filter(|(_, it)| it.topics.is_empty()).map(|it| it.0));
        if round.depth.is_thorough && !unplaced.is_empty() {
            let what = "no topic shows for these transactional ids until they write";
            round.gap(Cause::Limit, format!("{what}: {unplaced}"));
        }
        ids
    }
}
