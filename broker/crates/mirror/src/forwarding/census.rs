//! Puts together who uses some topics on which cluster: what the source shows, less what the
//! brokers here have passed on.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{Hash, Hasher};

use ferry_client::{ClientError, GroupType};
use ferry_wire::ApiError;
use ferry_wire::forwarding::{
    DirectMember, DirectUse, DirectWrite, Elections, ForwardedClient, GroupCommits,
};
use kafka_protocol::ResponseError;
use twox_hash::XxHash3_64;

use super::SourceGroup;
use super::groups::has_switched;
use super::tasks::ask_all;
use crate::channel::MirrorChannel;
use crate::protocol::calls::{ForwardingTask, GroupReport, ReportScope};
use crate::protocol::choice::try_again;
use crate::source::{SourceCluster, refusal, unavailable};

/// What the brokers here say.
#[derive(Default)]
pub(crate) struct Reports {
    /// It is set only if every broker has an authorizer.
    pub has_authorizer: bool,
    pub lagging: Vec<String>,
    pub early_groups: Vec<String>,
    pub clients: Vec<ForwardedClient>,
    pub writes: Vec<DirectWrite>,
    pub groups: HashMap<String, GroupReport>,
}

impl Reports {
    /// It fails unless each partition's leader and each group's coordinator answers.
    pub async fn gather(
        channel: &MirrorChannel,
        topics: &[String],
        groups: Vec<String>,
    ) -> Result<Self, ApiError> {
        let image = channel.metadata.image();
        let partitions =
            topics.iter().filter_map(|it| image.topic(it)).map(|it| it.partitions.len());
        let expected = (partitions.sum(), groups.len());
        let task = ForwardingTask::Report(ReportScope { topics: topics.to_vec(), groups });
        let mut all = Self { has_authorizer: true, ..Self::default() };
        for report in ask_all(channel, task).await? {
            all.has_authorizer &= report.has_authorizer;
            all.lagging.extend(report.obstacles);
            all.early_groups.extend(report.early_groups);
            all.clients.extend(report.clients);
            all.writes.extend(report.writes);
            all.groups.extend(report.groups.into_iter().map(|it| (it.group.clone(), it)));
        }
        all.clients.sort();
        all.clients.dedup();
        all.writes.sort();
        if (all.writes.len(), all.groups.len()) != expected {
            return Err(try_again("A partition or a group here has no leader just now."));
        }
        Ok(all)
    }
}

pub(crate) struct Census {
    pub reports: Reports,
    /// The source's groups that use the topics, or that must move with them.
    groups: BTreeMap<String, SourceGroup>,
    /// Those among them that the mirror does not select, and so does not relay.
    left_out: BTreeSet<String>,
    /// The source's groups that have a leader there, although an earlier switch has moved them.
    pub left_behind: Vec<String>,
}

impl Census {
    /// With `is_last`, every group that is relayed counts.
    pub async fn take(
        source: &SourceCluster,
        topics: &[String],
        elections: &Elections,
        is_last: bool,
    ) -> Result<Self, ApiError> {
        source.survey(Some(&[])).await.map_err(refusal)?;
        let mut groups =
            source_groups(source, &elections.own).await.map_err(|it| refusal(unavailable(&it)))?;
        let names = BTreeSet::from_iter(groups.keys().chain(&elections.own).cloned());
        let reports = Reports::gather(&source.channel, topics, names.into_iter().collect());
        let reports = reports.await?;
        let topics = BTreeSet::from_iter(topics.iter().map(String::as_str));
        let image = source.channel.metadata.image();
        let left_behind =
            groups.iter().filter(|(name, it)| it.elects() && has_switched(&image, name));
        let left_behind = left_behind.map(|(name, _)| name.clone()).collect();
        groups.retain(|name, group| {
            let is_rebalancing = group.description.members.iter().any(|it| it.topics.is_none());
            let is_relayed = !reports.groups[name].members.is_empty();
            // Each side would have a leader of its own, and both would write to the source.
            let is_split = reports.groups[name].is_in_use && group.elects();
            !group.topics().is_disjoint(&topics)
                || is_split
                || elections.own.contains(name)
                || is_last && is_relayed && !elections.others.contains(name)
                || is_rebalancing && group.offsets.is_empty()
        });
        let left_out = groups.keys().filter(|name| !source.config.groups.matches(name));
        Ok(Self { left_out: left_out.cloned().collect(), left_behind, reports, groups })
    }

