//! The connections that Ferry's brokers remember. Apache Kafka has no such call.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::clients::{ClientIdentity, DescribeClientsRequest, UseKind};
use ferry_wire::{Timestamp, text};

use super::Round;
use crate::judge::clients::{Cause, Connections, LastUse};
use crate::playbook::Side;
use crate::words;

/// A fetch waits for records, so an open connection that fetched this lately is still at it.
const LONG_POLL: Duration = Duration::from_secs(10);

fn millis(value: i64) -> Duration {
    Duration::from_millis(value.max(0).unsigned_abs())
}

pub async fn look(round: &Round<'_>) -> BTreeMap<ClientIdentity, Connections> {
    let replies = round.ask_all(&DescribeClientsRequest {}).await;
    let watched = round.watched().unwrap_or_default();
    let mut all = BTreeMap::<_, Connections>::new();
    let mut remembered = Duration::MAX;
    let mut failure = None;
    for (address, reply) in replies {
        let reply = reply.and_then(|reply| {
            let message = reply.status.error_message.as_ref().map(text);
            ClientError::check(address, reply.status.error_code, message.as_ref()).map(|()| reply)
        });
        let Ok(reply) = reply.map_err(|error| failure = Some(error)) else { continue };
        remembered = remembered.min(millis(reply.complete_for_ms));
        for client in reply.clients {
            let last_use = |idle_ms: i64, within: Duration| LastUse {
                time: Some(Timestamp(round.now.0.saturating_sub(idle_ms))),
                is_current: millis(idle_ms) <= within,
            };
            let polling =
                if client.open_connections > 0 { watched.max(LONG_POLL) } else { watched };
            let known = all.entry(client.identity).or_default();
            known.open = known.open.saturating_add(client.open_connections);
            known.last.add(last_use(client.idle_ms, polling));
            for it in client.uses {
                let is_poll = matches!(it.kind, UseKind::Fetch | UseKind::Group);
                let made = last_use(it.idle_ms, if is_poll { polling } else { watched });
                known.uses.entry((it.kind, it.name)).or_default().add(made);
            }
        }
    }
    match failure {
        Some(ClientError::Unsupported { .. }) => {
            let remedy = match round.cluster.side {
                Side::Source => "; `migrate clients --source-log` reads them from a broker's log",
                Side::Destination => "",
            };
            let what = "no API shows a consumer that neither joins a group nor commits, or a \
                        producer's client id and host";
            round.gap(Cause::Limit, format!("{what}{remedy}"));
        }
        Some(error) => round.gap(Cause::Failed, format!("connections may be missing: {error}")),
        None if remembered < watched => round.gap(
            Cause::Failed,
            "a broker has restarted or has forgotten connections since the last look",
        ),
        None if round.depth.is_thorough => {
            let since = words::duration(Duration::from_secs(remembered.as_secs().max(1)));
            round.gap(
                Cause::Limit,
                format!("connections that closed more than {since} ago may be missing"),
            );
        }
        None => {}
    }
    all
}
