use std::fmt;

use bytes::Bytes;

use crate::message::coded;
use crate::mirror::Status;
use crate::{wire_api, wire_struct};

coded! {
    unknown = 0;

    ScramMechanism {
        Sha256 = 1 "SCRAM-SHA-256",
        Sha512 = 2 "SCRAM-SHA-512",
    }
}

impl ScramMechanism {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name() == name)
    }
}

impl ScramCredential {
    /// The counts of iterations that Ferry works with. Through ZooKeeper, Kafka stored any count from
    /// the lowest on. Beyond the highest, a server could keep a client hashing.
    pub const ITERATIONS: std::ops::RangeInclusive<i32> = 4096..=1_000_000;
    /// Kafka's admin call refuses more than these.
    pub const MAX_NEW_ITERATIONS: i32 = 16384;
}

wire_api!(12890, ImportScramCredentialsRequest => ImportScramCredentialsResponse);

wire_struct! {
    /// What a server keeps to check a password. Its fields are in the order of Kafka's
    /// `UserScramCredentialRecord`.
    #[derive(Eq)]
    pub struct ScramCredential {
        pub user: String,
        pub mechanism: ScramMechanism,
        pub salt: Bytes,
        pub stored_key: Bytes,
        pub server_key: Bytes,
        pub iterations: i32,
    }

    /// Stores another cluster's verifiers, so that users keep their passwords. Kafka's own call
    /// takes a salted password, which cannot be had from a verifier. Stores all or none.
    #[derive(Debug)]
    pub struct ImportScramCredentialsRequest {
        pub credentials: Vec<ScramCredential>,
        /// Otherwise a user who has another credential for the mechanism keeps it.
        pub replace: bool,
        pub validate_only: bool,
    }

    #[derive(Debug)]
    pub struct ImportScramCredentialsResponse {
        pub status: Status,
        /// For each credential, whether the user had a different one for that mechanism.
        pub differed: Vec<bool>,
    }
}

/// The keys allow guessing the password offline.
impl fmt::Debug for ScramCredential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} credential of {}", self.mechanism, self.user)
    }
}
