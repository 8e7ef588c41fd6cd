//! Topics and records: the source has whatever the destination took after the cut.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::{Offset, TopicPartition};

use super::{BothClusters, RollbackDraft};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::{Bounds, Origin, Return, Span};
use crate::judge::facts::{Topic, value};
use crate::judge::{Kind, Status};
use crate::words::count;

pub(super) fn judge(draft: &mut RollbackDraft<'_>, sides: BothClusters<'_>) {
    let query = draft.query;
    let cut = query.history.stops().flat_map(|stop| stop.cuts.keys());
    let known = cut.chain(query.history.returned.partitions.keys()).map(|it| &*it.topic);
    let copies = query.baseline().into_iter().flat_map(|it| it.copies.keys());
    let listed = sides.destination.topics.keys().chain(sides.destination.hidden.iter().flatten());
    let names: BTreeSet<_> = known.chain(copies.chain(listed).map(String::as_str)).collect();

    let (covered, others): (Vec<_>, Vec<_>) = names.into_iter().partition(|it| query.covers(it));
    // A topic that no mirror filled is this migration's business only if something was promoted.
    let new: Vec<_> = covered.into_iter().filter(|name| !sides.copy(draft, name)).collect();
    let Some(first) = draft.work.promoted.first().cloned() else { return };
    if let Err(unseen) = &sides.destination.hidden {
        draft.unseen(Kind::Topic, unseen, |why| {
            Finding::new(format!("whether the destination hides topics {why}")).about("destination")
        });
    }
    for name in new {
        let wave = Some(query.wave_of(name)).filter(|it| draft.work.promoted.contains(it));
        sides.new_topic(draft, name, wave.unwrap_or(first.clone()));
    }
    for name in others.into_iter().filter(|name| !name.starts_with("__")) {
        let mut cuts = query.history.stops().map(|stop| &stop.cuts);
        let is_new = query.is_own(name) == Some(false)
            && sides.destination.topics.contains_key(name)
            && !sides.mirroring.read_only.contains(name)
            && !cuts.any(|it| it.contains_key(&TopicPartition::new(name, 0)));
        let why = if query.selects_topic(name) {
            "is not in this wave"
        } else {
            "is not selected by `topics`"
        };
        if is_new {
            draft.account.remark(format!("a new topic that {why} is not copied back"), name);
        }
        draft.left_out(Kind::Topic, Finding::of_topic(name, why));
    }
}

