//! Makes the destination's ACLs follow the source's. Only the mirror's home does so.

use std::sync::Arc;

use ferry_mirror::calls::{AclChange, Change};
use ferry_mirror::{MirrorConfig, acl_changes};
use ferry_wire::random_uuid;
use ferry_wire::security::AclFilter;
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::calls;
use super::source::Source;
use crate::node::Node;

/// One decision is one batch of the metadata log.
const CHANGES_PER_DECISION: usize = 5_000;

/// Returns what went wrong.
pub(super) async fn sync(node: &Arc<Node>, source: &Source) -> Vec<String> {
    if node.config.authorizer.is_none() || source.config.acls_include.is_empty() {
        return Vec::new();
    }
    let _turn = source.acl_turn.lock().await;
    try_sync(node, source)
        .await
        .unwrap_or_else(|cause| vec![format!("ACLs are not synced. {cause}")])
}

async fn try_sync(node: &Arc<Node>, source: &Source) -> Result<Vec<String>, String> {
    // Another cluster at the source's address must not get to grant rights here.
    source.survey(node, Some(&[])).await.map_err(|failure| failure.message().to_owned())?;
    let theirs = match source.cluster.describe_acls(&AclFilter::ALL).await {
        Ok(theirs) => theirs,
        Err(error) => {
            return match error.kind() {
                // Not an empty set: the source may be running without its authorizer for a while.
                Some(ResponseError::SecurityDisabled) => Ok(Vec::new()),
                Some(ResponseError::ClusterAuthorizationFailed) => {
                    Err("Grant the mirror's user Describe on the source cluster, or leave acls.include empty.".into())
                }
                _ => Err(format!("The source failed: {error}.")),
            };
        }
    };
    let image = node.metadata.image();
    let config = image.mirror(&source.mirror).and_then(|it| MirrorConfig::parse(&it.settings));
    let config = config.map_err(|error| error.message)?;
    let changes = acl_changes(&image, &source.mirror, &config, &theirs);
    let mut errors = Vec::new();
    for changes in changes.chunks(CHANGES_PER_DECISION) {
        let changes = changes.iter().map(|(exists, acl)| AclChange {
            new_id: if *exists { random_uuid() } else { Uuid::nil() },
            acl: acl.clone(),
        });
        let decided = calls::change(node, &source.mirror, Change::Acls(changes.collect())).await;
        errors.extend(decided.map_err(|error| error.message)?.errors);
    }
    Ok(errors)
}

/// Syncs as soon as topics are started, so that they need not wait a refresh for their ACLs.
pub(super) async fn follow_starts(node: Arc<Node>, source: Arc<Source>) {
    let mut images = node.metadata.subscribe();
    let mut seen = Vec::new();
    loop {
        let image = images.borrow_and_update().clone();
        if let Ok(mirror) = image.mirror(&source.mirror)
            && mirror.selections != seen
        {
            seen.clone_from(&mirror.selections);
            let mut ties = image.topics_of_mirror(&source.mirror);
            if calls::is_home(&node, &image, &source.mirror)
                && ties.any(|(_, tie)| tie.desired == ferry_wire::mirror::DesiredState::Mirroring)
            {
                // The next refresh meets the same errors, and reports them.
                sync(&node, &source).await;
            }
        }
        if images.changed().await.is_err() {
            return;
        }
    }
}
