//! Whether the destination has the brokers, the disks and the time for the copy.

use std::time::Duration;

use super::Examination;
use super::advice::Severity::{Blocker, Note, Warning};
use super::facts::PreflightFacts;
use crate::code::Code;
use crate::judge::facts::{Disks, value};
use crate::playbook::DEFAULT_RATE;
use crate::words::{self, bytes, count, some_of};

/// Past this share of the free space, the topics have little room to grow.
const COMFORTABLE_SHARE: f64 = 0.8;

/// How long `size` bytes take if every broker copies at `rate`.
pub fn copy_time(size: u64, rate: u64, brokers: usize) -> Duration {
    Duration::from_secs(size.div_ceil(rate.saturating_mul(brokers as u64).max(1)))
}

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    replicas(facts, found);
    let Some(disks) = &facts.source_disks else { return };
    let size = disks.size_of(|topic| facts.topics.contains_key(topic));
    found.size = Some(size);

    judge_space(needed(facts, disks), facts.free_space, found);
    retention(facts, size, found);
}

/// Gives a topic as many replicas as the playbook or the source asks for, however few brokers there
/// are.
fn wanted_replicas(facts: &PreflightFacts<'_>) -> impl Fn(&str) -> usize {
    let chosen = facts.playbook.mirror_setting("replication.factor");
    move |topic| {
        let first = facts.source.topics.get(topic).and_then(|it| it.partitions.first());
        chosen.and_then(|it| it.parse().ok()).unwrap_or(first.map_or(1, |it| it.replicas.len()))
    }
}

fn replicas(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let brokers = facts.destination.brokers.len();
    let wanted = wanted_replicas(facts);
    let short: Vec<_> = facts.topics.keys().filter(|it| wanted(it) > brokers).collect();
    if !short.is_empty() {
        let brokers = count(brokers, "broker");
        let topics = some_of(short);
        let what = format!("the destination has {brokers}, so these get fewer replicas: {topics}");
        found.add(Warning, Code::ReplicationFactor, what, "Start more brokers before the copy.");
    }
}

fn needed(facts: &PreflightFacts<'_>, disks: &Disks) -> u64 {
    let is_new = |topic: &str| {
        facts.topics.contains_key(topic) && !facts.destination.topics.contains_key(topic)
    };
    let wanted = wanted_replicas(facts);
    let copies = |topic: &str| wanted(topic).min(facts.destination.brokers.len()) as u64;
    let new = disks.sizes.iter().filter(|(partition, _)| is_new(&partition.topic));
    new.map(|(partition, size)| size.saturating_mul(copies(&partition.topic)))
        .fold(0, u64::saturating_add)
}

fn judge_space(needed: u64, free: Option<u64>, found: &mut Examination) {
    let takes = format!("the copy takes {} with its replicas", bytes(needed));
    let Some(free) = free else {
        let what = format!("{takes}, and the destination does not show its free space");
        return found.add(Warning, Code::Disk, what, "Grant this client Describe on that cluster.");
    };
    let what = format!("{takes}; the destination has {} free", bytes(free));
    let remedy = "Add disks, exclude topics, or shorten their retention on the source.";
    match needed as f64 / free.max(1) as f64 {
        ..=COMFORTABLE_SHARE => found.add(Note, Code::Disk, what, ""),
        ..=1.0 => found.add(Warning, Code::Disk, what, remedy),
        _ => found.add(Blocker, Code::Disk, what, remedy),
    }
}

/// A copy that is slower than retention loses records, or tombstones, that it has not reached.
fn retention(facts: &PreflightFacts<'_>, size: u64, found: &mut Examination) {
    let throttle = facts.playbook.throttle();
    let rate = throttle.unwrap_or(DEFAULT_RATE);
    let time = copy_time(size, rate, facts.destination.brokers.len());
    let basis = if throttle.is_some() { "the throttle of" } else { "an assumed" };
    let takes = format!(
        "the copy takes {} at {basis} {} a second for each broker",
        words::duration(time),
        bytes(rate)
    );
    let is_outrun = |configs| {
        let policy = value(configs, "cleanup.policy").unwrap_or("delete");
        [("delete", "retention.ms"), ("compact", "delete.retention.ms")].iter().any(
            |(kind, key)| {
                let limit = value(configs, key).and_then(|limit| limit.parse().ok());
                policy.contains(kind) && limit.is_some_and(|ms| Duration::from_millis(ms) < time)
            },
        )
    };
    let outrun: Vec<_> = facts.configs.iter().filter(|it| is_outrun(it.1)).map(|it| it.0).collect();
    if outrun.is_empty() {
        return found.add(
            Note,
            Code::Retention,
            takes,
            "`migrate rehearse` measures the real speed.",
        );
    }
    let what = format!("{takes}, longer than records or tombstones last in {}", some_of(outrun));
    found.add(
        Warning,
        Code::Retention,
        what,
        "Raise the throttle, or their retention on the source.",
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_must_fit_with_room_to_spare() {
        for (free, severity) in
            [(Some(200), Note), (Some(110), Warning), (Some(99), Blocker), (None, Warning)]
        {
            let mut found = Examination::default();
            judge_space(100, free, &mut found);
            assert_eq!(found.advice[0].severity, severity, "{free:?}");
        }
    }
}
