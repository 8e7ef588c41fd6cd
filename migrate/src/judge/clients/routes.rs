//! Which clients of a forwarded wave use the source directly, and which through the destination.

use std::collections::BTreeSet;

use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::{DirectClient, ForwardedClient};

use super::list::{Detail, Route};

/// What the destination has told apart, by each group's, topic's and transactional id's name.
#[derive(Debug, Default)]
pub struct Routes {
    direct: BTreeSet<(UseKind, String)>,
    moved: BTreeSet<(UseKind, String)>,
}

impl Routes {
    pub fn new(direct: Vec<DirectClient>, moved: Vec<ForwardedClient>) -> Self {
        let direct = direct.into_iter().map(|client| match client {
            DirectClient::Member(member) => (UseKind::Group, member.group),
            DirectClient::Committer(group) => (UseKind::Group, group),
            DirectClient::Producer(write) => (UseKind::Produce, write.topic),
        });
        let moved = moved.into_iter().map(|client| (client.kind, client.name));
        Self { direct: direct.collect(), moved: moved.collect() }
    }

    /// The route of something that the source shows. `is_active` says that it is at work there.
    pub(super) fn of(&self, name: &str, detail: &Detail, is_active: bool) -> Option<Route> {
        let kind = match detail {
            Detail::Group { .. } => UseKind::Group,
            Detail::Writers { .. } => UseKind::Produce,
            Detail::TransactionalId { .. } => UseKind::Transaction,
            Detail::Connection(_) | Detail::Logged(_) => return None,
        };
        let key = (kind, name.to_owned());
        if self.direct.contains(&key) {
            Some(Route::Direct)
        } else if self.moved.contains(&key) {
            Some(Route::Moved)
        } else {
            is_active.then_some(Route::Direct)
        }
    }
}
