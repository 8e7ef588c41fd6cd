use std::fmt::Display;
use std::time::Duration;

use ferry_wire::mirror::Status;
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

/// Each message is complete by itself: it names the address or the subject, and what to do.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    #[error(
        "cannot connect to {address}: {cause}; check that the broker is running, and that this \
         address (from the bootstrap servers or the broker's advertised.listeners) is reachable \
         from here"
    )]
    Unreachable { address: String, cause: String },
    #[error("lost the connection to {address}: {cause}; the broker's log may say why")]
    Disconnected { address: String, cause: String },
    #[error(
        "{address} did not answer within {waited:.1?}; check the broker's health, or raise \
         request.timeout.ms and default.api.timeout.ms"
    )]
    TimedOut { address: String, waited: Duration },
    #[error("cannot talk to {address}: {cause}")]
    Protocol { address: String, cause: String },
    /// TLS or the login failed in a way that only other settings can mend.
    #[error("no secure connection to {address}: {cause}")]
    Rejected { address: String, cause: String },
    #[error("{address} does not support {api}; {remedy}")]
    Unsupported { address: String, api: String, remedy: &'static str },
    /// The cluster answered with one of Kafka's error codes.
    #[error("{subject}: {message} ({kind})")]
    Refused { subject: String, kind: ResponseError, message: String },
}

impl ClientError {
    /// Whether the same call may succeed later with nothing changed.
    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::Disconnected { .. } | Self::TimedOut { .. } => true,
            Self::Protocol { .. } | Self::Rejected { .. } | Self::Unsupported { .. } => false,
            Self::Refused { kind, .. } => {
                kind.is_retriable() || *kind == ResponseError::BrokerNotAvailable
            }
        }
    }

    /// The broker's error code, if it gave one.
    pub fn kind(&self) -> Option<ResponseError> {
        match self {
            Self::Refused { kind, .. } => Some(*kind),
            _ => None,
        }
    }

    /// Turns a reply's error code, and its message if it has one, into a result.
    pub fn check(subject: impl Display, code: i16, message: Option<&StrBytes>) -> Result<(), Self> {
        let Some(kind) = ResponseError::try_from_code(code) else { return Ok(()) };
        let message = message.map(StrBytes::as_str).filter(|message| !message.is_empty());
        Err(Self::refused_with(subject, kind, message.unwrap_or(explain(kind))))
    }

    /// Does what [`Self::check`] does, for Ferry's own calls.
    pub(crate) fn check_status(subject: impl Display, status: &Status) -> Result<(), Self> {
        Self::check(subject, status.error_code, status.error_message.as_ref().map(text).as_ref())
    }

    /// An error code as a broker would give it, with its usual explanation.
    pub fn refused(subject: impl Display, kind: ResponseError) -> Self {
        Self::refused_with(subject, kind, explain(kind))
    }

    pub fn refused_with(subject: impl Display, kind: ResponseError, message: &str) -> Self {
        Self::Refused { subject: subject.to_string(), kind, message: message.to_owned() }
    }

    pub(crate) fn rejected(address: &str, cause: impl Display) -> Self {
        Self::Rejected { address: address.to_owned(), cause: cause.to_string() }
    }

    /// Adds a likely reason to a broker's hanging up.
    pub(crate) fn hinting(self, hint: &str) -> Self {
        match self {
            Self::Disconnected { address, cause } => {
                Self::Disconnected { address, cause: format!("{cause}; {hint}") }
            }
            other => other,
        }
    }

    pub(crate) fn protocol(address: &str, cause: impl Display) -> Self {
        Self::Protocol { address: address.to_owned(), cause: cause.to_string() }
    }
}

/// Most replies carry a code and no words.
fn explain(kind: ResponseError) -> &'static str {
    use ResponseError::*;
    match kind {
        UnknownTopicOrPartition | UnknownTopicId => "the cluster has no such topic or partition",
        LeaderNotAvailable | NotLeaderOrFollower | ReplicaNotAvailable | OffsetNotAvailable => {
            "no leader is serving it; check that its brokers are running"
        }
        CoordinatorNotAvailable | NotCoordinator | CoordinatorLoadInProgress => {
            "no coordinator is ready; check that every partition of __consumer_offsets has a leader"
        }
        BrokerNotAvailable => "the broker is not in the cluster; check that it is running",
        TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed => {
            "access is denied; grant it to this client's principal"
        }
        UnknownMemberId | RebalanceInProgress | IllegalGeneration | StaleMemberEpoch => {
            "the group has members; stop its consumers first"
        }
        UnstableOffsetCommit => "an open transaction holds offsets of it; wait for that to end",
        OffsetOutOfRange => "the offset is outside the log",
        TopicAlreadyExists => "it exists already",
        _ => "the broker refused; its log may say why",
    }
}
