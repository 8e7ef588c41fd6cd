//! What would stop a rollback. It is looked for before anything is fenced, while a refusal costs
//! nothing.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::ClientError;
use ferry_wire::{text, topic_name};
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{GroupId, OffsetCommitRequest};

use super::look::{AT_ONCE, Look};
use crate::clusters::writer::Writer;
use crate::clusters::{Cluster, Migration};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::History;
use crate::judge::clients::describe::member_at_host;
use crate::judge::fence::PROBE;
use crate::judge::{self, is_accepted};
use crate::playbook::Side;
use crate::words::some_of;

/// Later versions name a topic by its id.
const LAST_COMMIT_BY_NAME: i16 = 9;

/// Fails unless the playbook accepts each of these.
pub fn refuse(migration: &Migration<'_>, mut found: Vec<Finding>) -> Result<()> {
    found.retain(|finding| !is_accepted(&migration.whole.accept, finding));
    if found.is_empty() {
        return Ok(());
    }
    let found = found.into_iter().map(Finding::acceptable).collect();
    Err(Failure::open("it is not safe to roll back yet", found))
}

/// Consumers on the destination would read on, and one on the source keeps a position out.
pub fn readers(look: &Look, history: &History) -> Vec<Finding> {
    let work = &look.assessment.work;
    let mut found = Vec::new();
    for (side, cluster) in
        [(Side::Destination, &look.facts.destination), (Side::Source, &look.facts.source)]
    {
        let is_source = side == Side::Source;
        let groups = cluster.iter().flat_map(|it| it.groups.iter().flatten());
        for (name, group) in groups.filter_map(|(name, it)| Some((name, it.as_ref().ok()?))) {
            let description = &group.description;
            if description.members.is_empty() || judge::is_own_group(name, description) {
                continue;
            }
            // Once a wave is back, the source is where its consumers belong.
            let is_back = |wave: &Option<String>| {
                history.cutover_of(wave.as_ref()).is_some_and(|it| it.rolled_back.is_some())
            };
            let waves = work.topics.iter().filter(|(wave, _)| !(is_source && is_back(wave)));
            let topic = waves.flat_map(|it| it.1.keys()).find(|it| description.may_consume(it));
            let members = some_of(description.members.iter().map(member_at_host));
            let finding = if let Some(topic) = topic {
                let what = format!("still consumed on the {side}, by {members}");
                Finding::of_topic(topic, what).in_group(name)
            } else if is_source && work.groups.contains(name) {
                let what =
                    format!("takes no position while it has members on the source: {members}");
                Finding::of_group(name, what)
            } else {
                continue;
            };
            found.push(finding.coded(Code::StillConsumed));
        }
    }
    found
}

/// Commits to a topic that does not exist. A broker checks the right to the group first.
pub async fn group_rights(cluster: &Cluster, groups: &BTreeSet<String>) -> Result<Vec<Finding>> {
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name(PROBE))
        .with_partitions(vec![OffsetCommitRequestPartition::default()]);
    let each = stream::iter(groups).map(async |group| {
        let request = OffsetCommitRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_topics(vec![topic.clone()]);
        let ask = || async {
            let connection = cluster.client.any_connection().await?;
            let version = connection.version_up_to::<OffsetCommitRequest>(LAST_COMMIT_BY_NAME)?;
            Ok::<_, ClientError>(connection.send_at(&request, version).await?.topics)
        };
        let topics = cluster.client.retrying(ask).await.map_err(|error| cluster.failure(error))?;
        let mut codes = topics.iter().flat_map(|it| &it.partitions).map(|it| it.error_code);
        let is_denied = codes.any(|code| code == ResponseError::GroupAuthorizationFailed.code());
        let finding = Finding::of_group(group, "this client lacks Read on it on the source");
        Ok::<_, Failure>(Vec::from_iter(is_denied.then(|| finding.coded(Code::Permission))))
    });
    each.buffered(AT_ONCE).try_concat().await
}

/// A fence of ACLs hides this right, so it is asked for with the source's fence lifted.
pub async fn write_rights(cluster: &Cluster, look: &Look) -> Result<Vec<Finding>> {
    let metadata = &cluster.metadata_with_errors().await?.0;
    let pending =
        look.partitions().filter(|(_, back, _, new)| back.next.max(new.start) < new.written);
    let one_of_each: BTreeMap<_, _> =
        pending.map(|(partition, ..)| (&partition.topic, partition)).collect();
    let each = stream::iter(one_of_each).map(async |(topic, partition)| {
        let limits = look.limits(topic);
        let is_allowed =
            Writer::new(cluster, metadata, partition, &limits, None).is_allowed().await?;
        let finding = Finding::of_topic(topic, "this client lacks Write on it on the source");
        Ok::<_, Failure>(Vec::from_iter((!is_allowed).then(|| finding.coded(Code::Permission))))
    });
    each.buffered(AT_ONCE).try_concat().await
}
