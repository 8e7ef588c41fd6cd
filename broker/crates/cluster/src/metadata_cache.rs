//! The broker's view of the cluster. It shows an image only once the partitions on this broker
//! match it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::ClusterImage;
use ferry_wire::{Offset, TopicId};
use tokio::sync::watch;
use tokio::time::timeout;

/// A broker whose metadata trails further than this answers all the same, as Kafka's always do.
const MAX_CATCH_UP: Duration = Duration::from_secs(5);

/// The metadata as it was when the node had caught up with the quorum.
#[derive(Default)]
pub struct LoadedMetadata {
    pub image: ClusterImage,
    /// A folder of one of these is a deletion that the node missed, or that a crash interrupted.
    /// Each has the offset of its last removal.
    pub deleted_topics: HashMap<TopicId, Offset>,
}

#[derive(Debug, Clone, Default)]
pub struct MetadataCache(watch::Sender<Arc<ClusterImage>>);

impl MetadataCache {
    pub fn publish(&self, image: Arc<ClusterImage>) {
        let end = image.end_offset();
        let before = self.0.send_replace(image);
        assert!(before.end_offset() <= end, "the metadata that a broker shows never goes back");
    }

    pub fn image(&self) -> Arc<ClusterImage> {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<ClusterImage>> {
        self.0.subscribe()
    }

    /// Waits, briefly, for an image that satisfies `shows`.
    pub(crate) async fn wait_briefly_for(&self, shows: impl Fn(&ClusterImage) -> bool) {
        let mut images = self.subscribe();
        let _either = timeout(MAX_CATCH_UP, images.wait_for(|image| shows(image))).await;
    }
}
