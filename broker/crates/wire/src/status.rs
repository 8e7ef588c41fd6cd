//! The outcome that each of Ferry's own calls gives.

use kafka_protocol::ResponseError;

use crate::{ApiError, wire_struct};

wire_struct! {
    /// How a call, or a part of it, ended. The default is success.
    #[derive(Debug, Eq)]
    pub struct Status {
        pub error_code: i16,
        pub error_message: Option<String>,
    }
}

impl Status {
    pub fn result(&self) -> Result<(), ApiError> {
        let Some(kind) = ResponseError::try_from_code(self.error_code) else { return Ok(()) };
        Err(ApiError::new(kind, self.error_message.clone().unwrap_or_default()))
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        Self { error_code: error.code(), error_message: Some(error.message) }
    }
}
