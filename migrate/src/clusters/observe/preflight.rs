//! Gathers the facts of a preflight.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use ferry_client::{
    ClientError, ConfigResource, Configs, Connection, GroupDescription, Isolation, Metadata,
};
use ferry_mirror::fence::{FenceError, denied_writes, try_denial};
use ferry_mirror::has_old_format;
use ferry_wire::TopicPartition;
use ferry_wire::batch::batches;
use ferry_wire::mirror::{CreateMirrorRequest, MirrorSetting};
use ferry_wire::security::AclFilter;
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{FetchRequest, MetadataRequest};

use super::progress::transactions;
use crate::clusters::cluster::{Cluster, is_denied};
use crate::clusters::migration::Migration;
use crate::clusters::zookeeper::ZooKeeper;
use crate::clusters::{applications, fence};
use crate::failure::Result;
use crate::journal::{Bounds, ByPartition, History};
use crate::judge::preflight::{
    self, Access, Acls, Applications, BatchTraits, Contents, Examination, Passage, PreflightFacts,
    Refusal, Settings,
};
use crate::judge::{Aspects, Focus, Occasion, Topics, is_application_topic, partitions_of};
use crate::playbook::{Action, Playbook, Step, Wave, mirror_settings};

const SAMPLES_AT_ONCE: usize = 16;
const PROBES_AT_ONCE: usize = 32;

/// Users and quotas have yet to be copied.
const GUARDED: Aspects = Aspects { identity: false, ..Aspects::ALL };

const TRIAL_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether the source may be given an ACL for a moment, to see what it does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Probing {
    Allowed,
    Forbidden,
}

impl Migration<'_> {
    /// Measures both clusters, and judges what would go wrong.
    pub async fn examine(&self, history: &History, probing: Probing) -> Result<Examination> {
        Ok(preflight::examine(&gather(self, history, probing).await?))
    }
}

async fn gather<'a>(
    migration: &'a Migration<'a>,
    history: &'a History,
    probing: Probing,
) -> Result<PreflightFacts<'a>> {
    let (source, destination, mut topics, source_disks, mirror) = tokio::try_join!(
        migration.source.metadata(),
        migration.destination.metadata(),
        migration.selected_topics(),
        migration.source.disks(),
        migration.mirror_if_any(),
    )?;
    let promotions = history.cutovers().filter_map(|cutover| cutover.promotion());
    let cuts = promotions.flat_map(|stop| stop.cuts.keys());
    let moved: BTreeSet<_> = cuts.map(|partition| partition.topic.to_string()).collect();
    topics.retain(|topic, _| !moved.contains(topic));

    let mirror = mirror.unwrap_or_default();
    let stopped: BTreeSet<_> = mirror.stopped_topics.iter().map(String::as_str).collect();
    let running = mirror.partitions.keys().map(|it| &*it.topic).filter(|it| !stopped.contains(it));
    // A run mirrors again by itself what a rollback has taken back.
    let journaled = history.parts().flat_map(|(wave, _)| history.topics_of(wave));
    let settled = history.settle(migration.whole);
    // With no authorizer, nothing can keep a replay out.
    let (unwritable, passage) = match migration.source.client.acls_if_any().await {
        Ok(None) => (BTreeSet::new(), Passage::Free),
        _ => (
            unwritable(&migration.source, &topics, history).await?,
            passage(migration, &topics, history, probing).await?,
        ),
    };
    Ok(PreflightFacts {
        playbook: migration.playbook,
        history,
        wave: match &migration.focus {
            Focus::Only(wave) => Some(wave),
            Focus::AllBut(_) => migration.playbook.wave.as_ref(),
        },
        begun: running.chain(journaled).map(str::to_owned).collect(),
        configs: topic_configs(&migration.source, &topics).await?,
        access: Access {
            versions: versions(&migration.source, &source).await,
            blocked: blocked(migration, &source, &destination).await?,
            groups: groups(&migration.source).await?,
        },
        contents: contents(migration, &source, &topics).await?,
        free_space: migration.destination.disks().await?.and_then(|disks| disks.free),
        settings: settings(migration).await?,
        abilities: migration.source.abilities().await?,
        unwritable,
        passage,
        applications: applications_to_move(&migration.source, &source, &settled, history).await,
        account: migration.account_of(history, Occasion::Start, GUARDED).await?,
        settled,
        source,
        destination,
        topics,
        moved,
        source_disks,
    })
}

