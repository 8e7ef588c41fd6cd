use kafka_protocol::ResponseError;

/// Bytes that are not what they claim to be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("the data ends in the middle of a field")]
    Truncated,
    #[error("malformed data: {0}")]
    Malformed(String),
    #[error("cannot encode the message: {0}")]
    Unencodable(String),
}

impl WireError {
    pub fn malformed(what: impl Into<String>) -> Self {
        Self::Malformed(what.into())
    }
}

/// A refusal as a client sees it: one of Kafka's error codes, with its cause and remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message} ({kind})")]
pub struct ApiError {
    pub kind: ResponseError,
    pub message: String,
}

impl ApiError {
    pub fn new(kind: ResponseError, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn code(&self) -> i16 {
        self.kind.code()
    }
}
