//! Asks about the playbook's mirror on the destination, and has it take up what is new.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::TopicPartition;
use ferry_wire::mirror::{DesiredState, MirrorListing, MirrorState, StartMirrorRequest};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

use super::migration::Migration;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::judge::{Mirror, partitions_of};
use crate::playbook::{Playbook, Side, list_of_names};
use crate::words::some_of;

const SPREADING_TIME: Duration = Duration::from_secs(2);

impl Migration<'_> {
    /// Refuses clusters that the journal does not know, for a command that only reads the journal.
    pub async fn refuse_other_clusters(&self, history: &History) -> Result<()> {
        let ids = self.identify(history, true).await?;
        // Once the journal has the cuts, the mirror may be gone, and Apache Kafka may have taken
        // over.
        if self.playbook.parts().iter().all(|part| history.part(part.wave.as_ref()).stop.is_some())
        {
            return Ok(());
        }
        self.refuse_foreign_mirror(ids.get(&Side::Source)).await
    }

    /// Refuses a mirror of this name that copies from some other cluster than the source.
    pub async fn refuse_foreign_mirror(&self, source_id: Option<&String>) -> Result<()> {
        let listing = self.listing().await?;
        let mirrored = listing.and_then(|listing| listing.source_cluster_id);
        match mirrored.as_ref().zip(source_id) {
            Some((mirrored, source)) if mirrored != source => Err(Failure::found(format!(
                "the destination's mirror `{}` copies from cluster {mirrored}, but the source is \
                 cluster {source}",
                self.playbook.name
            ))
            .remedy("Correct `source`, or give this playbook another `name`.")),
            _ => Ok(()),
        }
    }

    pub async fn listing(&self) -> Result<Option<MirrorListing>> {
        let listings = self.destination.client.list_mirrors().await;
        let listings = listings.map_err(|error| match error {
            ClientError::Unsupported { address, .. } => {
                Failure::unfinished(format!("the destination, {address}, cannot mirror"))
                    .remedy("The destination must be a Ferry cluster. Are the two sides swapped?")
            }
            error => self.destination.failure(error),
        })?;
        Ok(listings.into_iter().find(|listing| listing.name == self.playbook.name))
    }

    pub async fn mirror_if_any(&self) -> Result<Option<Mirror>> {
        self.mirror_of(|topic| self.playbook.topics.matches(topic)).await
    }

    pub async fn mirror_of(&self, is_chosen: impl Fn(&str) -> bool) -> Result<Option<Mirror>> {
        if self.listing().await?.is_none() {
            return Ok(None);
        }
        let described = self.destination.client.describe_mirrors(Some(&self.playbook.name)).await;
        let described = described.map_err(|error| self.destination.failure(error))?;
        let Some(description) = described.into_iter().next() else { return Ok(None) };
        let (chosen, others): (Vec<_>, Vec<_>) =
            description.topics.into_iter().partition(|topic| is_chosen(&topic.name));
        let stopped = chosen.iter().filter(|topic| topic.desired_state == DesiredState::Stopped);
        let stopped_topics: Vec<_> = stopped.map(|topic| topic.name.clone()).collect();
        let mut mirror = Mirror {
            is_stopping: !chosen.is_empty() && stopped_topics.len() == chosen.len(),
            stopped_topics,
            other_topics: others
                .into_iter()
                .filter(|it| it.desired_state != DesiredState::Stopped)
                .map(|it| it.name)
                .collect(),
            refresh_errors: description.refresh_errors,
            back: (description.mirrored_back.into_iter().filter(|it| is_chosen(&it.topic)))
                .map(|it| (TopicPartition::new(it.topic.as_str(), it.partition), it))
                .collect(),
            gaps_back: description
                .gaps_back
                .into_iter()
                .filter(|it| is_chosen(&it.topic))
                .collect(),
            ..Mirror::default()
        };
        for topic in chosen {
            for partition in topic.partitions {
                let topic_partition = TopicPartition::new(topic.name.as_str(), partition.partition);
                if partition.state == MirrorState::Mirroring {
                    let cut: i64 =
                        partition.truncated_ranges.iter().map(|it| it.end - it.start).sum();
                    mirror.marks.insert(topic_partition.clone(), format!("{}/{cut}", topic.run));
                }
                mirror.partitions.insert(topic_partition, partition);
            }
        }
        Ok(Some(mirror))
    }

    pub async fn mirror(&self) -> Result<Mirror> {
        // A new mirror takes a moment to reach every broker.
        let deadline = Instant::now() + SPREADING_TIME;
        loop {
            match self.mirror_if_any().await? {
                Some(mirror) => return Ok(mirror),
                None if Instant::now() > deadline => return Err(self.no_mirror()),
                None => sleep(SPREADING_TIME / 20).await,
            }
        }
    }

    pub fn no_mirror(&self) -> Failure {
        Failure::unfinished(format!("the destination has no mirror `{}`", self.playbook.name))
            .remedy("Check `name`. The steps `create_mirror` and `discover_topics` make a mirror.")
    }

    /// Has the mirror take up every topic and partition that matches now. Returns its warnings.
    pub async fn start_mirror(&self, restart: bool) -> Result<Vec<String>> {
        let Playbook { name, topics, .. } = self.playbook;
        let mut include = topics.include.to_string();
        let mut exclude = topics.exclude.to_string();
        // A wave's patterns may match topics of other waves too, so it names its own.
        if self.playbook.wave.is_some() {
            let (mirror, selected) = tokio::try_join!(self.mirror(), self.selected_topics())?;
            let is_new = |partition: &_| restart || !mirror.partitions.contains_key(partition);
            let new: BTreeSet<_> =
                partitions_of(&selected).filter(is_new).map(|it| it.topic).collect();
            if new.is_empty() {
                return Ok(Vec::new());
            }
            include = list_of_names(new.iter().map(|topic| &**topic));
            exclude.clear();
        }
        let request =
            StartMirrorRequest { mirror: name.clone(), include, exclude, restart, force: false };
        match self.destination.patient().start_mirror_with(&request).await {
            Ok(started) => {
                if !started.reused.is_empty() {
                    let reused = some_of(started.reused);
                    self.reporter.note(format!("only what is new is copied for {reused}"));
                }
                Ok(started.warnings)
            }
            Err(error) if error.kind() == Some(ResponseError::TopicAlreadyExists) => {
                Err(Failure::found(error))
            }
            Err(error) => Err(self.destination.failure(error)),
        }
    }

    /// Left alone, a mirror brings topics, configs, ACLs and groups up to date only once a minute.
    pub async fn refresh_mirror(&self, groups: Option<&str>) -> Result<()> {
        let Some(mirror) = self.mirror_if_any().await? else { return Ok(()) };
        let is_running = mirror.stopped_topics.is_empty() && !mirror.partitions.is_empty();
        if is_running {
            self.start_mirror(false).await?;
        }
        // After a wave's cut, ACLs still follow the source for as long as later waves are copied.
        if is_running || !mirror.other_topics.is_empty() {
            let name = &self.playbook.name;
            let destination = &self.destination;
            let synced = destination.patient().sync_mirror_groups(name, groups).await;
            synced.map_err(|error| destination.failure(error))?;
        }
        Ok(())
    }
}
