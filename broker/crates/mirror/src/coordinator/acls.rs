//! Makes the destination's ACLs follow the source's. Only the mirror coordinator does so.

use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::ClusterImage;
use ferry_wire::random_uuid;
use ferry_wire::security::AclFilter;
use kafka_protocol::ResponseError;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::controller::acls::acl_changes;
use crate::protocol::calls::{AclChange, MirrorChange};
use crate::protocol::config::MirrorConfig;
use crate::source::SourceCluster;

/// One decision is one batch of the metadata log.
const CHANGES_PER_DECISION: usize = 5_000;
/// It also limits each sync, since a switch waits for that.
const FORWARDING_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct AclSync {
    has_authorizer: bool,
    /// It is held from reading the source's ACLs to storing them, so that old ones never come back.
    pub turn: Mutex<()>,
}

impl AclSync {
    pub fn new(has_authorizer: bool) -> Self {
        Self { has_authorizer, turn: Mutex::new(()) }
    }

    /// Returns what went wrong.
    pub async fn sync(&self, source: &SourceCluster) -> Vec<String> {
        if !self.has_authorizer || source.config.acls_include.is_empty() {
            return Vec::new();
        }
        let _turn = self.turn.lock().await;
        let synced = try_sync(source).await;
        synced.unwrap_or_else(|cause| vec![format!("ACLs are not synced. {cause}")])
    }

    /// Moved clients read here, so a right that the source revokes must not last a whole refresh.
    pub async fn follow_while_forwarding(&self, source: &SourceCluster) {
        let is_due = |image: &Arc<ClusterImage>| {
            image.forwarding_mirror().is_some_and(|it| it.name == source.mirror)
                && source.channel.is_coordinator(image, &source.mirror)
        };
        let mut images = source.channel.metadata.subscribe();
        while images.wait_for(is_due).await.is_ok() {
            // The next refresh meets the same errors, and reports them.
            _ = timeout(FORWARDING_INTERVAL, self.sync(source)).await;
            sleep(FORWARDING_INTERVAL).await;
        }
    }

    /// Syncs as soon as topics are started, so that they need not wait a refresh for their ACLs.
    pub async fn follow_starts(&self, source: &SourceCluster) {
        let mut images = source.channel.metadata.subscribe();
        let mut seen = Vec::new();
        loop {
            let image = images.borrow_and_update().clone();
            if let Ok(mirror) = image.mirror(&source.mirror)
                && mirror.selections != seen
            {
                seen.clone_from(&mirror.selections);
                let mut topic_mirrors = image.topics_of_mirror(&source.mirror);
                if source.channel.is_coordinator(&image, &source.mirror)
                    && topic_mirrors.any(|(_, topic_mirror)| {
                        topic_mirror.desired == ferry_wire::mirror::DesiredState::Mirroring
                    })
                {
                    // The next refresh meets the same errors, and reports them.
                    self.sync(source).await;
                }
            }
            if images.changed().await.is_err() {
                return;
            }
        }
    }
}

async fn try_sync(source: &SourceCluster) -> Result<Vec<String>, String> {
    // Another cluster at the source's address must not get to grant rights here.
    source.survey(Some(&[])).await.map_err(|failure| failure.message().to_owned())?;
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
    let image = source.channel.metadata.image();
    let config = image.mirror(&source.mirror).and_then(|it| MirrorConfig::parse(&it.settings));
    let config = config.map_err(|error| error.message)?;
    let changes = acl_changes(&image, &source.mirror, &config, &theirs);
    let mut errors = Vec::new();
    for changes in changes.chunks(CHANGES_PER_DECISION) {
        let changes = changes.iter().map(|(exists, acl)| AclChange {
            new_id: if *exists { random_uuid() } else { Uuid::nil() },
            acl: acl.clone(),
        });
        let decided =
            source.channel.change(&source.mirror, MirrorChange::Acls(changes.collect())).await;
        errors.extend(decided.map_err(|error| error.message)?.errors);
    }
    Ok(errors)
}
