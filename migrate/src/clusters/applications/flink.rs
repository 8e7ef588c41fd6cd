//! Flink's exactly-once sink takes a new transactional id, `PREFIX-SUBTASK-CHECKPOINT`, for each
//! checkpoint. Nothing in Kafka ties that to the group in whose name the job's source commits, so
//! the two count as one job only if their names say so.

use std::collections::{BTreeMap, BTreeSet};

use super::Uses;
use crate::judge::preflight::{Application, ApplicationKind};
use crate::words::some_of;

/// Takes each job's transactional ids out of `writes`, and its group out of `reads`.
pub(super) fn take(
    reads: &mut Uses,
    writes: &mut Uses,
    unseen: &mut Vec<String>,
) -> Vec<Application> {
    let mut checkpoints = BTreeMap::<_, BTreeSet<_>>::new();
    for (prefix, subtask, checkpoint) in writes.keys().filter_map(|id| parse(id)) {
        checkpoints.entry(prefix).or_default().insert((subtask, checkpoint));
    }
    checkpoints.retain(|_, all| {
        all.iter().any(|(subtask, first)| (1..3).all(|n| all.contains(&(*subtask, first + n))))
    });
    let mut jobs = Uses::from_iter(checkpoints.keys().map(|it| (it.to_string(), BTreeSet::new())));
    writes.retain(|id, written| {
        let job = parse(id).and_then(|(prefix, ..)| jobs.get_mut(prefix));
        job.map(|topics| topics.append(written)).is_none()
    });
    let mut applications = Vec::new();
    for (prefix, mut topics) in jobs {
        let starts = prefix.rmatch_indices(['-', '.', '_']).map(|(end, _)| &prefix[..end]);
        let group = [&*prefix].into_iter().chain(starts).find_map(|it| reads.remove_entry(it));
        let group = group.map(|(group, read)| {
            topics.extend(read);
            group
        });
        applications.push(Application {
            kind: ApplicationKind::Flink,
            name: prefix,
            topics,
            group,
        });
    }
    let unlinked = applications.iter().filter(|it| it.group.is_none()).map(|it| &it.name);
    let unlinked = Vec::from_iter(unlinked);
    if !unlinked.is_empty() {
        unseen.push(format!("which topics the Flink jobs {} read", some_of(unlinked)));
    }
    applications
}

fn parse(id: &str) -> Option<(&str, u32, u64)> {
    let (rest, checkpoint) = id.rsplit_once('-')?;
    let (prefix, subtask) = rest.rsplit_once('-')?;
    Some((prefix, subtask.parse().ok()?, checkpoint.parse::<u32>().ok()?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uses(names: &str, topic: &str) -> Uses {
        names.split(' ').map(|name| (name.into(), [topic.into()].into())).collect()
    }

    #[test]
    fn a_job_is_a_run_of_checkpoints_with_the_group_that_its_prefix_names() {
        let ids = "fraud-sink-0-7 fraud-sink-0-8 fraud-sink-0-9 fraud-sink-1-9 \
                   other-0-1 other-0-2 other-0-3 shop-1-5 shop-2-6";
        let (mut reads, mut writes) = (uses("fraud billing", "in"), uses(ids, "out"));
        let mut unseen = Vec::new();
        let jobs = take(&mut reads, &mut writes, &mut unseen);
        let found = jobs.iter().map(|it| (&*it.name, it.group.as_deref(), it.topics.len()));
        assert!(found.eq([("fraud-sink", Some("fraud"), 2), ("other", None, 1)]), "{jobs:?}");
        assert_eq!((reads, writes), (uses("billing", "in"), uses("shop-1-5 shop-2-6", "out")));
        assert!(unseen.len() == 1 && unseen[0].contains("other"), "{unseen:?}");
    }
}
