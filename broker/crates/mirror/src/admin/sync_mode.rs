//! What the operator's calls ask of the source, when a mirror has or had `mode=sync`.

use std::time::Duration;

use ferry_client::Cluster;
use ferry_env::clock;
use ferry_wire::ApiError;
use ferry_wire::synchronous::{AttachMirrorRequest, Withdrawal};
use kafka_protocol::ResponseError;
use tokio::time::timeout;

use super::MirrorAdmin;
use super::sync_source::awaited_mirror;
use crate::protocol::calls::{Detachment, MirrorChange};
use crate::protocol::config::MirrorConfig;
use crate::source::attachment::send_attach;
use crate::source::{SourceCluster, refusal};

/// How long a source that answers is kept waiting for the partitions to stop, within one call.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

impl MirrorAdmin {
    /// Refuses `mode=sync` unless the source says that it would wait for the mirror.
    pub(super) async fn check_source_can_wait(
        &self,
        mirror: &str,
        config: &MirrorConfig,
        source_cluster_id: Option<&str>,
    ) -> Result<(), ApiError> {
        let request = AttachMirrorRequest {
            mirror: mirror.into(),
            cluster_id: self.channel.identity.cluster_id.to_string(),
            source_cluster_id: source_cluster_id.unwrap_or_default().into(),
            // The mirror's first term will be no earlier.
            term: self.channel.current_image().await.end_offset(),
            validate_only: true,
            ..AttachMirrorRequest::default()
        };
        let source = Cluster::new(self.sources.client_config(mirror, config)?);
        send_attach(&source, &request).await.map(drop).map_err(|error| {
            let message = format!("mode=sync cannot be set. {}", error.message);
            ApiError::new(ResponseError::InvalidConfig, message)
        })
    }

    /// In a failback, this cluster may still wait for the mirror that its new source has stopped. Its
    /// coordinators could then store nothing that comes back.
    pub(super) async fn release_coordinators(
        &self,
        source: &SourceCluster,
    ) -> Result<(), ApiError> {
        let awaited = awaited_mirror(&self.channel.metadata.image());
        let Some(awaited) = awaited.filter(|it| it.partition_count > 0) else { return Ok(()) };
        // The start itself reports a source that does not answer.
        if source.cluster.with_timeout(STOP_PATIENCE).has_stopped(&awaited).await == Ok(true) {
            let detachment = Detachment { time: clock::wall(), only_coordinators: true };
            self.channel.change(&awaited.mirror, MirrorChange::Detach(detachment)).await?;
        }
        Ok(())
    }

    /// Before a stop, learns whether the source answers, and whether it has gone on alone. Returns
    /// `None` unless the mirror has `mode=sync`.
    pub(super) async fn hear_from_source(&self, mirror: &str) -> Option<Result<(), ApiError>> {
        let source = self.sources.get(mirror).ok().filter(|source| source.config.is_sync)?;
        let contact = source.survey(Some(&[])).await.map(drop).map_err(refusal);
        let term = self.channel.metadata.image().sync_term(mirror);
        if let Some(term) = term.filter(|_| contact.is_ok()) {
            // The withdrawal asks again, and its answer is the one that is reported.
            _ = source.attach(term, Vec::new()).await;
        }
        Some(contact)
    }

    /// Frees the source once every partition has stopped.
    pub(super) async fn withdraw_after_stop(&self, mirror: &str) -> Withdrawal {
        let mut images = self.channel.metadata.subscribe();
        let stopped = images.wait_for(|it| it.topics_of_mirror(mirror).all(|it| it.1.is_stopped()));
        drop(timeout(STOP_PATIENCE, stopped).await);
        let withdrawn = async { self.sources.get(mirror)?.withdraw().await };
        match withdrawn.await {
            Ok(attachment) => Withdrawal { is_done: true, attachment },
            Err(error) => {
                tracing::warn!(
                    mirror,
                    "the source may still wait for the mirror: {}",
                    error.message
                );
                Withdrawal::default()
            }
        }
    }

    /// Frees a source that may still wait for the mirror. Returns what to tell the operator if it
    /// cannot.
    pub(super) async fn withdraw(&self, mirror: &str) -> Result<(), String> {
        let image = self.channel.current_image().await;
        if !image.mirror(mirror).is_ok_and(|mirror| mirror.has_been_synchronous) {
            return Ok(());
        }
        let withdrawn = async { self.sources.get(mirror)?.withdraw().await };
        withdrawn.await.map(drop).map_err(|error| {
            format!(
                "The source could not be told, and takes no writes if it still waits for the \
                 mirror. Free it there: kafka-cluster-mirrors --detach --mirror {mirror}. {}",
                error.message
            )
        })
    }
}
