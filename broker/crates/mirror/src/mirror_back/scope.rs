//! Which partitions are mirrored back, by the metadata.

use std::sync::Arc;

use ferry_metadata::records::Mirror;
use ferry_metadata::{ClusterImage, Topic};
use ferry_wire::Offset;

use crate::protocol::filter::NameFilter;

/// The topics that this mirror writes back, in the order of their names.
pub(super) fn topics<'a>(image: &'a ClusterImage, mirror: &Mirror) -> Vec<&'a Arc<Topic>> {
    let back = &mirror.back;
    if back.topics.is_empty() {
        return Vec::new();
    }
    let filters =
        back.selections.iter().flat_map(|it| NameFilter::topics(&it.include, &it.exclude));
    let filters = Vec::from_iter(filters);
    let lists =
        |names: &[String], name: &str| names.binary_search_by(|it| it.as_str().cmp(name)).is_ok();
    let is_taken = |topic: &&Arc<Topic>| match &topic.mirror {
        Some(it) => it.mirror == mirror.name && it.is_stopped() && lists(&back.topics, &topic.name),
        // One that has taken a listed topic's place is shown as having diverged.
        None if lists(&back.topics, &topic.name) => true,
        None => {
            // The source would stamp its records anew, which only a rollback can have accepted.
            topic.configs.get("message.timestamp.type").is_none_or(|it| it != "LogAppendTime")
                && !lists(&back.passed_over, &topic.name)
                && filters.iter().any(|it| it.matches(&topic.name))
        }
    };
    let mut topics = Vec::from_iter(image.topics().filter(is_taken));
    topics.sort_by_key(|topic| &topic.name);
    topics
}

/// A partition that was made after the stop has no cut, and goes back from its start.
pub(super) fn cut(topic: &Topic, partition: i32) -> Option<Offset> {
    let cuts = &topic.mirror.as_ref()?.cuts;
    cuts.binary_search_by_key(&partition, |it| it.partition).ok().map(|index| cuts[index].offset)
}