impl BothClusters<'_> {
    /// Judges a topic that the mirror has or had. Returns false for any other.
    fn copy(&self, draft: &mut RollbackDraft<'_>, name: &str) -> bool {
        let query = draft.query;
        let first = TopicPartition::new(name, 0);
        let finding = |what: &str| Finding::of_topic(name, what);
        let wave = query.wave_of(name);
        let cutover = query.cutover_of(name);
        let earlier = query.earlier_return(name);
        let is_cut = journal_cut(draft, &first).is_some();
        let copied = query.baseline_of(name).and_then(|it| it.copies.get(name));
        let is_read_only = self.mirroring.read_only.contains(name);
        let is_stopping = self.mirroring.stopping.iter().any(|partition| &*partition.topic == name);
        let is_stopped = is_stopping || self.mirroring.cut(&first).is_some();
        let was_copied = copied.is_some() && self.source.topics.contains_key(name);
        if is_read_only && !is_cut && earlier.is_none_or(|it| it.runs.is_empty()) {
            let what = "is still mirrored, so the destination has taken no write";
            draft.moved(Kind::Topic, Code::Mirrored, finding(what));
            return true;
        }
        if !is_cut && !is_stopped && !was_copied && earlier.is_none() {
            return false;
        }
        draft.work.promoted.insert(wave.clone());
        let topic = match self.destination.topics.get(name).filter(|_| !is_read_only) {
            Some(Ok(topic)) => topic,
            Some(Err(unseen)) => {
                draft.unseen(Kind::Topic, unseen, |why| finding(&why));
                return true;
            }
            None => {
                self.gone(draft, name, earlier.is_some() && query.is_rolled_back(name));
                return true;
            }
        };
        if is_stopping && !is_cut {
            draft.account.may_pass = true;
            draft.obstacle(Kind::Topic, Code::Unseen, finding("its stop has not finished"));
            return true;
        }

        let id = topic.id.map(|id| id.to_string());
        let agreed = cutover.and_then(|it| it.agreed.topic_ids.get(name)?.destination.as_ref());
        let at_cut = agreed.or(copied.and_then(Option::as_ref)).filter(|_| is_cut || !is_stopped);
        let then = earlier.map_or(at_cut, |it| it.topic_id.as_ref());
        let origin = match earlier {
            _ if then.zip(id.as_ref()).is_some_and(|(then, now)| then != now) => Origin::Replaced,
            Some(earlier) if earlier.origin == Origin::Replaced => Origin::Replaced,
            Some(_) if !is_cut && !is_stopped && copied.is_none() => Origin::New,
            _ => Origin::Promoted,
        };
        if origin == Origin::Replaced && is_stopped && query.is_rolled_back(name) {
            let what = "was copied back, and has since been migrated anew";
            draft.moved(Kind::Topic, Code::Retired, finding(what));
            return true;
        }
        if origin == Origin::Replaced {
            let what = "was deleted and made again on the destination, so whatever the old one \
                        took after the cut is gone, and the source still has its earlier records";
            draft.open(Kind::Topic, Code::TopicReplaced, finding(what));
        }
        self.topic(draft, name, topic, origin, wave);
        true
    }

    /// The destination no longer has the log that applications wrote to.
    fn gone(&self, draft: &mut RollbackDraft<'_>, name: &str, was_returned: bool) {
        let finding = |what: &str| Finding::of_topic(name, what);
        if self.is_hidden(name) {
            draft.obstacle(Kind::Topic, Code::Hidden, finding(HIDDEN));
        } else if was_returned {
            let what = "was copied back, and has since been given up on the destination";
            draft.moved(Kind::Topic, Code::Retired, finding(what));
        } else if self.mirroring.read_only.contains(name) {
            let what = "is mirrored again, which removed whatever it took after the cut";
            draft.open(Kind::Topic, Code::RecordsLost, finding(what));
        } else {
            let what = "was deleted on the destination, with whatever it took after the cut";
            draft.open(Kind::Topic, Code::TopicDeleted, finding(what));
        }
    }

    fn is_hidden(&self, name: &str) -> bool {
        self.destination.hidden.as_ref().is_ok_and(|hidden| hidden.contains(name))
    }

    fn new_topic(&self, draft: &mut RollbackDraft<'_>, name: &str, wave: Option<String>) {
        let finding = |what: &str| Finding::of_topic(name, what);
        match (draft.query.is_own(name), self.destination.topics.get(name)) {
            (Some(true), _) => {
                draft.left_out(Kind::Topic, finding("was the destination's own before the cut"));
            }
            (_, None) if self.is_hidden(name) => {
                draft.obstacle(Kind::Topic, Code::Hidden, finding(HIDDEN));
            }
            (_, None) => {}
            (None, _) => {
                let what = "was not migrated, and the journal does not say whether it is new";
                draft.open(Kind::Topic, Code::NotReturned, finding(what));
            }
            (_, Some(Err(unseen))) => draft.unseen(Kind::Topic, unseen, |why| finding(&why)),
            (_, Some(Ok(topic))) => self.topic(draft, name, topic, Origin::New, wave),
        }
    }

    fn topic(
        &self,
        draft: &mut RollbackDraft<'_>,
        name: &str,
        topic: &Topic,
        origin: Origin,
        wave: Option<String>,
    ) {
        let finding = |what: &str| Finding::of_topic(name, what);
        draft.work.topics.entry(wave.clone()).or_default().insert(name.into(), topic.partitions);
        let original = match self.source.topics.get(name) {
            Some(Ok(original)) => Some(original),
            Some(Err(unseen)) => return draft.unseen(Kind::Topic, unseen, |why| finding(&why)),
            None if self.source.hidden.as_ref().is_ok_and(|it| it.contains(name)) => {
                let what = "the source stores it, but hides it from this client";
                return draft.obstacle(Kind::Topic, Code::Hidden, finding(what));
            }
            None => None,
        };
        let earlier = draft.query.history.returned.partitions.iter();
        let mut earlier = earlier.filter(|(partition, _)| &*partition.topic == name);
        if original.is_none() && earlier.any(|(_, it)| !it.runs.is_empty()) {
            let what = "was copied back, but the source no longer has it";
            draft.open(Kind::Topic, Code::RecordsLost, finding(what));
            return;
        }
        let before = draft.account.items.len();
        let partitions = original.map_or(0, |it| it.partitions);
        if partitions < topic.partitions {
            draft.work.missing.insert(name.to_owned());
        }
        let agreed = draft.query.cutover_of(name).and_then(|it| it.agreed.topic_ids.get(name));
        let ids = agreed.and_then(|it| it.source.as_ref()).zip(original.and_then(|it| it.id));
        let is_source_replaced = ids.is_some_and(|(then, now)| *then != now.to_string());
        for index in (0..).take(topic.partitions) {
            let blank = Return {
                wave: wave.clone(),
                topic_id: topic.id.map(|id| id.to_string()),
                origin,
                cut: Offset(0),
                next: Offset(0),
                scanned: Offset(0),
                runs: Vec::new(),
                foreign: Vec::new(),
                lost: Vec::new(),
                given_up: BTreeMap::new(),
                uncommitted: 0,
                unread: 0,
            };
            self.partition(draft, &TopicPartition::new(name, index), blank, is_source_replaced);
        }
        if draft.account.items[before..].iter().all(|item| item.status == Status::Moved) {
            let what = format!("is on the source, with {}", count(partitions, "partition"));
            draft.moved(Kind::Topic, Code::Returned, finding(&what));
        }
    }

    fn partition(
        &self,
        draft: &mut RollbackDraft<'_>,
        topic_partition: &TopicPartition,
        blank: Return,
        is_source_replaced: bool,
    ) {
        let finding = |what: String| Finding::of_partition(topic_partition, what);
        let (new, old) = match (
            self.destination.bounds.get(topic_partition),
            self.source.bounds.get(topic_partition),
        ) {
            (Some(Ok(new)), Some(Ok(old))) => (*new, *old),
            (Some(Err(unseen)), _) | (_, Some(Err(unseen))) => {
                return draft.unseen(Kind::Partition, unseen, finding);
            }
            (Some(Ok(new)), None) if new.written.0 == 0 => {
                let what = "the source lacks it; it is empty".to_owned();
                draft.open(Kind::Partition, Code::NotReturned, finding(what));
                return;
            }
            _ => {
                let what = "the source lacks it, so its records have nowhere to go".to_owned();
                return draft.obstacle(Kind::Partition, Code::NotReturned, finding(what));
            }
        };
        let earlier = draft.query.history.returned.partitions.get(topic_partition);
        let earlier = earlier.filter(|it| it.topic_id == blank.topic_id);
        let back = match earlier.filter(|it| old.written.0 > 0 || !it.runs.is_empty()) {
            Some(earlier) => earlier.clone(),
            None => {
                let fresh = self.begin(draft, topic_partition, blank, new, old);
                if earlier != Some(&fresh) {
                    draft.work.fresh.insert(topic_partition.clone());
                }
                fresh
            }
        };
        let before = draft.account.items.len();
        if back.origin == Origin::Promoted && (is_source_replaced || old.written < back.cut) {
            let what = "the source was made again or cut short since, and lacks earlier records";
            draft.obstacle(
                Kind::Partition,
                Code::TopicReplaced,
                Finding::at(topic_partition, back.cut, what),
            );
        }
        let missed = draft.query.history.mirrored_back.trimmed.get(topic_partition).copied();
        for (code, offset, what) in faults(&back, missed, new, old) {
            draft.open(Kind::Partition, code, Finding::at(topic_partition, offset, what));
        }
        if let Some(first) = back.foreign.first() {
            self.foreign(draft, topic_partition, &back, first.from);
        }
        if draft.account.items.len() == before {
            let what = format!(
                "{} from here to the end at {} copied back, and read equal on the source{}",
                count(back.records(), "record"),
                new.end,
                super::unread(back.unread)
            );
            draft.moved(
                Kind::Partition,
                Code::Returned,
                Finding::at(topic_partition, back.cut, what),
            );
        }
        draft.work.partitions.insert(topic_partition.clone(), back);
    }

    /// Says where the copy back begins on each side.
    fn begin(
        &self,
        draft: &RollbackDraft<'_>,
        partition: &TopicPartition,
        blank: Return,
        new: Bounds,
        old: Bounds,
    ) -> Return {
        let recorded = journal_cut(draft, partition);
        let listed = self.mirroring.cuts.get(partition).copied();
        match (blank.origin, listed.or(recorded).or(self.mirroring.cut(partition))) {
            // A mirror may have made the topic again.
            (Origin::Replaced, _) => match self.mirroring.cut(partition) {
                Some(cut) => Return { cut, next: cut, scanned: cut, ..blank },
                None => Return { scanned: recorded.unwrap_or(old.written), ..blank },
            },
            // The source has let the topic go, and so needs all of it.
            (Origin::Promoted, Some(cut)) if old.written.0 == 0 && cut.0 > 0 => {
                Return { origin: Origin::New, next: cut.min(new.start), ..blank }
            }
            (Origin::Promoted, Some(cut)) => Return { cut, next: cut, scanned: cut, ..blank },
            _ => Return { origin: Origin::New, ..blank },
        }
    }

    /// The source's own later records stay where they are, before those that came back.
    fn foreign(
        &self,
        draft: &mut RollbackDraft<'_>,
        partition: &TopicPartition,
        back: &Return,
        first: Offset,
    ) {
        let leaders = self.source.configs.get(&*partition.topic).into_iter().flatten().flatten();
        let mut policies = leaders.filter_map(|(_, configs)| value(configs, "cleanup.policy"));
        let is_overtaken = back.runs.last().is_some_and(|run| run.source > first);
        if is_overtaken && policies.any(|policy| policy.contains("compact")) {
            let what = "both clusters took records after the cut, and where they share a key, \
                        compaction will keep the destination's";
            draft.open(Kind::Partition, Code::WrittenOnBoth, Finding::at(partition, first, what));
        } else {
            let what = "the source has other offsets after the cut, with records that the \
                        destination never had";
            draft.account.remark(what, partition);
        }
    }
}

