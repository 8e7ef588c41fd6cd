//! Finds the topics that one application uses together, and that must therefore move together.

mod connect;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ferry_client::GroupDescription;
use serde::Serialize;

use crate::clients;
use crate::report::words::some_of;
use crate::site::{Site, Topics};

const NO_TRACE: &str = "which topics belong together because of a producer without transactions, \
                        or a consumer that has no group";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Group,
    TransactionalId,
    Streams,
    Connect,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tie {
    pub kind: Kind,
    pub name: String,
    pub topics: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub struct Ties {
    pub all: Vec<Tie>,
    /// Each is a phrase for what may tie more topics together.
    pub unseen: Vec<String>,
}

/// The topics of each group, or of each transactional id.
pub type Uses = BTreeMap<String, BTreeSet<String>>;

impl Tie {
    /// A Streams application's id is also its group's.
    pub fn group(&self) -> Option<&str> {
        matches!(self.kind, Kind::Group | Kind::Streams).then_some(&self.name)
    }
}

impl fmt::Display for Tie {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::Group => "group",
            Kind::TransactionalId => "transactional id",
            Kind::Streams => "the Streams application",
            Kind::Connect => "the Connect cluster of",
        };
        write!(f, "{kind} {}", self.name)
    }
}

/// Looks at the ties among these topics. What cannot be read is unseen, and no failure.
pub async fn find(source: &Site, topics: &Topics) -> Ties {
    let mut unseen = Vec::new();
    let (mut reads, described) = groups(source, &mut unseen).await;
    let (mut writes, gaps) = clients::transactional_topics(source).await;
    unseen.extend(gaps.into_iter().map(|gap| gap.message));
    let mut all = connect::find(source, topics, &reads, &described, &mut unseen).await;
    all.extend(streams::take(topics, &described, &mut reads, &mut writes));
    for (kind, uses) in [(Kind::Group, reads), (Kind::TransactionalId, writes)] {
        all.extend(uses.into_iter().map(|(name, topics)| Tie { kind, name, topics }));
    }
    all.iter_mut().for_each(|tie| tie.topics.retain(|topic| topics.contains_key(topic)));
    all.retain(|tie| !tie.topics.is_empty());
    unseen.push(NO_TRACE.to_owned());
    Ties { all, unseen }
}

/// Each group, with the topics that it has commits in or subscribes to.
async fn groups(
    source: &Site,
    unseen: &mut Vec<String>,
) -> (Uses, BTreeMap<String, GroupDescription>) {
    let names = source.group_names().await.unwrap_or_else(|failure| {
        unseen.push(format!("which topics the groups read ({failure})"));
        Vec::new()
    });
    let (commits, descriptions) = tokio::join!(
        source.cluster.committed_offsets(&names),
        source.cluster.describe_groups(&names)
    );
    let (mut reads, mut described, mut hidden) = (Uses::new(), BTreeMap::new(), BTreeSet::new());
    for (group, answer) in descriptions {
        let Ok(description) = answer else {
            hidden.insert(group);
            continue;
        };
        if description.members.iter().any(|member| member.topics.is_none()) {
            hidden.insert(group.clone());
        }
        let subscribed = description.members.iter().flat_map(|it| it.topics.iter().flatten());
        reads.insert(group.clone(), subscribed.chain(&description.share_topics).cloned().collect());
        described.insert(group, description);
    }
    for (group, answer) in commits {
        let Ok(offsets) = answer else {
            hidden.insert(group);
            continue;
        };
        reads.entry(group).or_default().extend(offsets.keys().map(|it| it.topic.to_string()));
    }
    if !hidden.is_empty() {
        unseen.push(format!(
            "all topics of groups that are rebalancing, or cannot be described: {}",
            some_of(hidden)
        ));
    }
    (reads, described)
}
