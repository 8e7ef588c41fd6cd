//! What a cluster allows, and what it hides from this client.

use std::collections::BTreeSet;

use ferry_client::{Configs, Metadata};
use ferry_wire::security::{Acl, PatternType, ResourceType, WILDCARD};

use crate::clusters::cluster::{Cluster, is_denied};
use crate::failure::Result;
use crate::judge::fence::{self, PROBE};
use crate::judge::{Query, Seen, Unseen};
use crate::playbook::Side;
use crate::words::some_of;

pub(super) struct Rights {
    pub acls: Seen<Option<BTreeSet<Acl>>>,
    pub hidden: Seen<BTreeSet<String>>,
    pub is_open_to_all: Option<bool>,
    pub brokers: Vec<Configs>,
}

pub(super) async fn look(cluster: &Cluster, metadata: &Metadata, query: &Query<'_>) -> Rights {
    let mut acls = cluster.client.acls_if_any().await.map_err(|error| cluster.unseen(error));
    let hidden = match (&acls, cluster.side) {
        (Ok(None), _) | (_, Side::Destination) => Ok(BTreeSet::new()),
        (Ok(Some(acls)), Side::Source) => hidden(cluster, metadata, acls).await,
        (Err(unseen), Side::Source) => Err(unseen.clone()),
    };
    let mut is_open_to_all = None;
    let mut brokers = Vec::new();
    if query.aspects.access || query.aspects.configs {
        let looked = async {
            brokers = cluster.all_broker_configs().await?;
            if let Ok(Some(acls)) = &acls {
                // A super user is denied nothing.
                let is_plain = brokers.is_empty() || hidden.as_ref().is_ok_and(|it| !it.is_empty());
                is_open_to_all = default_rights(cluster, &brokers, acls, is_plain).await?;
            }
            Result::Ok(())
        };
        if let Err(failure) = looked.await {
            acls = Err(failure.into());
        }
    }
    Rights { acls, hidden, is_open_to_all, brokers }
}

/// A broker leaves out of its lists, without a word, whatever a client may not describe. Its list
/// of log folders has every name.
pub(super) async fn hidden(
    cluster: &Cluster,
    metadata: &Metadata,
    acls: &BTreeSet<Acl>,
) -> Seen<BTreeSet<String>> {
    let unseen = |why: String, is_passing| Unseen { why, is_denied: false, is_passing };
    let Some(disks) = cluster.disks().await? else {
        return Err(unseen("it may not describe the cluster".to_owned(), false));
    };
    let stored: BTreeSet<_> =
        disks.sizes.keys().map(|topic_partition| topic_partition.topic.to_string()).collect();
    let unlisted = stored.into_iter().filter(|topic| !metadata.topics.contains_key(topic));
    let hidden = cluster.denied_topics(unlisted.collect()).await?;

    let partitions = metadata.topics.values().flat_map(|topic| &topic.partitions);
    let replicas = partitions.flat_map(|partition| &partition.replicas);
    let down: BTreeSet<_> = replicas.filter(|id| !metadata.brokers.contains_key(id)).collect();
    if !down.is_empty() && !cluster.denied_topics(samples(acls)).await?.is_empty() {
        return Err(unseen(format!("broker {} is down, and may store some", some_of(down)), true));
    }
    Ok(hidden)
}

/// A topic's name for each rule that the ACLs make, and one for the default.
fn samples(acls: &BTreeSet<Acl>) -> Vec<String> {
    let on_topics = acls.iter().filter(|acl| acl.resource_type == ResourceType::Topic);
    let named =
        on_topics.filter(|acl| acl.resource_name != WILDCARD).map(|acl| match acl.pattern {
            PatternType::Prefixed => format!("{}{PROBE}", acl.resource_name),
            _ => acl.resource_name.clone(),
        });
    BTreeSet::from_iter(named.chain([PROBE.to_owned()])).into_iter().collect()
}

/// Kafka hides the setting's value, but how it treats a name that has no ACL may show it.
async fn default_rights(
    cluster: &Cluster,
    brokers: &[Configs],
    acls: &BTreeSet<Acl>,
    is_plain_user: bool,
) -> Result<Option<bool>> {
    let shown: Option<Vec<_>> = brokers.iter().map(fence::is_open_to_all).collect();
    if let Some(shown) = shown.filter(|shown| !shown.is_empty()) {
        return Ok(Some(shown.contains(&true)));
    }
    let has_acl = |kind| acls.iter().any(|acl| acl.resource_type == kind && acl.covers(PROBE));
    let is_refused = if !has_acl(ResourceType::Topic) {
        cluster.is_denied_topic(PROBE).await?
    } else if !has_acl(ResourceType::Group) {
        match cluster.client.describe_groups(&[PROBE.to_owned()]).await.all() {
            Ok(_) => false,
            Err(error) if is_denied(&error) => true,
            Err(error) => return Err(cluster.failure(error)),
        }
    } else {
        return Ok(None);
    };
    Ok((is_refused || is_plain_user).then_some(!is_refused))
}
