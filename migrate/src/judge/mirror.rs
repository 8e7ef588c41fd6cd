//! What the destination says of its mirror.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::TopicPartition;
use ferry_wire::mirror::{GapBack, MirroredPartition, OffsetRange, PartitionMirroredBack};

use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::playbook::list_of_names;
use crate::words::{count, some_of};

/// The destination's account of the playbook's topics.
#[derive(Debug, Default)]
pub struct Mirror {
    pub partitions: BTreeMap<TopicPartition, MirroredPartition>,
    /// A stop has been asked for on every one of these topics.
    pub is_stopping: bool,
    /// A stop has been asked for on these topics.
    pub stopped_topics: Vec<String>,
    /// The mirror still copies these topics, and the playbook or wave does not select them.
    pub other_topics: Vec<String>,
    pub refresh_errors: Vec<String>,
    /// For each partition that is being copied, a mark that changes when its copy is cut or made
    /// anew.
    pub marks: BTreeMap<TopicPartition, String>,
    /// The partitions that the brokers write back to the source.
    pub back: BTreeMap<TopicPartition, PartitionMirroredBack>,
    /// What they have found empty when they came to it.
    pub gaps_back: Vec<GapBack>,
}

impl Mirror {
    /// A stopped topic never catches up, and to start it again would lock its new writers out.
    pub fn refuse_stopped(&self) -> Result<()> {
        if self.stopped_topics.is_empty() {
            return Ok(());
        }
        let topics = self.stopped_topics.iter();
        Err(Failure::found("the mirror was stopped outside this run")
            .findings(topics.map(|topic| Finding::of_topic(topic, "is stopped")).collect())
            .remedy(
                "`migrate verify` shows whether the copy is whole. If an earlier run stopped it, \
                 give that run's --state-dir.",
            ))
    }

    /// Returns the patterns for a call that must leave the other topics alone, or `None` if there
    /// are no others.
    pub fn only_ours(&self) -> Option<String> {
        (!self.other_topics.is_empty()).then(|| self.names())
    }

    /// The patterns that take just these topics.
    pub fn names(&self) -> String {
        list_of_names(BTreeSet::from_iter(
            self.partitions.keys().map(|partition| &*partition.topic),
        ))
    }

    pub fn has(&self, topic: &str) -> bool {
        self.partitions.contains_key(&TopicPartition::new(topic, 0))
    }

    /// Where the copy is not simply all that the source ever had.
    pub fn losses(&self) -> Vec<String> {
        self.losses_in(|_| true)
    }

    pub fn losses_in(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let mut losses = Vec::new();
        let mut converted = BTreeSet::new();
        for (partition, copy) in
            self.partitions.iter().filter(|(partition, _)| is_wanted(&partition.topic))
        {
            converted.extend((copy.converted_batches > 0).then_some(&partition.topic));
            let size = |range: &OffsetRange| count(range.end - range.start, "offset");
            let lost = copy.lost_ranges.iter().map(|range| {
                format!("the source deleted {} ({range}) before they were copied", size(range))
            });
            let cut = copy.truncated_ranges.iter().map(|range| {
                format!("{} ({range}) cut from the destination, to match the source", size(range))
            });
            losses
                .extend(lost.chain(cut).map(|what| Finding::of_partition(partition, what).message));
        }
        if !converted.is_empty() {
            let topics = some_of(converted);
            losses.push(format!(
                "records in a format from before Kafka 0.11 were converted ({topics})"
            ));
        }
        losses
    }
}
