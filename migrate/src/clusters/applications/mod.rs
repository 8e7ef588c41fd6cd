//! Finds the topics that each application uses together.

mod connect;
mod flink;
mod schema_registry;
mod streams;

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::GroupDescription;
use ferry_wire::mirror::LEASE_PROTOCOL_TYPE;

use super::clients;
use super::cluster::Cluster;
use crate::failure::Result;
use crate::judge::Topics;
use crate::judge::preflight::{Application, ApplicationKind, Applications};
use crate::words::some_of;

const NO_TRACE: &str = "which topics belong together because of a producer without transactions, \
                        or a consumer that has no group";

/// The topics of each group, or of each transactional id.
pub type Uses = BTreeMap<String, BTreeSet<String>>;

/// Finds the applications that use these topics. What cannot be read is unseen, and no failure.
pub async fn find(source: &Cluster, topics: &Topics) -> Applications {
    let mut unseen = Vec::new();
    let (mut reads, described) = groups(source, &mut unseen).await;
    let (mut writes, gaps) = clients::transactional_topics(source).await;
    unseen.extend(gaps.into_iter().map(|gap| gap.message));
    let mut all = connect::find(source, topics, &reads, &described, &mut unseen).await;
    all.extend(streams::take(topics, &described, &mut reads, &mut writes));
    all.extend(flink::take(&mut reads, &mut writes, &mut unseen));
    all.extend(schema_registry::find(topics, &described, &mut unseen));
    for (kind, uses) in
        [(ApplicationKind::Group, reads), (ApplicationKind::TransactionalId, writes)]
    {
        all.extend(uses.into_iter().map(|(name, topics)| Application::new(kind, name, topics)));
    }
    all.iter_mut()
        .for_each(|application| application.topics.retain(|topic| topics.contains_key(topic)));
    all.retain(|application| !application.topics.is_empty());
    unseen.push(NO_TRACE.to_owned());
    Applications { all, unseen }
}

/// Finds only the applications that elect a leader through a group, and all groups that may be such.
pub async fn find_electing(source: &Cluster) -> Result<(Vec<Application>, Vec<String>)> {
    let names = source.group_names().await?;
    let described = source.client.describe_groups(&names).await.into_iter();
    let elects = |it: &GroupDescription| {
        !["", "consumer", "share", "streams", LEASE_PROTOCOL_TYPE].contains(&&*it.protocol_type)
    };
    let electing = described.filter(|(_, answer)| answer.as_ref().is_ok_and(elects));
    let electing = Vec::from_iter(electing.map(|(group, _)| group));
    if electing.is_empty() {
        return Ok(Default::default());
    }
    let (topics, unseen) = (source.topics().await?, &mut Vec::new());
    let (reads, described) = groups(source, unseen).await;
    let mut all = connect::find(source, &topics, &reads, &described, unseen).await;
    all.extend(schema_registry::find(&topics, &described, unseen));
    Ok((all, electing))
}

/// Returns each group, with the topics that it has commits in or subscribes to.
async fn groups(
    source: &Cluster,
    unseen: &mut Vec<String>,
) -> (Uses, BTreeMap<String, GroupDescription>) {
    let names = source.group_names().await.unwrap_or_else(|failure| {
        unseen.push(format!("which topics the groups read ({failure})"));
        Vec::new()
    });
    let (commits, descriptions) = tokio::join!(
        source.client.committed_offsets(&names),
        source.client.describe_groups(&names)
    );
    let mut reads = Uses::new();
    let mut described = BTreeMap::new();
    let mut hidden = BTreeSet::new();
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
