//! DescribeClients, and how other requests leave their trace for it.

use ferry_env::blocking;
use ferry_wire::clients::{DescribeClientsRequest, DescribeClientsResponse, UseKind};
use ferry_wire::security::Operation;

use super::access::On;
use super::{Context, Handler};

impl Handler for DescribeClientsRequest {
    async fn handle(self, context: &Context) -> DescribeClientsResponse {
        let context = context.clone();
        blocking(move || {
            let mut response = context.services.clients.describe();
            // In Kafka, Describe on the cluster shows the names of all topics and groups, but no
            // transactional id.
            for client in &mut response.clients {
                client.uses.retain(|it| {
                    it.kind != UseKind::Transaction
                        || context.allows(Operation::Describe, On::TransactionalId(&it.name))
                });
            }
            response
        })
        .await
    }
}

impl Context {
    pub(super) fn note_use(&self, kind: UseKind, name: &str) {
        self.services.clients.note_uses(&self.peer, kind, [name]);
    }
}
