//! What a fence has changed. These names are part of the journal's format.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::forwarding::TopicFence;
use ferry_wire::mirror::MirrorSetting;
use serde::{Deserialize, Serialize};

use super::stored::Overrides;

/// It is empty if the fence only watched.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    /// These topics were given an ACL that denies everyone to write.
    pub denied: BTreeSet<String>,
    /// These topics were open to all for want of any ACL, and were given one that keeps them so.
    pub kept_open: BTreeSet<String>,
    /// These topics were given a size limit. Each has all the overrides that it had before that.
    pub limited: BTreeMap<String, Overrides>,
}

impl Fence {
    pub fn topics(&self) -> BTreeSet<&str> {
        self.denied.iter().chain(self.limited.keys()).map(String::as_str).collect()
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn by_topic(&self) -> Vec<TopicFence> {
        let all = self.denied.iter().chain(&self.kept_open).chain(self.limited.keys());
        let each = BTreeSet::from_iter(all).into_iter().map(|topic| TopicFence {
            topic: topic.clone(),
            is_denied: self.denied.contains(topic),
            is_kept_open: self.kept_open.contains(topic),
            is_limited: self.limited.contains_key(topic),
            overrides: (self.limited.get(topic).cloned().into_iter().flatten())
                .map(|(key, value)| MirrorSetting { key, value })
                .collect(),
        });
        each.collect()
    }
}

impl Extend<TopicFence> for Fence {
    fn extend<T: IntoIterator<Item = TopicFence>>(&mut self, fences: T) {
        for TopicFence { topic, is_denied, is_kept_open, is_limited, overrides } in fences {
            self.denied.extend(is_denied.then(|| topic.clone()));
            self.kept_open.extend(is_kept_open.then(|| topic.clone()));
            let overrides = overrides.into_iter().map(|it| (it.key, it.value));
            self.limited.extend(is_limited.then(|| (topic, overrides.collect())));
        }
    }
}
