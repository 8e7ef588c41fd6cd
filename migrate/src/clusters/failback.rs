//! A destination that was the source of a synchronous mirror, until a failover.

use super::migration::Migration;
use crate::failure::Result;

impl Migration<'_> {
    /// The destination's groups may still wait for the mirror that the source has stopped, and then
    /// the lease could not be taken.
    pub async fn release_coordinators(&self) -> Result<()> {
        let Self { source, destination, .. } = self;
        // The first step says better what is wrong with a destination that has no mirror calls.
        let awaited = destination.client.awaited_mirror().await.ok().flatten();
        let Some(awaited) = awaited.filter(|it| it.partition_count > 0) else { return Ok(()) };
        if source.client.has_stopped(&awaited).await.map_err(|error| source.failure(error))? {
            let detached = destination.client.detach_coordinators(&awaited.mirror).await;
            detached.map_err(|error| destination.failure(error))?;
        }
        Ok(())
    }
}
