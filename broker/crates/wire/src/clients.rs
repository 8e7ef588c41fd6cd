//! Ferry's call that tells which clients have used a broker.

use crate::message::coded;
use crate::mirror::Status;
use crate::{wire_api, wire_struct};

wire_api!(12892, DescribeClientsRequest => DescribeClientsResponse);

coded! { unknown = 0;
    /// What a client did with a topic, a group or a transactional id.
    UseKind {
        Fetch = 1 "FETCH",
        Produce = 2 "PRODUCE",
        /// It sent records for the topic, and the broker stored none of them.
        RefusedProduce = 3 "REFUSED_PRODUCE",
        /// It joined the group, kept its place there, or committed for it.
        Group = 4 "GROUP",
        Transaction = 5 "TRANSACTION",
    }
}

wire_struct! {
    /// It goes to every broker, and each answers for its own connections.
    #[derive(Debug)]
    pub struct DescribeClientsRequest {}

    /// It gives ages in place of times, so that no two clocks need to agree.
    #[derive(Debug)]
    pub struct DescribeClientsResponse {
        pub status: Status,
        /// Nothing is missing from this many milliseconds. What came before is lost, because the
        /// broker started then, or had to forget it to make room.
        pub complete_for_ms: i64,
        pub clients: Vec<DescribedClient>,
    }

    /// All connections, open or closed, that have the same identity.
    #[derive(Debug)]
    pub struct DescribedClient {
        pub identity: ClientIdentity,
        pub open_connections: i32,
        /// The time since its last request.
        pub idle_ms: i64,
        pub uses: Vec<ClientUse>,
    }

    #[derive(Debug, Eq, PartialOrd, Ord, Hash)]
    pub struct ClientIdentity {
        pub client_id: String,
        pub host: String,
        pub principal: String,
        /// This and the version are empty for a client that does not tell them (KIP-511).
        pub software_name: String,
        pub software_version: String,
    }

    #[derive(Debug)]
    pub struct ClientUse {
        pub kind: UseKind,
        pub name: String,
        /// The time since the last such use.
        pub idle_ms: i64,
    }
}
