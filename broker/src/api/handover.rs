//! CheckHandover.

use ferry_wire::handover::{CheckHandoverRequest, CheckHandoverResponse};

use super::{Context, Handler};

impl Handler for CheckHandoverRequest {
    async fn handle(self, context: &Context) -> CheckHandoverResponse {
        let answer = crate::handover::answer(&context.node, self).await;
        answer.unwrap_or_else(|error| CheckHandoverResponse {
            status: error.into(),
            ..Default::default()
        })
    }
}
