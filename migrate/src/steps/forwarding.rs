//! `forward_clients` and `wait_for_clients`, and how a rollback ends the forwarding.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::TopicPartition;
use ferry_wire::forwarding::{
    DirectClient, Elections, ForwardMirrorRequest, ForwardMirrorResponse, UnforwardMirrorRequest,
};
use ferry_wire::mirror::ForwardingState;
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

use super::settle;
use super::wait::Watch;
use crate::clusters::{Migration, Reach, applications};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, Journal, Outcome};
use crate::judge::{Mirror, Occasion};
use crate::playbook::Playbook;
use crate::words::{self, count, some_of};

/// Each look asks every broker, and the source about all its groups.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A client that has just been stopped may not have closed its connections yet.
const LEAVING_TIME: Duration = Duration::from_secs(3);

pub async fn forward_clients(
    migration: &Migration<'_>,
    journal: &mut Journal,
    timeout: Duration,
) -> Result<Outcome> {
    // Applications are about to depend on the copy, with its configs, ACLs and users.
    let account = settle(migration, journal, Occasion::Pause, migration.playbook.patience).await?;
    account.require_closed("it is not safe to move applications")?;
    let elections = elections(migration).await?;
    let mut watch = Watch::new(migration, timeout);
    loop {
        let progress = watch.progress().await?;
        let mut obstacles = progress.not_copying();
        if obstacles.is_empty() {
            let reply = forward(migration, &progress.mirror, &elections).await?;
            if reply.obstacles.is_empty() {
                journal.record(Entry::Forwarded)?;
                return Ok(Outcome::new(format!(
                    "the applications of {} can now use either cluster; the source stays the truth",
                    count(reply.topics.len(), "topic")
                )));
            }
            obstacles.extend(reply.obstacles.iter().map(Finding::new));
            sleep(LOOK_INTERVAL).await;
        }
        if !watch.pause(&progress, &obstacles).await {
            return Err(watch.timed_out("the forwarding to begin", &progress, obstacles));
        }
    }
}

/// Sorts the groups that elect a leader by whether they go with this wave.
pub(super) async fn elections(migration: &Migration<'_>) -> Result<Elections> {
    let (own, whole) = (migration.playbook.wave.as_deref(), migration.whole);
    // The source forgets a group soon after its last member has left for the destination.
    let (found, moved) = tokio::try_join!(
        applications::find_electing(&migration.source),
        applications::electing_groups(&migration.destination)
    )?;
    if !whole.ignores(Code::Torn.name()) {
        found.require_owners(whole)?;
    }
    let mut elections = Elections::default();
    for group in BTreeSet::from_iter(found.electing.keys().chain(moved.keys())) {
        match found.owner_of(group, whole) {
            Some(wave) if wave == own => elections.own.push(group.clone()),
            Some(_) => elections.others.push(group.clone()),
            None => {}
        }
    }
    Ok(elections)
}

pub(super) async fn forward(
    migration: &Migration<'_>,
    mirror: &Mirror,
    elections: &Elections,
) -> Result<ForwardMirrorResponse> {
    let Playbook { name, topics, .. } = migration.playbook;
    let request = ForwardMirrorRequest {
        mirror: name.clone(),
        topics: Some(mirror.names()),
        later_include: topics.include.to_string(),
        later_exclude: migration.playbook.left_to_others(),
        elections: elections.clone(),
    };
    let reply = migration.destination.patient().forward_mirror(&request).await;
    reply.map_err(|error| refusal(migration, error))
}

/// The brokers' refusals name their own remedies.
pub(super) fn refusal(migration: &Migration<'_>, error: ClientError) -> Failure {
    match error.kind() {
        Some(ResponseError::InvalidRequest) => Failure::found(error),
        _ => migration.destination.failure(error),
    }
}

