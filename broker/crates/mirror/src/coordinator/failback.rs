//! Starting a topic that exists here already: a failback, or a restart.

use std::collections::HashMap;

use ferry_metadata::{Controller, Takeover, Topic};
use ferry_wire::mirror::{MirrorCut, StartMirrorRequest};
use ferry_wire::{ApiError, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::log_status;
use crate::leader::rewind::{Basis, LocalLog};
use crate::protocol::calls::{FoundTopic, MirrorLogStatus, RestartedTopic, TopicHistory};
use crate::protocol::choice::refuse_all;
use crate::source::history::{ask_history, their_cuts};
use crate::source::{SourceCluster, refusal, unavailable};

/// Returns the topics whose logs the start would take up. It refuses what their alignment would,
/// since by then they are read-only, and they may be in use.
pub(crate) async fn admit(
    source: &SourceCluster,
    request: &StartMirrorRequest,
    found: &[FoundTopic],
) -> Result<Vec<String>, ApiError> {
    let image = source.channel.metadata.image();
    let controller = Controller::new(&image);
    let is_reused = |found: &&FoundTopic| {
        controller.takeover(&source.mirror, &found.source_topic()) == Ok(Takeover::Reuse)
    };
    let names: Vec<_> = found.iter().filter(is_reused).map(|found| found.name.clone()).collect();
    let history = ask_history(&source.channel.identity, &source.cluster, names.clone()).await;
    let history = history.map_err(|error| refusal(unavailable(&error)))?;
    let topics = || names.iter().filter_map(|name| image.topic(name));
    let partitions = topics().flat_map(|topic| topic.partitions.iter().map(|it| topic.name_of(it)));
    let logs =
        log_status::gather(&source.channel, partitions.collect(), log_status::Patience::ForLeaders)
            .await;
    let refusals = topics().filter_map(|topic| {
        let ours = image.earlier_cuts(&source.mirror, topic);
        let objection = objection(topic, ours, history.get(&*topic.name), &logs, request)?;
        Some(ApiError::new(ResponseError::TopicAlreadyExists, objection))
    });
    refuse_all(refusals.collect()).map(|()| names)
}

/// Refuses a restart unless each log is as its caller saw it. The alignment looks once more, when
/// the topics are read-only.
pub(crate) async fn admit_vouched(
    source: &SourceCluster,
    topics: &[RestartedTopic],
) -> Result<(), ApiError> {
    let image = source.channel.metadata.image();
    let controller = Controller::new(&image);
    let (mut reused, mut refusals) = (Vec::new(), Vec::new());
    for RestartedTopic { found, vouched } in topics {
        match controller.vouched_takeover(&source.mirror, &found.source_topic(), vouched) {
            Ok(Takeover::Running) => {}
            Ok(_) => reused.extend(image.topic(&found.name).map(|topic| (topic, &vouched.logs))),
            Err(error) => refusals.push(error),
        }
    }
    refuse_all(refusals)?;
    let names = reused.iter().map(|(topic, _)| topic.name.to_string()).collect();
    let history = ask_history(&source.channel.identity, &source.cluster, names).await;
    let history = history.map_err(|error| refusal(unavailable(&error)))?;
    let partitions =
        reused.iter().flat_map(|(topic, _)| topic.partitions.iter().map(|it| topic.name_of(it)));
    let logs =
        log_status::gather(&source.channel, partitions.collect(), log_status::Patience::ForLeaders)
            .await;
    let objections = reused.iter().filter_map(|(topic, vouched)| {
        if let Err(failure) = their_cuts(history.get(&*topic.name), topic.id) {
            return Some(failure.message().to_owned());
        }
        topic.partitions.iter().zip(*vouched).find_map(|(partition, vouched)| {
            let name = topic.name_of(partition);
            let Some(log) = logs.get(&name) else { return Some(leaderless(&name)) };
            (log.end != vouched.end).then(|| {
                format!("{name} ends at offset {}, and no longer at {}.", log.end, vouched.end)
            })
        })
    });
    refuse_all(objections.map(|it| ApiError::new(ResponseError::TopicAlreadyExists, it)).collect())
}

fn leaderless(name: &TopicPartition) -> String {
    format!("{name} has no leader here; start its brokers first.")
}

fn objection(
    topic: &Topic,
    ours: &[MirrorCut],
    history: Option<&TopicHistory>,
    logs: &HashMap<TopicPartition, MirrorLogStatus>,
    request: &StartMirrorRequest,
) -> Option<String> {
    let theirs = match their_cuts(history, topic.id) {
        Ok(cuts) => cuts,
        Err(failure) => return Some(failure.message().into()),
    };
    let is_failback = matches!(Basis::choose(0, ours, theirs), Basis::Failback(_));
    if !is_failback && !request.restart && !request.force {
        return Some(format!(
            "Topic '{}' exists on the destination. Exclude it, or name it in \
             kafka-cluster-mirrors --start.",
            topic.name
        ));
    }
    topic.partitions.iter().find_map(|partition| {
        let name = topic.name_of(partition);
        let Some(log) = logs.get(&name) else {
            return Some(leaderless(&name));
        };
        let log = LocalLog { start: log.start, end: log.end, leader_epoch: log.leader_epoch };
        let basis = Basis::choose(partition.index, ours, theirs);
        let failure = basis.rewind(Offset(i64::MAX), log, request.force).err()?;
        Some(format!("{name}: {}", failure.message()))
    })
}