const HIDDEN: &str = "the destination stores it, but hides it from this client";

fn journal_cut(draft: &RollbackDraft<'_>, partition: &TopicPartition) -> Option<Offset> {
    draft.query.history.stops().find_map(|stop| stop.cuts.get(partition)).map(|cut| cut.copied)
}

/// `missed` spans what the destination deleted before the brokers could mirror it back.
fn faults(
    back: &Return,
    missed: Option<Span>,
    new: Bounds,
    old: Bounds,
) -> Vec<(Code, Offset, String)> {
    let mut faults = Vec::new();
    let trimmed = (back.next < new.start).then_some(Span { from: back.next, to: new.start });
    for Span { from, to } in back.lost.iter().copied().chain(trimmed) {
        let size = count(to - from, "offset");
        let what = format!("the destination deleted {size} that the source never got");
        faults.push((Code::RecordsLost, from, what));
    }
    if let Some(Span { from, to }) = missed {
        let what = format!(
            "the destination deleted records from here up to {to} that the source never got"
        );
        faults.push((Code::RecordsLost, from, what));
    }
    if new.written < back.next {
        let what = format!("the destination now ends here, but once reached {}", back.next);
        faults.push((Code::RecordsLost, new.written, what));
    }
    if back.runs.last().is_some_and(|run| old.written < run.source + run.count) {
        let what = "the source now ends here, before records that were copied back".to_owned();
        faults.push((Code::RecordsLost, old.written, what));
    }
    let next = back.next.max(new.start);
    if next < new.written {
        let size = count(new.written - next, "offset");
        faults.push((
            Code::NotReturned,
            next,
            format!("only the destination has {size} from here"),
        ));
    }
    for code in Code::OPEN {
        if let Some(records) = back.given_up.get(code.name()) {
            let how = if *code == Code::HeadersLost { "without headers" } else { "not at all" };
            let what = format!("{} went back {how}", count(*records, "record"));
            faults.push((*code, back.cut, what));
        }
    }
    faults
}
