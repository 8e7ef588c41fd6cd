//! Asks the destination about the clients that it passes on to the source.

use ferry_wire::forwarding::{DescribeForwardingRequest, DescribeForwardingResponse, Elections};

use super::cluster::Cluster;
use crate::failure::Result;
use crate::playbook::Playbook;

/// How much a description of the forwarding takes in. Each costs more than the one before.
#[derive(Debug, Clone, Copy)]
pub enum Reach<'a> {
    Topics,
    ForwardedClients,
    DirectClients(&'a Elections),
}

impl Cluster {
    /// `topics` are patterns. `None` takes all of the mirror's.
    pub async fn forwarding(
        &self,
        playbook: &Playbook,
        topics: Option<String>,
        reach: Reach<'_>,
    ) -> Result<DescribeForwardingResponse> {
        let request = DescribeForwardingRequest {
            mirror: playbook.name.clone(),
            topics,
            with_clients: !matches!(reach, Reach::Topics),
            with_direct_use: matches!(reach, Reach::DirectClients(_)),
            elections: match reach {
                Reach::DirectClients(elections) => elections.clone(),
                Reach::Topics | Reach::ForwardedClients => Elections::default(),
            },
        };
        let described = self.client.describe_forwarding(&request).await;
        described.map_err(|error| self.failure(error))
    }
}
