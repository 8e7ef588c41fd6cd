//! Asks the destination about the clients that it passes on to the source.

use ferry_wire::forwarding::{DescribeForwardingRequest, DescribeForwardingResponse};

use super::cluster::Cluster;
use crate::failure::Result;
use crate::playbook::Playbook;

/// How much a description of the forwarding takes in. Each costs more than the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Topics,
    ForwardedClients,
    DirectClients,
}

impl Cluster {
    /// `topics` are patterns. `None` takes all of the mirror's.
    pub async fn forwarding(
        &self,
        playbook: &Playbook,
        topics: Option<String>,
        reach: Reach,
    ) -> Result<DescribeForwardingResponse> {
        let request = DescribeForwardingRequest {
            mirror: playbook.name.clone(),
            topics,
            with_clients: reach >= Reach::ForwardedClients,
            with_direct_use: reach >= Reach::DirectClients,
        };
        let described = self.client.describe_forwarding(&request).await;
        described.map_err(|error| self.failure(error))
    }
}
