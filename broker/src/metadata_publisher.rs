//! Makes this broker's partitions match each committed image, and only then shows that image.

use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::MetadataCache;
use ferry_env::blocking;
use ferry_metadata::ClusterImage;
use ferry_replica::ReplicaManager;

use crate::quorum::Images;

/// A log that the disk refused to open is tried again this often.
const RETRY_OFFLINE_EVERY: Duration = Duration::from_secs(2);

/// A node that is only a controller has no `replicas`.
pub(crate) async fn run(
    committed: Arc<Images>,
    metadata: MetadataCache,
    replicas: Option<Arc<ReplicaManager>>,
) {
    let Some(replicas) = replicas else {
        loop {
            metadata.publish(Arc::new(committed.next().await));
        }
    };
    loop {
        let retry = tokio::time::sleep(RETRY_OFFLINE_EVERY);
        // It must be a copy, since those who follow the images pass over one that they have seen.
        let same = || Arc::new(ClusterImage::clone(&metadata.image()));
        let new = tokio::select! {
            image = committed.next() => Arc::new(image),
            () = retry, if replicas.offline_count() > 0 => same(),
            () = replicas.became_outdated.notified() => same(),
        };
        let (metadata, replicas) = (metadata.clone(), replicas.clone());
        blocking(move || {
            replicas.apply(&metadata.image(), &new);
            metadata.publish(new);
        })
        .await;
    }
}
