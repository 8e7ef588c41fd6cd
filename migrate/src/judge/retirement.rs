//! Whether the old cluster is still needed.

use std::time::Duration;

use ferry_wire::Timestamp;

use super::Account;
use super::clients::{Client, Detail};
use crate::finding::Finding;
use crate::journal::{History, Outcome, Positions};
use crate::words::{self, some_of};

pub fn still_in_use(client: &Client, now: Timestamp) -> Option<Finding> {
    let topic = client.topics.first()?;
    let finding = match &client.detail {
        Detail::Group { members, .. } if members.is_empty() => {
            Finding::of_topic(topic, "still committing on the source").in_group(&client.name)
        }
        Detail::Group { members, .. } => {
            let members = some_of(members.iter().map(|it| it.describe()));
            let what = format!("still consumed on the source, by {members}");
            Finding::of_topic(topic, what).in_group(&client.name)
        }
        // Only its group puts it in this wave, and the group speaks for itself.
        Detail::Connection(it)
            if it.reads.is_empty() && it.writes.is_empty() && it.refused.is_empty() =>
        {
            return None;
        }
        _ => {
            Finding::of_topic(topic, format!("still used on the source: {}", client.describe(now)))
        }
    };
    Some(finding)
}

pub fn has_unnamed_reads(client: &Client) -> bool {
    matches!(&client.detail, Detail::Logged(it) if it.last_unnamed_read.is_some())
}

/// The destination's positions in each topic when it was promoted, by this wave or else by any.
pub fn positions_at_stops(history: &History, wave: Option<&String>) -> Option<Positions> {
    let parts = history.parts_in(wave);
    let mut all = None;
    for stop in parts.filter_map(|(_, cutover)| cutover.promotion()) {
        let all = all.get_or_insert_with(Positions::new);
        for (group, positions) in &stop.destination_positions {
            let cut = positions.iter().filter(|(partition, _)| stop.cuts.contains_key(partition));
            all.entry(group.clone())
                .or_default()
                .0
                .extend(cut.map(|(partition, it)| (partition.clone(), *it)));
        }
    }
    all
}

pub fn quiet_claim(time: Duration) -> String {
    format!("no client was seen at work on the source for {}", words::duration(time))
}

/// What may be said of a source that was quiet for this long, by an account with nothing open.
pub fn retirement_claim(account: &Account, quiet_for: Duration) -> Outcome {
    let quiet = quiet_claim(quiet_for);
    match account.left_behind() {
        None => Outcome::proof(format!("{quiet}; the old cluster can go")),
        Some(left) => {
            Outcome::proof(quiet).warnings(vec![format!("keep the old cluster, for {left}")])
        }
    }
}
