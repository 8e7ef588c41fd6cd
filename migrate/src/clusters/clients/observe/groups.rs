//! Groups: their members, their positions, and when they last committed.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::ClientError;
use ferry_metadata::names::OFFSETS_TOPIC;
use kafka_protocol::messages::ListGroupsRequest;

use super::follower::{Coverage, TopicFollower};
use super::{Round, commits, is_mirrored};
use crate::clusters::cluster::is_denied;
use crate::judge;
use crate::judge::clients::{Cause, Extents, GroupActivity, LastUse};

#[derive(Default)]
pub struct GroupTracker {
    log: TopicFollower,
    /// It has the last commit of each group in each topic.
    commits: BTreeMap<String, BTreeMap<String, LastUse>>,
    /// It has each group as it last answered.
    earlier: BTreeMap<String, GroupActivity>,
    /// The last look saw every group, so a position that it lacked is new.
    was_whole: bool,
    /// The topics whose positions a mirror set at the last look.
    mirrored: BTreeSet<String>,
}

impl GroupTracker {
    pub async fn look(
        &mut self,
        round: &Round<'_>,
        copied: &Extents,
    ) -> BTreeMap<String, GroupActivity> {
        if !round.depth.has_groups {
            return BTreeMap::new();
        }
        let (names, mut is_whole) = list(round).await;
        let client = &round.cluster.client;
        let (described, committed, coverage) = tokio::join!(
            client.describe_groups(&names),
            client.committed_offsets(&names),
            self.read_log(round)
        );
        let topics = round.metadata.topics.keys().filter(|topic| is_mirrored(copied, topic));
        let were_mirrored = std::mem::replace(&mut self.mirrored, topics.cloned().collect());
        let mut groups = BTreeMap::new();
        let mut errors = BTreeMap::new();
        for ((name, description), (_, offsets)) in described.into_iter().zip(committed) {
            let (description, offsets) = match (description, offsets) {
                (Ok(description), _) if judge::is_own_group(&name, &description) => {
                    continue;
                }
                (Ok(description), Ok(offsets)) => (description, offsets),
                (Ok(description), _) if !description.share_topics.is_empty() => {
                    (description, BTreeMap::new())
                }
                (Err(error), _) | (_, Err(error)) => {
                    errors.insert(name, error);
                    continue;
                }
            };
            let positions: BTreeMap<_, _> =
                offsets.into_iter().map(|(at, it)| (at, it.offset)).collect();
            let earlier = self.earlier.get(&name).map(|it| &it.positions);
            let known = self.commits.entry(name.clone()).or_default();
            let mut commits: BTreeMap<_, _> =
                description.share_topics.into_iter().map(|it| (it, LastUse::default())).collect();
            for (partition, offset) in &positions {
                let topic = &*partition.topic;
                let has_moved =
                    earlier.map_or(self.was_whole, |it| it.get(partition) != Some(offset));
                if has_moved && !self.mirrored.contains(topic) && !were_mirrored.contains(topic) {
                    known.insert(topic.to_owned(), round.lately());
                }
                commits.insert(topic.to_owned(), known.get(topic).copied().unwrap_or_default());
            }
            let state = description.state;
            let members = description.members;
            groups.insert(name, GroupActivity { state, members, positions, commits });
        }
        is_whole &= errors.is_empty();
        round.failed("members and commits", errors);
        explain(round, coverage, !groups.is_empty());
        if is_whole {
            self.earlier.clear();
            // A group's first commit may be in the log before the group is in the list.
            self.commits.retain(|name, it| {
                groups.contains_key(name) || it.values().any(|it| it.is_current)
            });
        }
        self.earlier.extend(groups.clone());
        self.was_whole = is_whole;
        groups
    }

    async fn read_log(&mut self, round: &Round<'_>) -> Coverage {
        let known = &mut self.commits;
        known.values_mut().flat_map(|it| it.values_mut()).for_each(|it| it.is_current = false);
        let follow = self.log.follow(round, OFFSETS_TOPIC, |record, is_new| {
            let Some((key, value)) = record.key.zip(record.value) else { return };
            let Ok(Some(commit)) = commits::read(key, value) else { return };
            let made = if is_new { round.lately() } else { LastUse::at(commit.time) };
            known.entry(commit.group).or_default().entry(commit.topic).or_default().add(made);
        });
        follow.await
    }
}

/// The groups' names, and whether they are surely all.
async fn list(round: &Round<'_>) -> (Vec<String>, bool) {
    let listed = async {
        if !round.metadata.topics.contains_key(OFFSETS_TOPIC) && !has_any_group(round).await? {
            return Ok(Default::default());
        }
        round.cluster.client.survey_groups().await
    };
    let (groups, gap) = match listed.await {
        Ok(listing) => (listing.groups, listing.gap),
        Err(error) => (BTreeSet::new(), Some(error)),
    };
    if let Some(error) = &gap {
        let right = if is_denied(error) { " for lack of a right" } else { "" };
        round.gap(Cause::Failed, format!("groups may be missing{right}: {error}"));
    }
    (groups.into_iter().collect(), gap.is_none())
}

/// The full listing would make a cluster that has never had a group create its offsets topic.
async fn has_any_group(round: &Round<'_>) -> Result<bool, ClientError> {
    let mut has_any = false;
    for (address, reply) in round.ask_all(&ListGroupsRequest::default()).await {
        let reply = reply?;
        ClientError::check(format_args!("the groups of {address}"), reply.error_code, None)?;
        has_any |= !reply.groups.is_empty();
    }
    Ok(has_any)
}

fn explain(round: &Round<'_>, coverage: Coverage, has_groups: bool) {
    match coverage {
        Coverage::Whole => {}
        Coverage::Absent if !has_groups => {}
        Coverage::Partial => round.gap(
            Cause::Limit,
            format!("older parts of {OFFSETS_TOPIC} are not read yet, so some groups have no time of their last commit"),
        ),
        Coverage::Absent | Coverage::Denied => round.gap(
            Cause::Denied,
            format!(
                "a group with no members shows as alive only when its position moves; grant this \
                 client Read on topic {OFFSETS_TOPIC} to see when each last committed"
            ),
        ),
        Coverage::Failed(error) => {
            round.gap(Cause::Failed, format!("some commits cannot be seen: {error}"));
        }
    }
}