/// Returns `None` if this client lacks the right to the answer.
fn unless_denied<T>(
    cluster: &Cluster,
    answer: std::result::Result<T, ClientError>,
) -> Result<Option<T>> {
    match answer {
        Err(error) if is_denied(&error) => Ok(None),
        answer => answer.map(Some).map_err(|error| cluster.failure(error)),
    }
}

async fn topic_configs(source: &Cluster, topics: &Topics) -> Result<BTreeMap<String, Configs>> {
    let resources: Vec<_> = topics.keys().cloned().map(ConfigResource::Topic).collect();
    let answers = source.client.describe_configs(&resources).await;
    let mut configs = BTreeMap::new();
    for (topic, (_, answer)) in topics.keys().zip(answers) {
        configs.extend(unless_denied(source, answer)?.map(|it| (topic.clone(), it)));
    }
    Ok(configs)
}

/// A fence hides the right, so its topics are left out.
async fn unwritable(
    source: &Cluster,
    topics: &Topics,
    history: &History,
) -> Result<BTreeSet<String>> {
    let is_fenced =
        |topic: &String| history.cutovers().any(|it| it.source_fence.denied.contains(topic));
    let names = Vec::from_iter(topics.keys().filter(|topic| !is_fenced(topic)).cloned());
    denied_writes(&source.client, &names).await.map_err(|error| source.failure(error))
}

async fn passage(
    migration: &Migration<'_>,
    topics: &Topics,
    history: &History,
    probing: Probing,
) -> Result<Passage> {
    let source = &migration.source;
    let first = topics.keys().next();
    let Some(topic) =
        first.filter(|_| preflight::mirrors_back_behind_acls(migration.playbook, history))
    else {
        return Ok(Passage::Free);
    };
    if probing == Probing::Forbidden {
        return Ok(Passage::Untried);
    }
    match try_denial(&source.client, topic, TRIAL_TIMEOUT).await {
        Ok(trial) if trial.is_super_user => Ok(Passage::Free),
        Ok(_) => Ok(Passage::Barred),
        Err(FenceError::Client(error)) if is_denied(&error) => Ok(Passage::Barred),
        Err(error) => Err(fence::failure(source, error, TRIAL_TIMEOUT)),
    }
}

async fn versions(
    source: &Cluster,
    metadata: &Metadata,
) -> Vec<std::result::Result<(i16, i16), ClientError>> {
    let mut versions = Vec::new();
    for broker in metadata.brokers.values() {
        let connection = source.client.connection(&broker.address).await;
        versions.push(connection.map(|it| newest_versions(&it)));
    }
    versions
}

/// Has each destination broker try each source address, as it does before it creates a mirror.
async fn blocked(
    migration: &Migration<'_>,
    source: &Metadata,
    destination: &Metadata,
) -> Result<BTreeMap<String, Vec<(String, String)>>> {
    let advertised = source.brokers.values().map(|broker| &broker.address);
    let targets: BTreeSet<_> = advertised.chain([&migration.playbook.source.bootstrap]).collect();
    let brokers = destination.brokers.values();
    let pairs = brokers.flat_map(|from| targets.iter().map(move |to| (&from.address, *to)));
    let probes = pairs
        .map(async |(from, to)| (from, to, probe(migration, &source.cluster_id, from, to).await));
    let answers: Vec<_> = stream::iter(probes).buffered(PROBES_AT_ONCE).collect().await;
    let mut blocked = BTreeMap::<_, Vec<_>>::new();
    for (from, to, answer) in answers {
        if let Some(cause) = answer.map_err(|error| migration.destination.failure(error))? {
            blocked.entry(to.clone()).or_default().push((from.clone(), cause));
        }
    }
    Ok(blocked)
}

