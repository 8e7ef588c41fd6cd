//! Proves what the brokers have written back, with the readers that prove the copy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_wire::Offset;

use super::{Verdict, look};
use crate::clusters::Migration;
use crate::clusters::records::{self, Method, Witness};
use crate::code::Code;
use crate::failure::Result;
use crate::finding::Finding;
use crate::journal::{ByPartition, Compared, History, Outcome};
use crate::judge::rollback::TopicLimits;
use crate::judge::{Aspects, Kind, Occasion, Pair, Topics, is_accepted, partitions_of};
use crate::words::{count, some_of};

pub async fn verify_mirror_back(
    migration: &Migration<'_>,
    history: &History,
    limit: Duration,
) -> Result<Verdict> {
    let Migration { source, destination, .. } = migration;
    let query = migration.query(history, Occasion::Check);
    let mirror =
        if destination.can_mirror().await? { migration.mirror_of(|_| true).await? } else { None };
    let mirror = mirror.unwrap_or_default();
    let (old, new) = tokio::try_join!(source.topics(), destination.topics())?;
    let shared =
        old.iter().filter_map(|(name, count)| Some((name.clone(), *count.min(new.get(name)?))));
    let mut topics: Topics =
        shared.filter(|(name, _)| query.is_mirrored_back(name, &mirror)).collect();
    let configs = source.topic_configs(topics.keys()).await?;
    let is_stamped = |name: &String| !TopicLimits::of(std::iter::once(&configs[name])).keeps_times;
    let stamped = Vec::from_iter(topics.extract_if(.., |name, _| is_stamped(name)).map(|it| it.0));

    // The account has a better name for what it has found itself.
    let known = look(migration, history, Aspects::NONE).await?.open_in(&[Kind::Partition]);
    let named = BTreeSet::from_iter(known.iter().filter_map(Finding::topic_partition));
    // The source is read first, so that it never seems to be ahead.
    let partitions = Vec::from_iter(partitions_of(&topics).filter(|it| !named.contains(it)));
    let (old, new) = (source.bounds(&partitions).await?, destination.bounds(&partitions).await?);
    let (mut pairs, mut progress, mut behind) = (BTreeMap::new(), ByPartition::default(), 0);
    for partition in partitions {
        let (source, destination) = (old[&partition], new[&partition]);
        let cut = query.cut(&partition, &mirror).map_or(Offset(0), |cut| cut.copied);
        let next = cut.max(source.start).max(destination.start);
        behind += (destination.stable - source.end).max(0);
        if next < source.end {
            progress.0.insert(
                partition.clone(),
                Compared { next, committed_next: next, sampled_next: next, ..Compared::default() },
            );
            pairs.insert(partition, Pair { source, destination, cut: None });
        }
    }
    let method = Method { is_replayed: true, witness: Witness::Sample, ..Method::WHOLE };
    let found =
        records::compare_records(migration, &pairs, &mut progress, method, limit, |_| Ok(()))
            .await?;
    let found = found.into_iter().map(|it| it.coded(Code::WrittenAfterCut).acceptable());
    let (accepted, differences): (Vec<_>, Vec<_>) =
        found.partition(|it| is_accepted(&migration.whole.accept, it));

    let behind = match behind {
        0 => String::new(),
        _ => format!("; the source lacks the last {}", count(behind, "offset")),
    };
    let mut outcome = match progress.values().map(|it| it.equal).sum::<u64>() {
        0 => Outcome::new(format!("no record has been mirrored back{behind}")),
        equal => Outcome::proof(format!(
            "{} mirrored back equal (offset, key, value, headers, timestamp, commit status){behind}",
            count(equal, "record")
        )),
    };
    outcome.warnings.extend(accepted.iter().map(|it| format!("accepted: {}", it.message)));
    let promotions = history.cutovers().filter(|it| it.destination_fence.is_none());
    let promoted = promotions.filter_map(|it| it.promotion()).flat_map(|it| it.cuts.keys());
    let promoted = BTreeSet::from_iter(promoted.map(|it| &*it.topic));
    let is_left_out = |topic: &&str| {
        migration.playbook.topics.matches(topic)
            && !history.mirrored_back.topics.contains_key(*topic)
    };
    let left_out = some_of(promoted.into_iter().filter(is_left_out));
    if !left_out.is_empty() {
        outcome.warnings.push(format!("these have moved, and are not mirrored back: {left_out}"));
    }
    if !stamped.is_empty() {
        let what = "the copy back was not compared where the source stamps records anew";
        outcome.warnings.push(format!("{what} ({})", some_of(stamped)));
    }
    Ok(Verdict { differences: [known, differences].concat(), outcome })
}