    /// The groups that a switch of the topics moves.
    pub fn groups_to_move(&self) -> Vec<String> {
        let on_source = self.groups.keys().filter(|name| !self.reports.groups[*name].is_in_use);
        on_source.filter(|name| !self.left_out.contains(*name)).cloned().collect()
    }

    /// Says of each group that cannot be relayed, or moved, why not.
    pub fn unfit_groups(&self) -> Vec<String> {
        let running = self.groups.iter().filter(|(_, it)| !it.description.members.is_empty());
        let unfit = running.filter_map(|(name, group)| {
            let is_in_use = self.reports.groups[name].is_in_use;
            if is_in_use && group.elects() {
                Some(format!(
                    "Group {name:?} has a leader on each cluster. Stop its members here, or on the \
                     source if its topics have switched. If both could write, check what they \
                     wrote: a schema registry may have given out an id twice."
                ))
            } else if self.left_out.contains(name) {
                Some(format!(
                    "The mirror's groups leave out {name:?}, so its application would have a leader \
                     on each cluster. Stop all of its members before you start any here."
                ))
            } else if is_in_use {
                Some(format!(
                    "Group {name:?} has members on the source, and has been used here too. Stop \
                     one side. To keep the source's, delete the group here."
                ))
            } else if group.description.group_type != GroupType::Classic {
                Some(format!(
                    "Group {name:?} does not use the classic protocol, which alone is relayed. \
                     Set group.protocol=classic in its consumers, or exclude the group."
                ))
            } else {
                None
            }
        });
        unfit.collect()
    }

    pub fn rebalancing_groups(&self) -> impl Iterator<Item = String> {
        let is_moving = |group: &SourceGroup| {
            !group.description.members.is_empty() && group.description.state != "Stable"
        };
        let moving = self.groups.iter().filter(move |(_, group)| is_moving(group));
        moving.map(|(name, _)| format!("Group {name:?} is rebalancing."))
    }

    pub fn direct_use(&self) -> DirectUse {
        let mut found = DirectUse { writes: self.reports.writes.clone(), ..DirectUse::default() };
        for (name, SourceGroup { description, offsets }) in &self.groups {
            let report = &self.reports.groups[name];
            let direct = description.members.iter().filter(|it| !report.members.contains(&it.id));
            found.members.extend(direct.map(|member| DirectMember {
                group: name.clone(),
                client_id: member.client_id.clone(),
                host: member.client_host.trim_start_matches('/').into(),
            }));
            if description.members.is_empty() {
                let mut digest = XxHash3_64::new();
                offsets.iter().for_each(|(partition, it)| (partition, it.offset).hash(&mut digest));
                let (group, digest) = (name.clone(), digest.finish().cast_signed());
                found.commits.push(GroupCommits { group, digest, relayed: report.commits });
            }
        }
        found.members.sort();
        found
    }
}

/// The source's groups that the mirror selects, or that are `named`.
async fn source_groups(
    source: &SourceCluster,
    named: &[String],
) -> Result<BTreeMap<String, SourceGroup>, ClientError> {
    let cluster = &source.cluster;
    let listed = cluster.list_groups().await?.into_iter();
    let names = Vec::from_iter(
        listed.filter(|name| source.config.groups.matches(name) || named.contains(name)),
    );
    let (described, offsets) =
        tokio::join!(cluster.describe_groups(&names), cluster.committed_offsets(&names));
    let mut groups = BTreeMap::new();
    for ((name, description), (_, offsets)) in described.into_iter().zip(offsets) {
        let offsets = match offsets {
            // A share group has no such offsets.
            Err(error) if error.kind() == Some(ResponseError::GroupIdNotFound) => {
                Default::default()
            }
            offsets => offsets?,
        };
        groups.insert(name, SourceGroup { description: description?, offsets });
    }
    Ok(groups)
}

/// Returns whether nothing would be forwarded without these topics, which are in order.
pub(crate) fn is_all_that_is_forwarded(source: &SourceCluster, topics: &[String]) -> bool {
    let image = source.channel.metadata.image();
    let mut mirrored = image.topics_of_mirror(&source.mirror).map(|(topic, _)| &*topic.name);
    mirrored.all(|name| {
        !image.is_forwarded(name) || topics.binary_search_by(|it| it.as_str().cmp(name)).is_ok()
    })
}