async fn groups(source: &Cluster) -> Result<Option<BTreeMap<String, Option<GroupDescription>>>> {
    let Some(names) = unless_denied(source, source.client.list_groups().await)? else {
        return Ok(None);
    };
    let mut groups = BTreeMap::new();
    for (group, answer) in source.client.describe_groups(&Vec::from_iter(names)).await {
        groups.insert(group, unless_denied(source, answer)?);
    }
    Ok(Some(groups))
}

async fn contents(
    migration: &Migration<'_>,
    metadata: &Metadata,
    topics: &Topics,
) -> Result<Contents> {
    let source = &migration.source;
    let is_led =
        |partition: &_| metadata.partition(partition).is_some_and(|it| it.leader.is_some());
    let bounds = source.bounds(&Vec::from_iter(partitions_of(topics).filter(is_led))).await?;
    let open = bounds.iter().filter(|(_, it)| it.stable < it.end);
    let open: Vec<_> = open.map(|(partition, _)| partition.clone()).collect();
    Ok(Contents {
        samples: samples(source, &bounds).await?,
        open_transactions: transactions(source, &open).await,
        zookeeper_groups: zookeeper_groups(migration).await,
        bounds,
    })
}

/// Each topic's longest partition stands for it.
async fn samples(
    source: &Cluster,
    bounds: &ByPartition<Bounds>,
) -> Result<BTreeMap<String, Option<BatchTraits>>> {
    let mut longest = BTreeMap::<&str, (&TopicPartition, &Bounds)>::new();
    for (partition, it) in bounds.iter() {
        let best = longest.entry(&partition.topic).or_insert((partition, it));
        if it.end - it.start > best.1.end - best.1.start {
            *best = (partition, it);
        }
    }
    let reads =
        longest.values().map(async |(at, it)| (at.topic.to_string(), sample(source, at, it).await));
    let answers: Vec<_> = stream::iter(reads).buffered(SAMPLES_AT_ONCE).collect().await;
    let mut samples = BTreeMap::new();
    for (topic, answer) in answers {
        // Retention may have moved the log's start meanwhile.
        let is_trimmed =
            |error: &ClientError| error.kind() == Some(ResponseError::OffsetOutOfRange);
        if !answer.as_ref().is_err_and(is_trimmed) {
            samples.insert(topic, unless_denied(source, answer)?);
        }
    }
    Ok(samples)
}

async fn zookeeper_groups(migration: &Migration<'_>) -> Result<BTreeMap<String, Vec<String>>> {
    match ZooKeeper::of(migration).await? {
        Some(zookeeper) => zookeeper.groups().await,
        None => Ok(BTreeMap::new()),
    }
}

async fn settings(migration: &Migration<'_>) -> Result<Settings> {
    let Migration { source, destination, playbook, .. } = migration;
    let (old, new, old_acls, new_acls) = tokio::try_join!(
        source.broker_configs(),
        destination.broker_configs(),
        visible_acls(source),
        visible_acls(destination),
    )?;
    let mut settings = Settings {
        brokers: [old, new],
        acls: [old_acls, new_acls],
        quotas_refusal: None,
        users_refusal: None,
        missing_hooks: playbook.steps.iter().filter_map(|it| missing_hook(playbook, it)).collect(),
    };
    let has_zookeeper = playbook.source.zookeeper.is_some();
    if playbook.actions().any(|it| *it == Action::CopyQuotas) {
        settings.quotas_refusal =
            match source.client.describe_quotas().await.err().and_then(refusal) {
                Some(Refusal::Unsupported) if has_zookeeper => {
                    zookeeper_refusal(migration, ZooKeeper::quotas).await
                }
                other => other,
            };
    }
    if playbook.actions().any(|it| matches!(it, Action::CopyUsers { .. })) {
        settings.users_refusal =
            match source.client.describe_scram_users().await.err().and_then(refusal) {
                None | Some(Refusal::Unsupported) if has_zookeeper => {
                    zookeeper_refusal(migration, ZooKeeper::credentials).await
                }
                other => other,
            };
    }
    Ok(settings)
}

