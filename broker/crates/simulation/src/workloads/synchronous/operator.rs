//! The runbook: protects a primary, lets it go on alone, and fails over.

use std::collections::BTreeMap;

use ferry_env::clock;
use ferry_wire::mirror::{
    CreateMirrorRequest, DescribeMirrorsRequest, MirrorSetting, MirrorState, MirroredTopic,
    StartMirrorRequest, StopMirrorRequest,
};
use ferry_wire::synchronous::{Attachment, DetachMirrorRequest};
use ferry_wire::{Offset, Timestamp, TopicPartition};

use crate::client::{CLIENT_PORT, insist};
use crate::cluster::Cluster;
use crate::machine::network;

const MIRROR: &str = "m";
const PARTITION_COUNT: usize = 3;

#[derive(Clone, Copy)]
pub struct Pair {
    pub primary: &'static Cluster,
    pub standby: &'static Cluster,
}

/// What a stop has told the operator.
pub struct Outcome {
    /// Since when everything had been synchronous, if it was.
    pub synchronous_since: Option<Timestamp>,
    pub had_source_waited: bool,
    pub cuts: BTreeMap<TopicPartition, Offset>,
}

fn synchronous_since(topics: &[MirroredTopic]) -> Option<Timestamp> {
    let commits = topics.iter().map(|topic| topic.sync.commits_since).max();
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    partitions.map(|partition| partition.synchronous_since).chain(commits).min()?.if_set()
}

impl Pair {
    /// Returns once everything is synchronous.
    pub async fn protect(self) {
        let addresses =
            self.primary.hosts.iter().map(|host| format!("{}:{CLIENT_PORT}", host.ip()));
        let settings = [
            ("bootstrap.servers", &*Vec::from_iter(addresses).join(",")),
            ("mode", "sync"),
            ("replication.factor", "3"),
            ("socket.timeout.ms", "2000"),
            ("request.timeout.ms", "2000"),
        ];
        let settings =
            settings.map(|(key, value)| MirrorSetting { key: key.into(), value: value.into() });
        let create = CreateMirrorRequest {
            mirror: MIRROR.into(),
            settings: settings.into(),
            validate_only: false,
        };
        let start = StartMirrorRequest {
            mirror: MIRROR.into(),
            include: ".*".into(),
            ..Default::default()
        };
        let mut client = self.standby.client();
        insist("the mirror is started", async || {
            client.call(&create, 0, |it| it.status.error_code).await.ok()?;
            client.call(&start, 0, |it| it.status.error_code).await.ok()
        })
        .await;
        insist("the mirror is synchronous", async || synchronous_since(&self.describe().await?))
            .await;
    }

    /// Returns a time by which the primary was detached.
    pub async fn detach(self) -> Timestamp {
        let (mut client, request) = (
            self.primary.client(),
            DetachMirrorRequest { mirror: MIRROR.into(), only_coordinators: false },
        );
        let detach = async || client.call(&request, 0, |it| it.status.error_code).await.ok();
        insist("the primary is detached", detach).await;
        tracing::info!("operator: the primary is detached");
        clock::wall()
    }

    pub async fn stop(self) -> Outcome {
        tracing::info!("operator: stop");
        let request = StopMirrorRequest { mirror: MIRROR.into(), topics: None };
        let (mut client, mut had_source_waited) = (self.standby.client(), false);
        let topics = insist("the mirror has stopped", async || {
            network::mend_all();
            for host in &self.standby.hosts {
                self.standby.boot(*host).await;
            }
            let reply = client.call_patiently(&request, 0).await.ok();
            had_source_waited |=
                reply.is_some_and(|it| it.withdrawal.attachment == Attachment::Attached);
            let topics = self.describe().await?;
            let mut partitions = topics.iter().flat_map(|topic| &topic.partitions);
            partitions.all(|it| it.state == MirrorState::Stopped).then_some(topics)
        })
        .await;
        tracing::debug!("operator: stopped: {topics:?}");
        let mut cuts = BTreeMap::new();
        for MirroredTopic { name, partitions, .. } in &topics {
            let name = |index| TopicPartition::new(name.as_str(), index);
            cuts.extend(partitions.iter().map(|it| (name(it.partition), it.cut_offset)));
        }
        let concluded = topics.iter().filter(|topic| topic.sync.is_concluded);
        let has_all_groups = concluded.clone().all(|topic| topic.sync.skipped_groups.is_empty());
        let has_commits =
            concluded.clone().all(|topic| topic.sync.commits_since.if_set().is_some());
        let synchronous_since =
            synchronous_since(&topics).filter(|_| has_all_groups && has_commits);
        Outcome { synchronous_since, had_source_waited, cuts }
    }

    /// What each node says of the partitions that it leads, if they add up to all.
    async fn describe(self) -> Option<Vec<MirroredTopic>> {
        let request = DescribeMirrorsRequest { mirror: Some(MIRROR.into()) };
        let (mut client, mut topics) = (self.standby.client(), Vec::new());
        for host in &self.standby.hosts {
            topics.extend(client.call_at(*host, &request, 0).await.ok()?.mirrors.pop()?.topics);
        }
        let mut led = Vec::from_iter(
            topics
                .iter()
                .flat_map(|topic| topic.partitions.iter().map(|it| (&topic.name, it.partition))),
        );
        led.sort();
        let is_whole = led.len() == PARTITION_COUNT && led.windows(2).all(|it| it[0] != it[1]);
        is_whole.then_some(topics)
    }
}
