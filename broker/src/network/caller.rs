//! What a request's header says of who sent it.

use ferry_wire::fields::Reader;
use ferry_wire::frame::RequestPrefix;
use kafka_protocol::messages::{ApiVersionsRequest, SaslAuthenticateRequest, SaslHandshakeRequest};
use kafka_protocol::protocol::Request;

use crate::config::{BrokerConfig, ListenerKind};
use crate::request::Peer;

/// The client id follows the API key, the version and the correlation id.
const CLIENT_ID_AT: usize = 8;

/// Returns whether it is a request that any connection starts with.
pub(super) fn is_greeting(frame: &[u8]) -> bool {
    const GREETINGS: [i16; 3] =
        [ApiVersionsRequest::KEY, SaslHandshakeRequest::KEY, SaslAuthenticateRequest::KEY];
    RequestPrefix::peek(frame).is_ok_and(|prefix| GREETINGS.contains(&prefix.api_key))
}

/// Returns whether the peer says that it is a node. It is only a claim, so the caller must still
/// check the peer's rights.
pub(super) fn claims_to_be_node(config: &BrokerConfig, peer: &Peer, frame: &[u8]) -> bool {
    if peer.kind == ListenerKind::Controller {
        return true;
    }
    *peer.listener == config.inter_broker_listener && is_brokers_id(client_id(frame))
}

/// Returns the request's client id, which is empty if it has none.
pub(super) fn client_id(frame: &[u8]) -> &str {
    let mut input = Reader::new(frame.get(CLIENT_ID_AT..).unwrap_or_default(), false);
    input.nullable_string().ok().flatten().unwrap_or_default()
}

/// Ferry's brokers are `broker-1`. Kafka's add their thread, as in `broker-1-fetcher-0`.
fn is_brokers_id(client_id: &str) -> bool {
    let number = client_id.strip_prefix("broker-").and_then(|rest| rest.split('-').next());
    number.is_some_and(|it| it.parse::<u32>().is_ok()) || client_id == "AddPartitionsManager"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brokers_are_told_from_clients_with_similar_names() {
        let brokers = ["broker-0", "broker-12-fetcher-0", "broker-3-txn-marker-sender"];
        assert!(brokers.into_iter().all(is_brokers_id));
        assert!(!["", "broker-", "broker-fees", "my-broker-1"].into_iter().any(is_brokers_id));
    }
}
