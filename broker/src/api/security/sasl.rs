//! SaslHandshake and SaslAuthenticate where no login is expected. `network::login` has the rest.

use ferry_wire::text;
use kafka_protocol::ResponseError::IllegalSaslState;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use crate::api::{Context, Handler};

impl Handler for SaslHandshakeRequest {
    async fn handle(self, _: &Context) -> SaslHandshakeResponse {
        SaslHandshakeResponse::default().with_error_code(IllegalSaslState.code())
    }
}

impl Handler for SaslAuthenticateRequest {
    async fn handle(self, _: &Context) -> SaslAuthenticateResponse {
        SaslAuthenticateResponse::default()
            .with_error_code(IllegalSaslState.code())
            .with_error_message(Some(text("No login is under way on this connection.")))
    }
}