pub async fn wait_for_clients(
    migration: &Migration<'_>,
    journal: &Journal,
    quiet_for: Duration,
    timeout: Duration,
) -> Result<Outcome> {
    if journal.history().stop().is_some() {
        return Ok(Outcome::new("the brokers have switched already"));
    }
    let elections = elections(migration).await?;
    let mut watch = Watch::new(migration, timeout).naming_clients();
    let (mut earlier, mut quiet_since, mut last_seen) = (None, Instant::now(), Vec::new());
    loop {
        let progress = watch.progress().await?;
        let looked_at = Instant::now();
        let now = migration
            .destination
            .forwarding(
                migration.playbook,
                Some(progress.mirror.names()),
                Reach::DirectClients(&elections),
            )
            .await?;
        let has_new_topics = now.topics.iter().any(|it| it.state != ForwardingState::Forwarded);
        if has_new_topics {
            forward(migration, &progress.mirror, &elections).await?;
        }
        let direct = now.direct_use.since(earlier.as_ref().unwrap_or(&now.direct_use));
        if !direct.is_empty() || earlier.is_none() || has_new_topics {
            quiet_since = Instant::now();
        }
        if !direct.is_empty() {
            // A slow client is missing from most single looks.
            last_seen.retain(|(client, at): &(_, Instant)| {
                at.elapsed() < quiet_for && !direct.iter().any(|it| is_same(it, client))
            });
            last_seen.extend(direct.into_iter().map(|client| (client, Instant::now())));
        } else if earlier.is_some() && looked_at.saturating_duration_since(quiet_since) >= quiet_for
        {
            let moved = now.clients.iter().map(|it| (&it.client_id, &it.host));
            return Ok(Outcome::new(format!(
                "no direct write, member or commit on the source for {}; {} forwarded",
                words::duration(quiet_for),
                count(BTreeSet::from_iter(moved).len(), "client")
            )));
        }
        earlier = Some(now.direct_use);
        let recent = last_seen.iter().filter(|(_, at)| at.elapsed() < quiet_for + LOOK_INTERVAL);
        let mut obstacles = Vec::from_iter(recent.map(|(client, _)| finding(client)));
        if obstacles.is_empty() {
            let message = format!("{} must pass with no direct client", words::duration(quiet_for));
            obstacles.push(Finding::new(message));
        }
        if !watch.pause(&progress, &obstacles).await {
            let obstacles = watch.named(obstacles).await;
            return Err(watch
                .timed_out("every client to leave the source", &progress, obstacles)
                .remedy("Restart those clients against the destination, or raise `timeout`."));
        }
        sleep(LOOK_INTERVAL.min(quiet_for)).await;
    }
}

fn is_same(one: &DirectClient, other: &DirectClient) -> bool {
    match (one, other) {
        (DirectClient::Producer(one), DirectClient::Producer(other)) => {
            (&one.topic, one.partition) == (&other.topic, other.partition)
        }
        _ => one == other,
    }
}

fn finding(client: &DirectClient) -> Finding {
    let message = client.to_string();
    match client {
        DirectClient::Member(member) => Finding { message, ..Finding::of_group(&member.group, "") },
        DirectClient::Committer(group) => Finding { message, ..Finding::of_group(group, "") },
        DirectClient::Producer(write) => Finding::at(
            &TopicPartition::new(write.topic.as_str(), write.partition),
            write.end,
            "the source is still being written",
        ),
    }
}

/// Turns a wave's forwarding off, unless a client depends on it. The next run turns it on again.
pub async fn unforward(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    let mirror = migration.mirror_if_any().await?.filter(|it| !it.partitions.is_empty());
    if let Some(mirror) = mirror {
        let request = UnforwardMirrorRequest {
            mirror: migration.playbook.name.clone(),
            topics: Some(mirror.names()),
            force: false,
        };
        let deadline = Instant::now() + LEAVING_TIME;
        let ended = loop {
            let reply = migration.destination.patient().unforward_mirror(&request).await;
            let reply = reply.map_err(|error| refusal(migration, error))?;
            if reply.obstacles.is_empty() {
                break reply.topics;
            }
            if Instant::now() > deadline {
                return Err(Failure::found("the forwarding stays on, since clients depend on it")
                    .findings(reply.obstacles.iter().map(Finding::new).collect())
                    .remedy("Restart them against the source, which has all that they wrote to these topics. \
                         One that also uses a wave that has moved must stay: stop it for the rollback."));
            }
            sleep(LOOK_INTERVAL / 4).await;
        };
        let ended = some_of(ended.iter().filter(|it| it.changed).map(|it| &it.name));
        if !ended.is_empty() {
            migration.reporter.note(format!("turned the forwarding off for {ended}"));
        }
    }
    let cutover = journal.history().cutover();
    if cutover.is_forwarded {
        let finished = &cutover.progress.finished;
        let to = finished.iter().position(|it| it.step == "forward_clients");
        journal.record(Entry::WaveRewound { to: to.unwrap_or(finished.len()) })?;
        journal.record(Entry::Unforwarded)?;
    }
    Ok(())
}
