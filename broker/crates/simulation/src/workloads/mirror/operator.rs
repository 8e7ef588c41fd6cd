//! The operator's calls. Any may fail, and may take effect all the same.

use std::time::Duration;

use ferry_wire::Offset;
use ferry_wire::mirror::*;
use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::PARTITION;
use super::checks::Checks;
use crate::client::{Answer, Client};
use crate::cluster::Cluster;
use crate::log_files;
use crate::machine::process::Host;
use crate::sights::Sight;
use crate::source::{ADDRESS, SourceServer, TOPIC};

const MIRROR: &str = "from-source";
const LONGEST_DETOUR: Duration = Duration::from_secs(10);

/// The partition, as a broker that believes that it leads it describes it.
pub struct Described {
    pub leader: Host,
    pub desired: DesiredState,
    pub partition: MirroredPartition,
}

pub struct Operator {
    cluster: &'static Cluster,
    source: &'static SourceServer,
    client: Client,
    /// A call that got no answer may take effect until then.
    pub unsettled_until: Instant,
}

impl Operator {
    pub fn new(cluster: &'static Cluster, source: &'static SourceServer) -> Self {
        Self { cluster, source, client: cluster.client(), unsettled_until: Instant::now() }
    }

    pub async fn create(&mut self) -> Option<()> {
        let settings = [
            ("bootstrap.servers", ADDRESS),
            ("replication.factor", "3"),
            ("socket.timeout.ms", "2000"),
            ("request.timeout.ms", "2000"),
            ("on.source.trim", if rand::random() { "follow" } else { "fail" }),
            (
                "unclean.leader.election.enable",
                if rand::random_bool(0.7) { "true" } else { "false" },
            ),
        ];
        let settings = settings
            .map(|(key, value)| MirrorSetting { key: key.into(), value: value.into() })
            .into();
        let request = CreateMirrorRequest { mirror: MIRROR.into(), settings, validate_only: false };
        self.client.call(&request, 0, |it| it.status.error_code).await.ok().map(drop)
    }

    /// Of several brokers that believe that they lead, it takes the one with the newest epoch.
    pub async fn describe(&mut self) -> Option<Described> {
        let mut views = Vec::new();
        for leader in
            self.cluster.hosts.iter().copied().filter(|host| self.cluster.is_serving(*host))
        {
            let response =
                self.client.call_at(leader, &DescribeMirrorsRequest { mirror: None }, 0).await;
            for topic in response.into_iter().flat_map(|it| it.mirrors).flat_map(|it| it.topics) {
                let desired = topic.desired_state;
                views.extend(topic.partitions.into_iter().map(|partition| Described {
                    leader,
                    desired,
                    partition,
                }));
            }
        }
        let newest = views.into_iter().max_by_key(|view| view.partition.leader_epoch)?;
        tracing::debug!(
            "{} wants {} and describes {:?}",
            newest.leader,
            newest.desired,
            newest.partition
        );
        Some(newest)
    }

    pub async fn start(&mut self, checks: &Checks, force: bool) {
        if force {
            checks.give_up_local_writes();
        }
        let (mirror, include) = (MIRROR.into(), TOPIC.into());
        let request =
            StartMirrorRequest { mirror, include, force, restart: true, ..Default::default() };
        let answer = self.client.call(&request, 0, |it| it.status.error_code).await;
        tracing::info!(
            "operator: start, with force {force}: {:?}",
            answer.as_ref().map(|it| &it.reused)
        );
        self.note(&answer);
        if force && answer.is_ok_and(|it| !it.reused.is_empty()) {
            Sight::ForcedStart.note();
        }
    }

    pub async fn stop(&mut self) {
        let request = StopMirrorRequest { mirror: MIRROR.into(), topics: None };
        let answer = self.client.call(&request, 0, |it| it.status.error_code).await;
        self.note(&answer);
        tracing::info!("operator: stop: {:?}", answer.map(drop));
    }

    pub async fn steer(&mut self, action: SteerAction) {
        let request = SteerMirrorRequest { mirror: MIRROR.into(), action, topics: None };
        let answer = self.client.call(&request, 0, |it| it.status.error_code).await;
        self.note(&answer);
        tracing::info!("operator: {action}: {:?}", answer.map(drop));
    }

    fn note<T>(&mut self, answer: &Answer<T>) {
        if matches!(answer, Err(ResponseError::NetworkException)) {
            self.unsettled_until = Instant::now() + LONGEST_DETOUR;
        }
    }

    /// Mostly does what gets the mirror going again from where it stands.
    pub async fn act(&mut self, checks: &Checks) {
        let Some(seen) = self.describe().await else { return self.start(checks, false).await };
        match (seen.partition.state, rand::random_range(0..10)) {
            (MirrorState::Stopped, 0..3) if !self.source.state().is_old => {
                self.fail_back(checks, seen).await
            }
            (MirrorState::Stopped, 3..6) => self.start(checks, false).await,
            (MirrorState::Stopped, 6..8) => self.start(checks, true).await,
            (MirrorState::Paused, 2..) => self.steer(SteerAction::Resume).await,
            (MirrorState::Failed, 4..) => self.steer(SteerAction::Recover).await,
            (MirrorState::Failed, _) | (_, 0) => self.stop().await,
            (_, 1) => self.steer(SteerAction::Pause).await,
            _ => {}
        }
    }

    /// The source mirrors some of the promoted topic and takes over, and the topic follows it again.
    async fn fail_back(&mut self, checks: &Checks, seen: Described) {
        let start = self.source.state().trimmed_to;
        let Ok(fetched) = self.client.fetch(TOPIC, 0, start).await else { return };
        let cut = Offset(fetched.high_watermark - rand::random_range(0..6));
        let mut batches = log_files::sound_batches(&fetched.records.unwrap_or_default());
        batches.retain(|batch| batch.id.next <= cut);
        // A start that was thought to have failed may have begun another run meanwhile.
        let is_promoted = |now: Described| {
            (now.desired, now.partition.leader_epoch)
                == (DesiredState::Stopped, seen.partition.leader_epoch)
        };
        let on_leader = log_files::read(seen.leader, PARTITION);
        let is_leaders = batches.iter().all(|batch| on_leader.iter().any(|it| it.id == batch.id));
        if batches.is_empty() || !is_leaders || !self.describe().await.is_some_and(is_promoted) {
            return;
        }
        Sight::Failback.note();
        checks.give_up_local_writes();
        // A stop's last step raises the epoch, which the description may not show yet.
        let epoch = seen.partition.leader_epoch.after_stop();
        self.source.change("it takes over", |source| source.take_over(batches, start, epoch));
        self.start(checks, false).await;
    }
}
