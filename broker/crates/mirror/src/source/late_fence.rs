//! Takes down a fence that has reached the source after its switch was called off.
//!
//! A request can wait in a broken link for minutes, even once the broker that sent it is dead.

use std::time::Duration;

use ferry_env::clock;
use ferry_metadata::ClusterImage;
use ferry_metadata::records::Mirror;
use ferry_wire::ApiError;
use ferry_wire::forwarding::TopicFence;

use super::SourceCluster;
use crate::fence;
use crate::protocol::choice::try_again;

/// Linux stops retransmitting by then. A later fence is somebody else's.
const LONGEST_DELAY: Duration = Duration::from_mins(16);
const LIFTING_TIME: Duration = Duration::from_secs(10);

impl SourceCluster {
    /// Looks at one topic or at all, and returns whether a fence stood. The caller must keep any
    /// new switch from raising its own meanwhile.
    pub async fn lift_late_fence(&self, only: Option<&str>) -> Result<bool, ApiError> {
        let late = self.may_come_late(&self.channel.metadata.image(), only);
        if late.is_empty() {
            return Ok(false);
        }
        let failed = |error| try_again(format!("A fence may be left: {error}."));
        let mut standing = fence::standing(&self.cluster, late).await.map_err(failed)?;
        if standing.is_empty() {
            return Ok(false);
        }
        // To a broker that was frozen, the fence of a later switch looks the same.
        let late = self.may_come_late(&*self.channel.confirmed_image().await?, only);
        standing.retain(|it| late.contains(it));
        fence::lift(&self.cluster, &standing, LIFTING_TIME).await.map_err(failed).map(|()| true)
    }

    fn may_come_late(&self, image: &ClusterImage, only: Option<&str>) -> Vec<TopicFence> {
        let Ok(Mirror { forwarding, .. }) = image.mirror(&self.mirror).map(|it| &**it) else {
            return Vec::new();
        };
        if forwarding.switch.is_under_way()
            || clock::wall().since(forwarding.called_off_at) > LONGEST_DELAY
        {
            return Vec::new();
        }
        let is_chosen =
            |topic: &str| image.is_forwarded(topic) && only.is_none_or(|it| it == topic);
        forwarding.called_off.iter().filter(|it| is_chosen(&it.topic)).cloned().collect()
    }
}
