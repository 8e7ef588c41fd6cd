//! CheckHandover.

use ferry_wire::handover::{CheckHandoverRequest, CheckHandoverResponse};

use super::{Context, Handler, Services};

impl Handler for CheckHandoverRequest {
    async fn handle(self, context: &Context) -> CheckHandoverResponse {
        let Services { config, controller_channel, metadata, quorum, .. } = &*context.services;
        let answer =
            crate::handover::answer(config, controller_channel, metadata, quorum.voters(), self)
                .await;
        answer.unwrap_or_else(|error| CheckHandoverResponse {
            status: error.into(),
            ..Default::default()
        })
    }
}
