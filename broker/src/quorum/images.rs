//! Committed images on their way to the broker. The quorum never waits for it: a broker may take
//! minutes to recover its logs, and its node may be the active controller meanwhile.

use std::collections::VecDeque;

use ferry_metadata::ClusterImage;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// A newer image replaces the last that waits, so this grows only with removals of topics.
#[derive(Debug, Default)]
pub(crate) struct Images {
    waiting: Mutex<VecDeque<QueuedImage>>,
    arrived: Notify,
}

#[derive(Debug)]
struct QueuedImage {
    image: ClusterImage,
    /// The broker must see this one, since the topic may come back under the same id.
    removes_topic: bool,
}

impl Images {
    pub(super) fn push(&self, image: ClusterImage, removes_topic: bool) {
        let mut waiting = self.waiting.lock();
        if waiting.back().is_some_and(|last| !last.removes_topic) {
            waiting.pop_back();
        }
        waiting.push_back(QueuedImage { image, removes_topic });
        self.arrived.notify_one();
    }

    pub async fn next(&self) -> ClusterImage {
        loop {
            if let Some(first) = self.waiting.lock().pop_front() {
                return first.image;
            }
            self.arrived.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use ferry_wire::Offset;

    use super::*;

    #[tokio::test]
    async fn only_the_newest_image_and_those_that_remove_topics_are_kept() {
        let images = Images::default();
        for end in 1..=100 {
            let mut image = ClusterImage::default();
            image.skip_to(Offset(end));
            images.push(image, end == 40);
        }
        assert_eq!(images.next().await.end_offset(), Offset(40));
        assert_eq!(images.next().await.end_offset(), Offset(100));
        assert!(images.waiting.lock().is_empty());
    }
}
