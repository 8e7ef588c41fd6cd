//! What `__mirror_state` keeps of a source's `__consumer_offsets` and `__transaction_state`: each
//! group's latest offsets, those that wait for a transaction, and the commits that are decided but
//! not complete. Keys and values are the source's own.
//!
//! One log holds all of it, with how far each of the source's logs has been read. So after any
//! crash the copy is what the source's coordinators had at those positions.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use ferry_coordinator::Record;
use ferry_coordinator_runtime::ShardChange;
use ferry_wire::fields::{Field, Reader};
use ferry_wire::{
    LeaderEpoch, Offset, ProducerId, Timestamp, TopicPartition, WireError, wire_struct,
};

use super::keys::{
    COMMITS_HEADER_KEY, COMMITS_POSITION_KEY, COMMITS_RECORD_KEY, VALUE_VERSION, read_value,
    versioned,
};

wire_struct! {
    #[derive(Debug, Copy, Eq)]
    pub(crate) struct Header {
        pub term: Offset,
        /// It counts the times that the copy was begun, so that an earlier reader is refused.
        pub generation: i64,
        /// Since when the source has committed nothing that the copy lacks. It is 0 if it may have.
        pub synchronous_since: Timestamp,
        /// A stop is deciding by the copy, which takes nothing more in this term.
        pub is_frozen: bool,
    }

    /// How far one log has been read.
    #[derive(Debug, Copy, Eq)]
    pub(crate) struct Position {
        pub next: Offset,
        pub last_epoch: LeaderEpoch,
    }

    /// A record's value, and the offset of its batch on the source.
    #[derive(Debug, Eq)]
    pub(crate) struct Held {
        pub offset: Offset,
        pub value: Bytes,
    }

    /// The key of a position or a record. A position has no producer, and an empty key.
    struct EntryKey {
        mirror: String,
        topic: String,
        partition: i32,
        /// The record counts once this producer commits. It is unknown if the record counts already.
        producer: ProducerId,
        key: Bytes,
    }
}

/// The copies of the mirrors in one shard, by their names.
#[derive(Debug, Default)]
pub(crate) struct CommitCopies(HashMap<String, CommitCopy>);

#[derive(Debug, Default)]
pub(crate) struct CommitCopy {
    pub header: Header,
    pub logs: BTreeMap<TopicPartition, LogCopy>,
}

#[derive(Debug, Default)]
pub(crate) struct LogCopy {
    pub position: Option<Position>,
    pub committed: BTreeMap<Bytes, Held>,
    pub pending: BTreeMap<(ProducerId, Bytes), Held>,
}

/// What one fetch has brought of one log.
pub(crate) struct Fetched {
    pub log: TopicPartition,
    /// Each has the offset of its batch. A record that need not be kept has become a tombstone.
    pub changes: Vec<(Offset, ShardChange)>,
    pub end: Position,
}

impl Header {
    pub fn record(&self, mirror: &str) -> Record {
        Record::new(header_key(mirror), versioned(VALUE_VERSION, self))
    }
}

fn header_key(mirror: &str) -> Bytes {
    versioned(COMMITS_HEADER_KEY, &mirror.to_owned())
}

/// Makes the records of one log's copy.
struct Entries<'a>(&'a str, &'a TopicPartition);

impl Entries<'_> {
    fn position(&self, position: Option<&Position>) -> Record {
        self.entry(COMMITS_POSITION_KEY, ProducerId::NONE, &Bytes::new(), position)
    }

    fn held(&self, producer: ProducerId, key: &Bytes, held: Option<&Held>) -> Record {
        self.entry(COMMITS_RECORD_KEY, producer, key, held)
    }

    fn entry(
        &self,
        kind: i16,
        producer: ProducerId,
        key: &Bytes,
        value: Option<&impl Field>,
    ) -> Record {
        let Self(mirror, TopicPartition { topic, partition }) = *self;
        let (mirror, topic, key) = (mirror.into(), topic.to_string(), key.clone());
        Record {
            key: versioned(kind, &EntryKey { mirror, topic, partition: *partition, producer, key }),
            value: value.map(|value| versioned(VALUE_VERSION, value)),
        }
    }
}

impl CommitCopies {
    pub fn get(&self, mirror: &str) -> Option<&CommitCopy> {
        self.0.get(mirror)
    }

