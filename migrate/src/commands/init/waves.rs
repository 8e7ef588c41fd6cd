//! Finds the topics and groups that must move together.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::security::{ANY_USER, Acl, Operation, Permission, ResourceType, WILDCARD};

use crate::failure::Result;
use crate::migration::Migration;
use crate::playbook::Filter;
use crate::site::Topics;

const STREAMS_ENDINGS: [&str; 2] = ["-changelog", "-repartition"];
const CONNECT_ENDINGS: [&str; 6] = ["offsets", "offset", "configs", "config", "statuses", "status"];

#[derive(Debug, PartialEq)]
pub struct Proposal {
    pub name: String,
    pub topics: Vec<String>,
    pub groups: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Topic(String),
    Group(String),
    Principal(String),
    /// What a Connect cluster's three topics start with.
    Connect(String),
}

/// Each group, with the topics that it has commits in or subscribes to.
type Reads = BTreeMap<String, BTreeSet<String>>;

pub async fn propose(
    migration: &Migration<'_>,
    topics: &Topics,
    acls: BTreeSet<Acl>,
) -> Result<Vec<Proposal>> {
    let mut reads = Reads::new();
    for (group, positions) in migration.source.all_positions(&Filter::everything()).await? {
        reads
            .entry(group)
            .or_default()
            .extend(positions.keys().map(|place| place.topic.to_string()));
    }
    for (group, description) in migration.source.groups().await? {
        let subscribed = description.members.into_iter().filter_map(|member| member.topics);
        reads.entry(group).or_default().extend(subscribed.flatten());
    }
    Ok(group_up(topics, &reads, &acls))
}

fn group_up(topics: &Topics, reads: &Reads, acls: &BTreeSet<Acl>) -> Vec<Proposal> {
    let mut links = BTreeMap::<Node, Vec<Node>>::new();
    for (one, other) in ties(topics, reads, acls) {
        links.entry(one.clone()).or_default().push(other.clone());
        links.entry(other).or_default().push(one);
    }
    let (mut seen, mut waves) = (BTreeSet::new(), Vec::new());
    for topic in topics.keys() {
        let (mut open, mut members) = (vec![Node::Topic(topic.clone())], BTreeSet::new());
        while let Some(node) = open.pop() {
            if seen.insert(node.clone()) {
                open.extend(links.remove(&node).unwrap_or_default());
                members.insert(node);
            }
        }
        let mut wave =
            Proposal { name: format!("wave-{}", waves.len() + 1), topics: vec![], groups: vec![] };
        for member in members {
            match member {
                Node::Topic(topic) => wave.topics.push(topic),
                Node::Group(group) => wave.groups.push(group),
                Node::Principal(_) | Node::Connect(_) => {}
            }
        }
        waves.extend((!wave.topics.is_empty()).then_some(wave));
    }
    waves
}

fn ties(topics: &Topics, reads: &Reads, acls: &BTreeSet<Acl>) -> Vec<(Node, Node)> {
    let mut ties = Vec::new();
    let mut tie = |node, topic: &String| ties.push((node, Node::Topic(topic.clone())));
    for (group, read) in reads {
        read.iter()
            .filter(|it| topics.contains_key(*it))
            .for_each(|it| tie(Node::Group(group.clone()), it));
    }
    for topic in topics.keys() {
        // Streams starts its own topics' names with its group's.
        if STREAMS_ENDINGS.iter().any(|ending| topic.ends_with(ending)) {
            let mut starts = topic.rmatch_indices('-').map(|(end, _)| &topic[..end]);
            starts
                .find(|start| reads.contains_key(*start))
                .inspect(|it| tie(Node::Group((*it).into()), topic));
        }
        let start = CONNECT_ENDINGS.iter().find_map(|ending| topic.strip_suffix(ending));
        start
            .filter(|it| it.contains("connect"))
            .inspect(|it| tie(Node::Connect((*it).into()), topic));
    }
    // A grant to everyone, or on everything, says nothing of who does what.
    let is_telling = |acl: &&Acl| {
        acl.permission == Permission::Allow
            && acl.principal != ANY_USER
            && acl.resource_name != WILDCARD
    };
    let mut readers = Vec::new();
    for acl in acls.iter().filter(is_telling) {
        let principal = || Node::Principal(acl.principal.clone());
        match (acl.resource_type, acl.operation) {
            (ResourceType::Topic, Operation::Write | Operation::All) => {
                topics.keys().filter(|topic| acl.covers(topic)).for_each(|it| tie(principal(), it));
            }
            (ResourceType::Group, Operation::Read | Operation::All) => {
                let groups = reads.keys().filter(|group| acl.covers(group));
                readers.extend(groups.map(|group| (principal(), Node::Group(group.clone()))));
            }
            _ => {}
        }
    }
    ties.extend(readers);
    ties
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_writers_streams_and_connect_tie_topics_together() {
        let topics = "a b c connect-configs connect-offsets d my-app-sums-changelog order-status";
        let topics: Topics = topics.split(' ').map(|name| (name.to_owned(), 1)).collect();
        let reads = [("my-app", "a"), ("my", "d")]
            .map(|(group, topic)| (group.into(), [topic.into()].into()));
        let acls = [
            Acl::allow("User:x", Operation::Write, ResourceType::Topic, "b"),
            Acl::allow("User:x", Operation::Read, ResourceType::Group, "my-app"),
            Acl::allow("User:x", Operation::Read, ResourceType::Topic, "c"),
            Acl::allow("User:admin", Operation::All, ResourceType::Topic, WILDCARD),
        ];
        let waves = group_up(&topics, &reads.into(), &acls.into());
        let waves: Vec<_> = waves
            .iter()
            .map(|it| format!("{} / {}", it.topics.join(" "), it.groups.join(" ")))
            .collect();
        assert_eq!(
            waves,
            [
                "a b my-app-sums-changelog / my-app",
                "c / ",
                "connect-configs connect-offsets / ",
                "d / my",
                "order-status / "
            ]
        );
    }
}
