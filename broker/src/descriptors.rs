//! How the process's file descriptors are shared out, so that no use can take another's.

use rustix::process::{Resource, getrlimit};

/// More open log files than this gain nothing.
const MAX_LOG_FILES: usize = 100_000;
/// Up to this limit, forwarding takes nothing from clients and log files.
const MODEST_LIMIT: usize = 4096;
/// Linux's usual ceiling, for a process that has no limit.
const UNLIMITED: u64 = 1 << 20;

/// What the shares leave is for the node's own connections to peers and mirrors' sources, for the
/// metadata log, and for files that are open only for a moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Descriptors {
    pub log_files: usize,
    pub clients: usize,
    /// Connections from the cluster's other nodes. Past this they take the places of clients.
    pub nodes: usize,
    /// Connections that have found no place, and have yet to say who they are, on all listeners.
    pub newcomers: usize,
    pub metrics: usize,
    /// Connections to one other node that are opened on behalf of clients.
    pub calls: usize,
    /// Connections to a mirror's source that are opened on behalf of clients.
    pub forwarded: usize,
}

impl Descriptors {
    pub fn of_this_process() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(UNLIMITED);
        Self::within(usize::try_from(limit).unwrap_or(usize::MAX))
    }

    fn within(limit: usize) -> Self {
        let reserved = (limit / 2).min(256 + limit / 16);
        // A moved client needs a connection to each broker of the source that it uses.
        let forwarded = limit.saturating_sub(MODEST_LIMIT) / 4;
        let log_files = ((limit - reserved - forwarded) / 2).min(MAX_LOG_FILES);
        Self {
            log_files,
            clients: limit - reserved - forwarded - log_files,
            nodes: reserved / 4,
            newcomers: reserved / 8,
            metrics: (reserved / 24).clamp(2, 64),
            calls: (reserved / 24).clamp(2, 4096),
            forwarded: forwarded + reserved / 4,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_leave_room_for_the_node_itself() {
        for limit in [128, 256, 400, 1024, 4096, 100_000, 1 << 20, 1 << 30] {
            let Descriptors { log_files, clients, nodes, newcomers, metrics, .. } =
                Descriptors::within(limit);
            let left = limit - log_files - clients - nodes - newcomers - metrics;
            assert!(left >= (limit / 4).min(160) && clients >= limit / 4, "{limit} leaves {left}");
        }
    }

    #[test]
    fn the_shares_are_as_the_manual_says() {
        let shares = [400, 1024, 100_000].map(Descriptors::within);
        assert_eq!(shares.map(|it| it.clients), [100, 352, 34_759]);
        assert_eq!(shares.map(|it| it.log_files), [100, 352, 34_759]);
        assert_eq!(shares.map(|it| it.forwarded), [50, 80, 25_602]);
    }
}