    /// Skips a record of an unknown type.
    pub fn replay(&mut self, record: &Record) -> Result<(), WireError> {
        let (mut input, value) = (Reader::new(&record.key, true), record.value.as_deref());
        let kind: i16 = input.get()?;
        let mirror = if kind == COMMITS_HEADER_KEY {
            let mirror: String = input.get()?;
            let header = value.map(read_value).transpose()?.unwrap_or_default();
            self.0.entry(mirror.clone()).or_default().header = header;
            mirror
        } else if [COMMITS_POSITION_KEY, COMMITS_RECORD_KEY].contains(&kind) {
            let EntryKey { mirror, topic, partition, producer, key } = input.get()?;
            let logs = &mut self.0.entry(mirror.clone()).or_default().logs;
            let name = TopicPartition::new(topic, partition);
            let log = logs.entry(name.clone()).or_default();
            if kind == COMMITS_POSITION_KEY {
                log.position = value.map(read_value).transpose()?;
            } else if producer == ProducerId::NONE {
                set(&mut log.committed, key, value.map(read_value).transpose()?);
            } else {
                set(&mut log.pending, (producer, key), value.map(read_value).transpose()?);
            }
            if log.position.is_none() && log.committed.is_empty() && log.pending.is_empty() {
                logs.remove(&name);
            }
            mirror
        } else {
            return Ok(());
        };
        if self.0[&mirror].header == Header::default() && self.0[&mirror].logs.is_empty() {
            self.0.remove(&mirror);
        }
        Ok(())
    }

    /// The tombstones of up to `limit` entries of the copies that are `obsolete`.
    pub fn forget(&self, limit: usize, obsolete: impl Fn(&str, &Header) -> bool) -> Vec<Record> {
        let doomed = self.0.iter().filter(|(mirror, copy)| obsolete(mirror, &copy.header));
        let all = doomed.flat_map(|(mirror, copy)| {
            std::iter::once(Record::tombstone(header_key(mirror))).chain(copy.tombstones(mirror))
        });
        all.take(limit).collect()
    }
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl CommitCopy {
    /// The records that remove all but the header.
    pub fn tombstones<'a>(&'a self, mirror: &'a str) -> impl Iterator<Item = Record> + 'a {
        self.logs.iter().flat_map(move |(name, log)| {
            let committed = log.committed.keys().map(|key| (ProducerId::NONE, key));
            let held = committed.chain(log.pending.keys().map(|(producer, key)| (*producer, key)));
            let held = held.map(move |(id, key)| Entries(mirror, name).held(id, key, None));
            held.chain([Entries(mirror, name).position(None)])
        })
    }

    pub fn position(&self, log: &TopicPartition) -> Option<Position> {
        self.logs.get(log)?.position
    }

    /// The records that take the copy of a log on to the end of what was fetched. The fetch must
    /// have begun no later than the copy ends.
    pub fn absorb(
        &self,
        mirror: &str,
        Fetched { log: name, changes, end }: Fetched,
    ) -> Vec<Record> {
        let empty = LogCopy::default();
        let log = self.logs.get(&name).unwrap_or(&empty);
        let next = log.position.map_or(Offset(0), |position| position.next);
        if end.next <= next {
            return Vec::new();
        }
        let mut draft = Draft { log, committed: BTreeMap::new(), pending: log.pending.clone() };
        let new = changes.into_iter().filter(|(offset, _)| *offset >= next);
        new.for_each(|(offset, change)| draft.apply(offset, change));

        let (entries, mut records) = (Entries(mirror, &name), Vec::new());
        for (key, held) in &draft.committed {
            if log.committed.get(key) != held.as_ref() {
                records.push(entries.held(ProducerId::NONE, key, held.as_ref()));
            }
        }
        let gone = log.pending.keys().filter(|key| !draft.pending.contains_key(key));
        records.extend(gone.map(|(producer, key)| entries.held(*producer, key, None)));
        let added = draft.pending.iter().filter(|(key, held)| log.pending.get(key) != Some(held));
        records.extend(added.map(|((id, key), held)| entries.held(*id, key, Some(held))));
        records.push(entries.position(Some(&end)));
        records
    }
}

impl LogCopy {
    /// The values that count if these producers commit, and no others do.
    pub fn settled(&self, commits: impl Fn(ProducerId) -> bool) -> BTreeMap<&Bytes, &Held> {
        let mut settled = BTreeMap::from_iter(&self.committed);
        for ((_, key), held) in self.pending.iter().filter(|((id, _), _)| commits(*id)) {
            if held.replaces(settled.get(key).copied()) {
                settled.insert(key, held);
            }
        }
        settled
    }
}

impl Held {
    /// As in the group coordinator, the later record wins, and not the later marker.
    fn replaces(&self, other: Option<&Self>) -> bool {
        other.is_none_or(|other| other.offset < self.offset)
    }
}

/// A log's copy with some changes on top.
struct Draft<'a> {
    log: &'a LogCopy,
    committed: BTreeMap<Bytes, Option<Held>>,
    pending: BTreeMap<(ProducerId, Bytes), Held>,
}

