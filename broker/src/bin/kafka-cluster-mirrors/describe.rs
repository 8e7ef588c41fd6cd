//! The output of `--describe` and `--list`.

use std::collections::HashSet;

use anyhow::Result;
use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::ForwardedClient;
use ferry_wire::mirror::{
    ForwardingState, MirrorDescription, MirrorListing, MirrorState, MirroredPartition,
};
use serde::Serialize;

use crate::{synchronous, warn};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    mirror: &'a str,
    topic: &'a str,
    partition: i32,
    source_offset: i64,
    destination_offset: i64,
    lag: i64,
    state: String,
    forwarded: bool,
    synchronous: bool,
    retry_attempt: i32,
    error_message: Option<&'a str>,
}

/// Every partition, with the names of its mirror and topic.
pub(crate) fn partitions(
    mirrors: &[MirrorDescription],
) -> impl Iterator<Item = (&str, &str, &MirroredPartition)> {
    mirrors.iter().flat_map(|mirror| {
        mirror.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|each| (mirror.name.as_str(), topic.name.as_str(), each))
        })
    })
}

/// The rows are the result. Errors and losses go to stderr, so that they break no script.
pub(crate) fn describe(
    mirrors: &[MirrorDescription],
    clients: &[ForwardedClient],
    only_failed: bool,
    json: bool,
) -> Result<String> {
    let shown = || {
        partitions(mirrors).filter(|(_, _, each)| !only_failed || each.state == MirrorState::Failed)
    };
    for mirror in mirrors {
        let errors = mirror.refresh_errors.iter();
        warn(&errors.map(|error| format!("mirror {}: {error}", mirror.name)).collect::<Vec<_>>());
    }
    warn(&shown().flat_map(|(_, topic, each)| notes(topic, each)).collect::<Vec<_>>());
    let topics = mirrors.iter().flat_map(|mirror| &mirror.topics);
    let forwarded = topics.filter(|topic| topic.forwarding == ForwardingState::Forwarded);
    let forwarded = Vec::from_iter(forwarded.map(|topic| topic.name.as_str()));
    let names = HashSet::<_>::from_iter(&forwarded);
    let rows = shown().map(|(mirror, topic, each)| Row {
        mirror,
        topic,
        partition: each.partition,
        source_offset: each.source_offset.0,
        destination_offset: each.destination_offset.0,
        lag: each.lag().unwrap_or(-1),
        state: each.state.to_string(),
        forwarded: names.contains(&topic),
        synchronous: each.synchronous_since.if_set().is_some()
            && !matches!(each.state, MirrorState::Stopping | MirrorState::Stopped),
        retry_attempt: each.retry_attempt,
        error_message: each.error_message.as_deref(),
    });
    if json {
        return Ok(serde_json::to_string_pretty(&rows.collect::<Vec<_>>())? + "\n");
    }
    let number = |value: i64| if value < 0 { "-".into() } else { value.to_string() };
    let mut header =
        vec!["MIRROR", "TOPIC", "PARTITION", "SOURCE-OFFSET", "DESTINATION-OFFSET", "LAG", "STATE"];
    let has_sync_mode = mirrors.iter().flat_map(|it| &it.topics).any(synchronous::is_in_sync_mode);
    header.extend(has_sync_mode.then_some("SYNCHRONOUS"));
    header.extend(only_failed.then_some(["RETRY-ATTEMPT", "ERROR"]).into_iter().flatten());
    let cells = rows.map(|row| {
        let mut cells = vec![row.mirror.into(), row.topic.into(), row.partition.to_string()];
        cells.extend([row.source_offset, row.destination_offset, row.lag].map(number));
        let error = row.error_message.unwrap_or_default().into();
        cells.push(row.state);
        cells.extend(has_sync_mode.then(|| if row.synchronous { "yes" } else { "no" }.into()));
        cells.extend([row.retry_attempt.to_string(), error]);
        cells
    });
    if !only_failed && shown().any(|(_, _, each)| each.state == MirrorState::Failed) {
        warn(&["some partitions have FAILED; add --failed to see why".into()]);
    }
    let mut text = table(&header, cells);
    if !only_failed {
        text += &synchronous::commits(mirrors);
    }
    if !only_failed && !forwarded.is_empty() {
        text += &format!("\nForwarded: {}\n{}", forwarded.join(", "), client_table(clients));
    }
    let back = Vec::from_iter(mirrors.iter().flat_map(|mirror| &mirror.mirrored_back));
    if !only_failed && !back.is_empty() {
        let cells = back.iter().map(|it| {
            let offsets = [it.source_offset.0, it.destination_offset.0, it.lag().unwrap_or(-1)];
            let names = [it.topic.clone(), it.partition.to_string()].into_iter();
            names
                .chain(offsets.map(number))
                .chain([it.error_message.clone().unwrap_or_default()])
                .collect()
        });
        let header = ["TOPIC", "PARTITION", "SOURCE-OFFSET", "DESTINATION-OFFSET", "LAG", "ERROR"];
        text += &format!("\nMirrored back to the source:\n{}", table(&header, cells));
    }
    Ok(text)
}

fn client_table(clients: &[ForwardedClient]) -> String {
    let cells = clients.iter().map(|ForwardedClient { kind, name, client_id, host, principal }| {
        let kind = match kind {
            UseKind::Group => "group",
            UseKind::Transaction => "transactional-id",
            _ => "topic",
        };
        // Clients choose these names, so no control character of theirs reaches the terminal.
        [client_id, host, principal, kind, name].map(|it| it.escape_debug().to_string()).into()
    });
    table(&["CLIENT-ID", "HOST", "PRINCIPAL", "USES", "NAME"], cells)
}

/// All the ways in which a partition is not simply what the source has had.
pub(crate) fn notes(topic: &str, partition: &MirroredPartition) -> Vec<String> {
    let lost = (partition.lost_ranges.iter())
        .map(|range| format!("the source deleted offsets {range} before they were copied"));
    let cut = partition.truncated_ranges.iter().map(|range| {
        format!("{} offset(s), {range}, were cut here to match the source", range.end - range.start)
    });
    let converted = (partition.converted_batches > 0)
        .then(|| "messages from before Kafka 0.11 were converted to today's format".into());
    let tombstones = partition.may_miss_tombstones.then(|| {
        "the copy may miss tombstones: its keys have not been found equal to the source's".into()
    });
    let all = lost.chain(cut).chain(converted).chain(tombstones);
    all.map(|note| format!("{topic}-{}: {note}", partition.partition)).collect()
}

pub(crate) fn list(mirrors: &[MirrorListing]) -> String {
    let cells = mirrors.iter().map(|mirror| {
        vec![
            mirror.name.clone(),
            mirror.topic_count.to_string(),
            mirror.stopped_topic_count.to_string(),
            mirror.source_cluster_id.clone().unwrap_or_else(|| "-".into()),
            mirror.source_bootstrap.clone(),
        ]
    });
    table(&["MIRROR", "TOPICS", "STOPPED", "CLUSTER-ID", "BOOTSTRAP-SERVER"], cells)
}

/// Cells past the header's are left out.
fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let header_row = header.iter().map(ToString::to_string).collect();
    let rows: Vec<Vec<String>> = std::iter::once(header_row).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
