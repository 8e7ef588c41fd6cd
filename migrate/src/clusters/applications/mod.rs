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
use crate::judge::preflight::{Application, ApplicationKind, Applications, ElectingGroups};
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
    Applications { all, unseen, electing: electing_among(&described) }
}

/// Finds only the applications that elect a leader through a group.
pub async fn find_electing(source: &Cluster) -> Result<Applications> {
    let electing = electing_groups(source).await?;
    if electing.is_empty() {
        return Ok(Applications::default());
    }
    let (topics, mut unseen) = (source.topics().await?, Vec::new());
    let (reads, described) = groups(source, &mut unseen).await;
    let mut all = connect::find(source, &topics, &reads, &described, &mut unseen).await;
    all.extend(schema_registry::find(&topics, &described, &mut unseen));
    Ok(Applications { all, unseen, electing })
}

pub async fn electing_groups(cluster: &Cluster) -> Result<ElectingGroups> {
    let described = cluster.client.describe_groups(&cluster.group_names().await?).await;
    Ok(electing_among(
        &described.into_iter().filter_map(|(name, it)| Some((name, it.ok()?))).collect(),
    ))
}

fn electing_among(groups: &BTreeMap<String, GroupDescription>) -> ElectingGroups {
    let others = ["", "consumer", "share", "streams", LEASE_PROTOCOL_TYPE];
    let electing = groups.iter().filter(|(_, it)| !others.contains(&&*it.protocol_type));
    electing.map(|(name, it)| (name.clone(), !it.members.is_empty())).collect()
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
