//! What every step and check works with: the playbook, both clusters and the mirror between them.

use std::collections::BTreeMap;

use tokio_util::sync::CancellationToken;

use super::cluster::Cluster;
use super::last_observation::LastObservation;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::judge::{Focus, Topics};
use crate::playbook::{Playbook, Side};
use crate::report::{Event, Reporter};

#[derive(Clone)]
pub struct Migration<'a> {
    /// This is the playbook as the current wave sees it.
    pub playbook: &'a Playbook,
    pub whole: &'a Playbook,
    pub source: Cluster,
    pub destination: Cluster,
    pub reporter: &'a Reporter,
    /// It is cancelled once a stop is decided. From then on `max_pause` may not end the step.
    pub stop_decided: CancellationToken,
    pub last_observation: LastObservation,
    pub focus: Focus,
}

impl<'a> Migration<'a> {
    pub fn new(playbook: &'a Playbook, reporter: &'a Reporter) -> Self {
        Self {
            playbook,
            whole: playbook,
            source: Cluster::new(Side::Source, playbook),
            destination: Cluster::new(Side::Destination, playbook),
            reporter,
            stop_decided: CancellationToken::new(),
            last_observation: LastObservation::default(),
            focus: Focus::default(),
        }
    }

    /// Returns the same clusters, for one step or one wave.
    pub fn for_part(&self, playbook: &'a Playbook) -> Self {
        Self { playbook, stop_decided: CancellationToken::new(), ..self.clone() }
    }

    /// Returns the same clusters, with accounts that judge only this wave.
    pub fn focused_on(&self, wave: Option<&String>) -> Self {
        Self { focus: wave.cloned().map_or_else(Focus::default, Focus::Only), ..self.clone() }
    }

    pub fn announce(&self) {
        let Playbook { name, source, destination, .. } = self.playbook;
        let source = &source.bootstrap;
        let destination = &destination.bootstrap;
        self.reporter.emit(Event::Started { name, source, destination });
    }

    /// Asks the clusters who they are, and refuses any but the ones that the journal knows.
    /// A hook that repoints a name can change the answer in mid-run, so every step asks.
    pub async fn identify(
        &self,
        history: &History,
        with_source: bool,
    ) -> Result<BTreeMap<Side, String>> {
        let clusters = [&self.destination].into_iter().chain(with_source.then_some(&self.source));
        let asked = clusters.map(|cluster| async {
            Ok::<_, Failure>((cluster.side, cluster.pinned_id(history).await?))
        });
        let ids = BTreeMap::from_iter(futures::future::try_join_all(asked).await?);
        if let Some(id) = ids.get(&Side::Source).filter(|id| ids[&Side::Destination] == **id) {
            let message = format!("the source and the destination are the same cluster ({id})");
            return Err(Failure::bad_input(message).remedy(
                "Correct `bootstrap` on one side, or give each cluster an id of its own.",
            ));
        }
        Ok(ids)
    }

    /// The source's topics that the playbook selects, as of now.
    pub async fn selected_topics(&self) -> Result<Topics> {
        let mut topics = self.source.topics().await?;
        topics.retain(|name, _| self.playbook.topics.matches(name));
        Ok(topics)
    }
}
