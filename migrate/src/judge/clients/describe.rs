//! Clients in words.

use std::time::Duration;

use ferry_client::GroupMember;
use ferry_wire::Timestamp;

use super::list::{Caller, Client, Detail, Member, Producer, Route};
use crate::words::{self, count, number, some_of};

const MAX_NAME_CHARS: usize = 120;

/// A name that a user chose. It is quoted, with escapes, unless it is plainly one word.
pub fn name(text: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "._-:/@=+#".contains(c);
    let shown: String = text.chars().take(MAX_NAME_CHARS).collect();
    let rest = if shown.len() < text.len() { "..." } else { "" };
    if !shown.is_empty() && shown.chars().all(is_plain) {
        return format!("{shown}{rest}");
    }
    format!("{shown:?}{rest}")
}

fn names(all: &[String]) -> String {
    some_of(all.iter().map(|it| name(it)))
}

pub fn ago(then: Timestamp, now: Timestamp) -> String {
    let age = match now.since(then).as_secs() {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..172_800 => words::duration(Duration::from_secs(seconds / 60 * 60)),
        seconds => count(seconds / 86_400, "day"),
    };
    format!("{age} ago")
}

pub fn rate(per_second: f64) -> String {
    if per_second < 9.95 {
        return format!("{per_second:.1} records/s");
    }
    format!("{} records/s", number(per_second.round() as u64))
}

impl Member {
    pub fn describe(&self) -> String {
        format!("{} at {}", name(&self.client_id), name(&self.host))
    }
}

impl Producer {
    pub fn describe(&self, now: Timestamp) -> String {
        let who =
            self.producer_id.map_or("a producer with no id".into(), |id| format!("producer {id}"));
        let id = self.transactional_id.as_ref().map(|id| format!("transactional id {}", name(id)));
        let idle = self.last_active.filter(|_| !self.active).map(|then| ago(then, now));
        let facts: Vec<_> = id.into_iter().chain(self.per_second.map(rate)).chain(idle).collect();
        if facts.is_empty() { who } else { format!("{who} ({})", facts.join(", ")) }
    }
}

impl Caller {
    fn describe(&self, client_id: Option<&str>) -> String {
        let who = match client_id {
            Some("") => "a client with no id".into(),
            Some(id) => format!("client {}", name(id)),
            None => "a client".into(),
        };
        let software = self.software.iter().chain(&self.version).map(|it| name(it));
        let software = Some(software.collect::<Vec<_>>().join(" ")).filter(|it| !it.is_empty());
        let about: Vec<_> = [name(&self.principal)].into_iter().chain(software).collect();
        let uses = [
            ("reads", &self.reads),
            ("writes", &self.writes),
            ("is refused on", &self.refused),
            ("group", &self.groups),
            ("transactional id", &self.transactional_ids),
        ];
        let uses = uses.iter().filter(|it| !it.1.is_empty());
        let uses: Vec<_> = uses.map(|(verb, all)| format!("{verb} {}", names(all))).collect();
        let uses = if uses.is_empty() { "no topic known".into() } else { uses.join("; ") };
        format!("{who} at {} ({}): {uses}", name(&self.host), about.join(", "))
    }
}

impl Client {
    pub fn describe(&self, now: Timestamp) -> String {
        let route = match self.route {
            Some(Route::Direct) => " [direct]",
            Some(Route::Moved) => " [moved]",
            None => "",
        };
        self.activity(now) + route
    }

    fn activity(&self, now: Timestamp) -> String {
        let on = if self.topics.is_empty() {
            String::new()
        } else {
            format!(" on {}", names(&self.topics))
        };
        let last = |what: &str| match self.last_active {
            Some(then) => format!("last {what} {}", ago(then, now)),
            None => format!("time of the last {what} unknown"),
        };
        match &self.detail {
            Detail::Group { lag, members, .. } => {
                let with_lag = |it: &Member| match it.lag.filter(|_| members.len() > 1) {
                    Some(lag) => format!("{} (lag {})", it.describe(), number(lag)),
                    None => it.describe(),
                };
                let who = match members.len() {
                    0 if self.active => "commits without members".to_owned(),
                    0 => format!("no members, {}", last("commit")),
                    size => format!(
                        "{}: {}",
                        count(size, "member"),
                        some_of(members.iter().map(with_lag))
                    ),
                };
                let lag = lag.map(|lag| format!("lag {}, ", number(lag))).unwrap_or_default();
                format!("group {}{on}: {lag}{who}", name(&self.name))
            }
            Detail::Writers { per_second, emptied, producers } => {
                let pace = match per_second.filter(|_| self.active) {
                    Some(per_second) => rate(per_second),
                    None if *emptied && self.last_active.is_none() => {
                        "all its records have expired".into()
                    }
                    None => last("write"),
                };
                let by = some_of(producers.iter().map(|it| it.describe(now)));
                let by = if by.is_empty() { by } else { format!(", by {by}") };
                format!("writers of {}: {pace}{by}", self.name)
            }
            Detail::TransactionalId { producer_id, open } => {
                let state = if *open { "a transaction is open".into() } else { last("use") };
                format!(
                    "transactional id {}{on}: producer {producer_id}, {state}",
                    name(&self.name)
                )
            }
            Detail::Connection(caller) => {
                let state = match caller.open_connections {
                    Some(0) => format!("; disconnected, {}", last("use")),
                    _ if self.active => String::new(),
                    _ => format!("; {}", last("use")),
                };
                format!("{}{state}", caller.describe(Some(&self.name)))
            }
            Detail::Logged(it) => {
                let caller = it.caller.describe(it.has_client_id.then_some(&*self.name));
                let last = it.last_line.as_ref().map(|time| format!("; last at {time}"));
                let unnamed = it.last_unnamed_read.iter();
                let unnamed = unnamed.map(|_| {
                    "; it has read since before the log began, which may lack its topics".to_owned()
                });
                let old = (!it.too_old.is_empty())
                    .then(|| format!("; TOO OLD for Kafka 4: it sends {}", it.too_old.join(", ")));
                format!("in the log, {caller}{}", String::from_iter(unnamed.chain(last).chain(old)))
            }
        }
    }
}

/// A group's member by its client id and host.
pub fn member_at_host(member: &GroupMember) -> String {
    format!("{} at {}", name(&member.client_id), member.client_host.trim_start_matches('/'))
}