/// Reads what the step will read. A ZooKeeper that cannot be reached has a finding of its own.
async fn zookeeper_refusal<T>(
    migration: &Migration<'_>,
    read: impl AsyncFnOnce(&ZooKeeper) -> Result<T>,
) -> Option<Refusal> {
    let zookeeper = ZooKeeper::of(migration).await.ok()??;
    read(&zookeeper).await.err().map(Refusal::InZooKeeper)
}

fn refusal(error: ClientError) -> Option<Refusal> {
    match error {
        ClientError::Unsupported { .. } => Some(Refusal::Unsupported),
        error => is_denied(&error).then(|| Refusal::Denied(error.to_string())),
    }
}

/// The step's number and its program, if it is a hook whose program cannot be executed.
fn missing_hook(playbook: &Playbook, step: &Step) -> Option<(usize, String)> {
    let Action::Run { command, .. } = &step.action else { return None };
    let is_plain_path = |word: &&str| {
        word.contains('/') && word.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c))
    };
    let program = command.split_whitespace().next().filter(is_plain_path)?;
    let file = playbook.folder().join(program).metadata();
    let can_run = file.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    (!can_run).then(|| (step.number, program.to_owned()))
}

async fn applications_to_move(
    source: &Cluster,
    metadata: &Metadata,
    playbook: &Playbook,
    history: &History,
) -> Applications {
    let forwards = playbook.actions().any(|it| matches!(it, Action::ForwardClients { .. }));
    let has_moved = |wave: &Wave| history.part(Some(&wave.name)).promotion().is_some();
    if !forwards && playbook.waves.iter().all(has_moved) {
        return Applications::default();
    }
    let topics = metadata.topics.iter().filter(|(name, _)| is_application_topic(name));
    let topics = topics.map(|(name, it)| (name.clone(), it.partitions.len())).collect();
    applications::find(source, &topics).await
}

fn newest_versions(connection: &Connection) -> (i16, i16) {
    let fetch = connection.version_of::<FetchRequest>().unwrap_or(0);
    (fetch, connection.version_of::<MetadataRequest>().unwrap_or(0))
}

/// Returns why `from` cannot use `to`, if it cannot.
async fn probe(
    migration: &Migration<'_>,
    source_id: &str,
    from: &str,
    to: &str,
) -> std::result::Result<Option<String>, ClientError> {
    let mut settings = mirror_settings(migration.playbook, None);
    settings.insert("bootstrap.servers".into(), to.into());
    let request = CreateMirrorRequest {
        // A mirror that exists would be taken on trust.
        mirror: format!("{}.preflight", migration.playbook.name),
        settings: settings.into_iter().map(|(key, value)| MirrorSetting { key, value }).collect(),
        validate_only: true,
    };
    // A broker answers a connection's requests in order, so each probe has its own.
    let config = migration.destination.client.config();
    let connection = Connection::connect(from, config).await?;
    let reply = connection.send_waiting(&request, 0, config.api_timeout).await?;
    Ok(match (reply.status.result(), reply.source_cluster_id) {
        (Err(error), _) => Some(error.message),
        (Ok(()), None) => Some(reply.warnings.join(" ")),
        (Ok(()), Some(id)) => (id != source_id).then(|| format!("From there it is cluster {id}.")),
    })
}

/// Reads the first batch and the last.
async fn sample(
    source: &Cluster,
    partition: &TopicPartition,
    bounds: &Bounds,
) -> std::result::Result<BatchTraits, ClientError> {
    let mut sample = BatchTraits::default();
    for offset in [bounds.start, bounds.start.max(bounds.end + -1)] {
        let records =
            source.client.fetch(partition, offset, 1, Isolation::ReadUncommitted).await?.records;
        sample.has_old_format |= has_old_format(&records);
        sample.has_transactions |= batches(&records).flatten().any(|it| it.is_transactional());
    }
    Ok(sample)
}

async fn visible_acls(cluster: &Cluster) -> Result<Acls> {
    match cluster.client.describe_acls(&AclFilter::ALL).await {
        Ok(acls) => Ok(Some(acls)),
        Err(error) if is_denied(&error) => Ok(Some(BTreeSet::new())),
        Err(_) => cluster.acls().await,
    }
}