impl Draft<'_> {
    fn apply(&mut self, offset: Offset, change: ShardChange) {
        match change {
            ShardChange::Records(records, producer) => {
                for Record { key, value } in records {
                    match (value.map(|value| Held { offset, value }), producer) {
                        (Some(held), Some(producer)) => {
                            _ = self.pending.insert((producer, key), held)
                        }
                        (held, _) => {
                            if held.is_none() {
                                self.pending.retain(|(_, other), _| *other != key);
                            }
                            self.committed.insert(key, held);
                        }
                    }
                }
            }
            ShardChange::Marker { producer, commit } => {
                let ended =
                    Vec::from_iter(self.pending.extract_if(.., |(id, _), _| *id == producer));
                for ((_, key), held) in ended.into_iter().filter(|_| commit) {
                    let drafted = self.committed.get(&key).map(Option::as_ref);
                    if held.replaces(drafted.unwrap_or_else(|| self.log.committed.get(&key))) {
                        self.committed.insert(key, Some(held));
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(key: &'static str, value: Option<&'static str>, producer: Option<i64>) -> ShardChange {
        let record = Record { key: key.into(), value: value.map(Bytes::from) };
        ShardChange::Records(vec![record], producer.map(ProducerId))
    }

    fn marker(producer: i64, commit: bool) -> ShardChange {
        ShardChange::Marker { producer: ProducerId(producer), commit }
    }

    fn history() -> Vec<(Offset, ShardChange)> {
        let changes = [
            put("committed", Some("new"), Some(1)),
            put("overtaken", Some("old"), Some(1)),
            put("overtaken", Some("new"), None),
            put("aborted", Some("old"), None),
            put("aborted", Some("new"), Some(2)),
            put("deleted", Some("new"), Some(1)),
            put("deleted", None, None),
            marker(1, true),
            marker(2, false),
            put("open", Some("new"), Some(1)),
        ];
        (0..).map(Offset).zip(changes).collect()
    }

    fn absorb(copies: &mut CommitCopies, count: usize) {
        let end = Position { next: Offset(count as i64), last_epoch: LeaderEpoch(0) };
        let changes = history().into_iter().take(count).collect();
        let fetched = Fetched { log: TopicPartition::new("log", 0), changes, end };
        let records = copies.get("m").unwrap_or(&CommitCopy::default()).absorb("m", fetched);
        records.iter().for_each(|record| copies.replay(record).unwrap());
    }

    #[test]
    fn the_copy_is_the_same_however_fetches_divide_or_repeat_the_log() {
        for first in 0..=history().len() {
            let copies = &mut CommitCopies::default();
            for count in [first, history().len(), first] {
                absorb(copies, count);
            }
            let log = &copies.get("m").unwrap().logs[&TopicPartition::new("log", 0)];
            let settled = |commits: bool| {
                let line = |(key, held): (&Bytes, &Held)| [key, &b"="[..], &held.value].concat();
                let lines = Vec::from_iter(log.settled(|_| commits).into_iter().map(line));
                String::from_utf8(lines.join(&b' ')).unwrap()
            };
            assert_eq!(settled(false), "aborted=old committed=new overtaken=new");
            assert_eq!(settled(true), "aborted=old committed=new open=new overtaken=new");
        }
    }

    #[test]
    fn an_obsolete_copy_leaves_nothing() {
        let copies = &mut CommitCopies::default();
        absorb(copies, history().len());
        copies.replay(&Header { term: Offset(5), ..Header::default() }.record("m")).unwrap();
        assert_eq!(copies.forget(2, |_, _| false), []);
        while let records @ [_, ..] = &copies.forget(2, |_, _| true)[..] {
            records.iter().for_each(|record| copies.replay(record).unwrap());
        }
        assert!(copies.get("m").is_none());
    }
}
