//! What every step and check works with: the playbook, both clusters and the mirror between them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::TopicPartition;
use ferry_wire::mirror::{
    DesiredState, MirrorListing, MirrorState, MirroredPartition, OffsetRange,
};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::account::Focus;
use crate::failure::{Failure, Finding, Result};
use crate::glance::LastGlance;
use crate::journal::History;
use crate::playbook::{Playbook, Side, list_of_names};
use crate::report::words::{count, some_of};
use crate::report::{Event, Report};
use crate::site::{Site, Topics};

const SPREADING_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Migration<'a> {
    /// As the current wave sees it.
    pub playbook: &'a Playbook,
    pub whole: &'a Playbook,
    pub source: Site,
    pub destination: Site,
    pub report: &'a Report,
    /// Cancelled once a stop is decided, from when `max_pause` may no longer end the step.
    pub budget: CancellationToken,
    pub last_glance: LastGlance,
    pub focus: Focus,
}

/// The destination's account of the playbook's topics.
#[derive(Debug, Default)]
pub struct Mirror {
    pub partitions: BTreeMap<TopicPartition, MirroredPartition>,
    /// A stop has been asked for on every one of these topics.
    pub is_stopping: bool,
    /// Those of them on which a stop has been asked for.
    pub stopped_topics: Vec<String>,
    /// Topics that the mirror still copies, and that the playbook or wave does not select.
    pub other_topics: Vec<String>,
    pub refresh_errors: Vec<String>,
    /// For each partition that is being copied, a mark that changes when its copy is cut or made anew.
    pub marks: BTreeMap<TopicPartition, String>,
}

impl Mirror {
    /// A stopped topic never catches up, and to start it again would lock its new writers out.
    pub fn refuse_stopped(&self) -> Result<()> {
        if self.stopped_topics.is_empty() {
            return Ok(());
        }
        let topics = self.stopped_topics.iter();
        Err(Failure::found("the mirror was stopped outside this run")
            .findings(topics.map(|topic| Finding::of_topic(topic, "is stopped")).collect())
            .remedy(
                "`migrate verify` shows whether the copy is whole. If an earlier run stopped it, \
                 give that run's --state-dir.",
            ))
    }

    /// Patterns for a call that must leave the other topics alone; `None` if there are none.
    pub fn only_ours(&self) -> Option<String> {
        let ours: BTreeSet<_> = self.partitions.keys().map(|place| &*place.topic).collect();
        (!self.other_topics.is_empty()).then(|| list_of_names(ours))
    }

    pub fn has(&self, topic: &str) -> bool {
        self.partitions.contains_key(&TopicPartition::new(topic, 0))
    }

    /// Where the copy is not simply all that the source ever had.
    pub fn losses(&self) -> Vec<String> {
        self.losses_in(|_| true)
    }

    pub fn losses_in(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let (mut losses, mut converted) = (Vec::new(), BTreeSet::new());
        for (place, copy) in self.partitions.iter().filter(|(place, _)| is_wanted(&place.topic)) {
            converted.extend((copy.converted_batches > 0).then_some(&place.topic));
            let size = |range: &OffsetRange| count(range.end - range.start, "offset");
            let lost = copy.lost_ranges.iter().map(|range| {
                format!("the source deleted {} ({range}) before they were copied", size(range))
            });
            let cut = copy.truncated_ranges.iter().map(|range| {
                format!("{} ({range}) cut from the destination, to match the source", size(range))
            });
            losses.extend(lost.chain(cut).map(|what| Finding::of_partition(place, what).message));
        }
        if !converted.is_empty() {
            let topics = some_of(converted);
            losses.push(format!(
                "records in a format from before Kafka 0.11 were converted ({topics})"
            ));
        }
        losses
    }
}

impl<'a> Migration<'a> {
    pub fn new(playbook: &'a Playbook, report: &'a Report) -> Self {
        Self {
            playbook,
            whole: playbook,
            source: Site::new(Side::Source, playbook),
            destination: Site::new(Side::Destination, playbook),
            report,
            budget: CancellationToken::new(),
            last_glance: LastGlance::default(),
            focus: Focus::default(),
        }
    }

    /// The same clusters, for one step or one wave.
    pub fn for_part(&self, playbook: &'a Playbook) -> Self {
        Self { playbook, budget: CancellationToken::new(), ..self.clone() }
    }

    /// The same, with accounts that judge only this wave.
    pub fn focused_on(&self, wave: Option<&String>) -> Self {
        Self { focus: wave.cloned().map_or_else(Focus::default, Focus::Only), ..self.clone() }
    }

    pub fn announce(&self) {
        let Playbook { name, source, destination, .. } = self.playbook;
        let (source, destination) = (&source.bootstrap, &destination.bootstrap);
        self.report.emit(Event::Started { name, source, destination });
    }

    /// Asks the clusters who they are, and refuses any but the ones that the journal knows.
    /// A hook that repoints a name can change the answer in mid-run, so every step asks.
    pub async fn identify(
        &self,
        history: &History,
        with_source: bool,
    ) -> Result<BTreeMap<Side, String>> {
        let sites = [&self.destination].into_iter().chain(with_source.then_some(&self.source));
        let asked = sites
            .map(|site| async { Ok::<_, Failure>((site.side, site.pinned_id(history).await?)) });
        let ids = BTreeMap::from_iter(futures::future::try_join_all(asked).await?);
        if let Some(id) = ids.get(&Side::Source).filter(|id| ids[&Side::Destination] == **id) {
            let message = format!("the source and the destination are the same cluster ({id})");
            return Err(Failure::bad_input(message).remedy(
                "Correct `bootstrap` on one side, or give each cluster an id of its own.",
            ));
        }
        Ok(ids)
    }

    /// For commands that only read the journal.
    pub async fn refuse_strangers(&self, history: &History) -> Result<()> {
        let ids = self.identify(history, true).await?;
        // Once the journal has the cuts, the mirror may be gone, and Apache Kafka may have taken over.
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
        let listings = self.destination.cluster.list_mirrors().await;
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
        let described = self.destination.cluster.describe_mirrors(Some(&self.playbook.name)).await;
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
            ..Mirror::default()
        };
        for topic in chosen {
            for partition in topic.partitions {
                let place = TopicPartition::new(topic.name.as_str(), partition.partition);
                if partition.state == MirrorState::Mirroring {
                    let cut: i64 =
                        partition.truncated_ranges.iter().map(|it| it.end - it.start).sum();
                    mirror.marks.insert(place.clone(), format!("{}/{cut}", topic.run));
                }
                mirror.partitions.insert(place, partition);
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

    /// The source's topics that the playbook selects, as of now.
    pub async fn selected_topics(&self) -> Result<Topics> {
        let mut topics = self.source.topics().await?;
        topics.retain(|name, _| self.playbook.topics.matches(name));
        Ok(topics)
    }

    pub fn nothing_selected(&self) -> Failure {
        let topics = &self.playbook.topics;
        let message = match &self.playbook.wave {
            Some(wave) => {
                format!("no topic on the source matches {topics} and is left for wave {wave}")
            }
            None => format!("no topic on the source matches {topics}"),
        };
        Failure::found(message).remedy(
            "Correct `topics`, and check that this client may describe them. A pattern is a \
             regular expression for a whole name, like \"orders-.*\".",
        )
    }
}
