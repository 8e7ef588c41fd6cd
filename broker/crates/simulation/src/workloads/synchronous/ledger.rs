//! The clients, and what each primary has promised them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use ferry_env::clock;
use ferry_wire::batch::{BatchBuilder, Control};
use ferry_wire::{Offset, TopicPartition};

use crate::client::{Client, insist};
use crate::cluster::Cluster;
use crate::log_files::sound_batches;
use crate::sights::Sight;
use crate::workloads::transactions::Told;
use crate::workloads::{Calm, groups, topics, transactions};

pub const TOPIC: &str = "records";

#[derive(Default)]
pub struct Ledger {
    record_count: Cell<i64>,
    group_count: Cell<i64>,
    records: RefCell<BTreeMap<Offset, String>>,
    groups: RefCell<BTreeSet<i64>>,
    transactions: RefCell<Vec<Told>>,
    /// The primary may have been freed, when this many transactions had ended.
    promised_until: Cell<Option<usize>>,
    /// The effects of the transactions before the last failover, which no later one may change.
    settled: RefCell<Vec<[usize; 3]>>,
}

impl Ledger {
    pub fn stop_promising(&self) {
        self.promised_until.set(Some(self.transactions.borrow().len()));
    }

    pub async fn use_cluster(&self, primary: &Cluster, end: &Calm) {
        let write = async {
            let mut client = primary.client();
            while end.is_awaited_after(200).await {
                let value = next(&self.record_count).to_string();
                let batch =
                    BatchBuilder::new(clock::wall()).push(None, Some(value.as_bytes())).finish();
                self.note(client.produce(TOPIC, batch).await.ok().map(|offset| (offset, value)));
            }
        };
        let consume = async {
            let mut client = primary.client();
            while end.is_awaited_after(200).await {
                let from = self.records.borrow().keys().last().copied().unwrap_or_default();
                self.note(read(&mut client, from).await.unwrap_or_default());
            }
        };
        let commit = async {
            let mut client = primary.client();
            while end.is_awaited_after(300).await {
                let number = next(&self.group_count);
                if groups::commit(&mut client, number).await && self.promised_until.get().is_none()
                {
                    self.groups.borrow_mut().insert(number);
                }
            }
        };
        tokio::join!(
            write,
            consume,
            commit,
            transactions::transact(primary, end, true, &self.transactions)
        );
    }

    fn note(&self, records: impl IntoIterator<Item = (Offset, String)>) {
        for (offset, value) in records.into_iter().filter(|_| self.promised_until.get().is_none()) {
            let before = self.records.borrow_mut().insert(offset, value.clone());
            assert!(
                before.as_ref().is_none_or(|it| *it == value),
                "{offset} held {before:?}, and now {value}"
            );
        }
    }

    /// Holds the new primary to what was promised. From then on, all that it has counts as promised.
    pub async fn check(
        &self,
        new: &Cluster,
        is_promised: bool,
        cuts: &BTreeMap<TopicPartition, Offset>,
    ) {
        let (mut client, mut stored) = (new.client(), BTreeMap::<Offset, String>::new());
        let last = BatchBuilder::new(clock::wall()).push(None, Some(b"last")).finish();
        let end = insist("a write is acknowledged", async || {
            client.produce(TOPIC, last.clone()).await.ok()
        })
        .await;
        while let next = stored.keys().last().map_or(Offset(0), |last| *last + 1)
            && next <= end
        {
            stored.extend(
                insist("every record can be read", async || read(&mut client, next).await).await,
            );
        }
        for (offset, value) in self.records.take().into_iter().filter(|_| is_promised) {
            assert_eq!(stored.get(&offset), Some(&value), "the record at {offset} is lost");
        }
        self.records.replace(stored);

        for number in self.groups.take() {
            let read = async || groups::read(&mut client, number).await.ok();
            if insist("an offset can be read", read).await {
                self.groups.borrow_mut().insert(number);
            } else {
                assert!(!is_promised, "the committed offset of group-{number} is lost");
            }
        }
        self.check_transactions(new, is_promised).await;
        for (name, cut) in cuts.iter().filter(|(name, _)| &*name.topic == groups::TOPIC) {
            let fetched = client.fetch(groups::TOPIC, name.partition, *cut).await;
            let batches =
                sound_batches(&fetched.ok().and_then(|it| it.records).unwrap_or_default());
            if batches.first().is_some_and(|it| it.batch().control() == Some(Control::Commit)) {
                Sight::CommitDecidedByStop.note();
            }
        }
        for topic in [TOPIC, groups::TOPIC].into_iter().filter(|_| new.hosts.len() > 1) {
            topics::compare_replicas(new, topic, Offset(0), |_| true).await;
        }
    }

    async fn check_transactions(&self, new: &Cluster, is_promised: bool) {
        let told = self.transactions.borrow().clone();
        let promised = self.promised_until.take().unwrap_or(told.len());
        let all = transactions::effects(new, told.len()).await;
        let settled = self.settled.replace(all.clone());
        for (number, (effects, told)) in all.into_iter().zip(told).enumerate() {
            let is_right = match (settled.get(number), told) {
                // The old primary's own offset stays until a refresh has seen that it is gone.
                (Some(before), _) => {
                    !is_promised || (before[..2] == effects[..2] && before[2] <= effects[2])
                }
                (None, Told::Aborted) => told.allows(effects),
                (None, _) if !is_promised => true,
                (None, _) if number >= promised => Told::InDoubt.allows(effects),
                (None, _) => told.allows(effects),
            };
            assert!(
                is_right,
                "transaction {number} was {told:?}, and took effect {effects:?} times"
            );
        }
    }
}

fn next(count: &Cell<i64>) -> i64 {
    count.replace(count.get() + 1)
}

async fn read(client: &mut Client, from: Offset) -> Option<Vec<(Offset, String)>> {
    let records = client.fetch(TOPIC, 0, from).await.ok()?.records?;
    let read = Vec::from_iter(sound_batches(&records).iter().flat_map(|batch| batch.values()));
    Some(read).filter(|read| !read.is_empty())
}
