//! The broker's view of the cluster. It follows the metadata log, and shows an image only once the
//! partitions on this broker match it.

use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::ClusterImage;
use tokio::sync::watch;

use crate::node::{Node, blocking};
use crate::quorum::Images;

/// How often to try again to open a log that the disk refused.
const RETRY_OFFLINE_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct MetadataCache(watch::Sender<Arc<ClusterImage>>);

impl MetadataCache {
    /// Shows the image that the node starts from.
    pub fn begin(&self, image: ClusterImage) {
        self.0.send_replace(Arc::new(image));
    }

    pub fn image(&self) -> Arc<ClusterImage> {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<ClusterImage>> {
        self.0.subscribe()
    }
}

/// Applies each image that the quorum hands over.
pub(crate) async fn follow(node: Arc<Node>, committed: Arc<Images>) {
    loop {
        let retry = tokio::time::sleep(RETRY_OFFLINE_EVERY);
        // A copy, since those who follow the images pass over one that they have seen.
        let same = || Arc::new(ClusterImage::clone(&node.metadata.image()));
        let new = tokio::select! {
            image = committed.next() => Arc::new(image),
            () = retry, if node.replicas.offline_count() > 0 => same(),
            () = node.replicas.became_outdated.notified() => same(),
        };
        let node = node.clone();
        blocking(move || {
            if node.config.roles.broker {
                node.replicas.apply(&node.metadata.image(), &new);
            }
            node.metadata.0.send_replace(new);
        })
        .await;
    }
}
