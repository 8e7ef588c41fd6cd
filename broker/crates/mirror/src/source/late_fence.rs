//! Takes down a fence that has reached the source after its switch was called off.
//!
//! A request can wait in a broken link for minutes, even once the broker that sent it is dead.

use std::time::Duration;

use ferry_env::clock;
use ferry_wire::ApiError;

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
        let image = self.channel.metadata.image();
        let forwarding = &image.mirror(&self.mirror)?.forwarding;
        if forwarding.switch.is_under_way()
            || clock::wall().since(forwarding.called_off_at) > LONGEST_DELAY
        {
            return Ok(false);
        }
        let mut late = forwarding.called_off.clone();
        late.retain(|it| image.is_forwarded(&it.topic) && only.is_none_or(|only| only == it.topic));
        let lifted = async {
            let standing = fence::standing(&self.cluster, late).await?;
            fence::lift(&self.cluster, &standing, LIFTING_TIME).await.map(|()| !standing.is_empty())
        };
        lifted.await.map_err(|error| try_again(format!("A fence may be left: {error}.")))
    }
}
