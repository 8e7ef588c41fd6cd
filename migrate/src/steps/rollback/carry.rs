//! Carries topics, partitions, configs and positions back. The account names what is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_client::{ClientError, CommittedOffset, ConfigResource, GroupOffsets, NewTopic};
use ferry_mirror::{DECISIVE_CONFIGS, replicas_for};
use tokio::time::{Instant, sleep};

use super::look::{Look, Rollback};
use crate::clusters::fence::gaps;
use crate::code::Code;
use crate::failure::Result;
use crate::journal::{Entry, Fence, Journal};
use crate::judge::fence::LIMIT_CONFIG;
use crate::judge::rollback::is_lenient;
use crate::judge::{ClusterFacts, overrides, value};
use crate::playbook::Side;
use crate::words::count;

/// A change reaches every broker well within this.
const SPREADING_TIME: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);

impl Rollback<'_> {
    /// Keeps a refusal for the account. Returns whether the source did as it was asked.
    fn note(
        &mut self,
        code: Code,
        name: &str,
        answer: std::result::Result<(), ClientError>,
    ) -> Result<bool> {
        let key = (code, name.to_owned());
        match answer {
            Ok(()) => drop(self.refusals.remove(&key)),
            Err(error) if error.is_retriable() => return Err(self.migration.source.failure(error)),
            Err(error) => {
                drop(self.refusals.insert(key.clone(), format!("the source says: {error}")))
            }
        }
        Ok(!self.refusals.contains_key(&key))
    }

    /// Makes the topics and partitions that the source lacks.
    pub async fn grow(&mut self, look: &Look) -> Result<()> {
        let (Ok(old), Ok(new)) = (&look.facts.source, &look.facts.destination) else {
            return Ok(());
        };
        let source = &self.migration.source;
        for name in &look.assessment.work.missing {
            let Some(Ok(topic)) = new.topics.get(name) else { continue };
            let partitions = topic.partitions as i32;
            let answer = if old.topics.contains_key(name) {
                source.client.add_partitions(name, partitions).await
            } else {
                let replicas =
                    replicas_for(&source.metadata_with_errors().await?.0, topic.replicas);
                let topic = NewTopic::new(name, partitions, replicas);
                source
                    .client
                    .create_topics(&[NewTopic { configs: first_configs(name, old, new), ..topic }])
                    .await
            };
            if self.note(Code::NotReturned, name, answer)? {
                let grown =
                    format!("the source now has {name}, with {}", count(partitions, "partition"));
                self.migration.reporter.note(grown);
            }
        }
        Ok(())
    }

    /// Sets the changed configs. Before the records are back, only those that refuse none of them.
    pub async fn alter(
        &mut self,
        look: &Look,
        journal: &mut Journal,
        is_early: bool,
    ) -> Result<()> {
        for (topic, changes) in &look.assessment.work.configs {
            let chosen =
                changes.iter().filter(|(key, (new, old))| !is_early || is_lenient(key, new, old));
            let mut changes: BTreeMap<_, _> =
                chosen.map(|(key, (new, _))| (key.clone(), Some(new.clone()))).collect();
            // Under a size limit, the new value takes effect when the fence is lifted.
            let wave = self.query(journal.history()).wave_of(topic);
            let fence =
                journal.history().cutover_of(wave.as_ref()).map(|it| it.source_fence.clone());
            let mut fence = fence.unwrap_or_default();
            if let Some(before) = fence.limited.get_mut(topic).filter(|_| !changes.is_empty()) {
                before.extend(
                    changes.iter().filter_map(|(key, it)| Some((key.clone(), it.clone()?))),
                );
                // `mirror_back` may have lifted it already.
                let limited = [(topic.clone(), before.clone())].into();
                let own = Fence { limited, ..Fence::default() };
                if gaps(&self.migration.source, &own).await?.is_empty() {
                    changes.remove(LIMIT_CONFIG);
                }
                journal.enter(&wave);
                journal.record(Entry::FenceDecided { side: Side::Source, fence })?;
            }
            if !changes.is_empty() {
                let changes = [(ConfigResource::Topic(topic.clone()), changes)].into();
                let answer = self.migration.source.client.alter_configs(&changes).await.all();
                self.note(Code::ConfigNotReturned, topic, answer.map(drop))?;
            }
        }
        Ok(())
    }

    /// Commits the positions whose records are on the source.
    pub async fn commit(&mut self, look: &Look) -> Result<()> {
        let source = &self.migration.source;
        let destination = &self.migration.destination;
        let commits = &look.assessment.work.commits;
        let names = Vec::from_iter(commits.keys().cloned());
        let committed = destination.client.committed_offsets(&names).await.all();
        for (group, committed) in committed.map_err(|error| destination.failure(error))? {
            let offsets = commits[&group].iter().map(|(partition, position)| {
                let metadata =
                    committed.get(partition).map(|it| it.metadata.clone()).unwrap_or_default();
                // The destination's leader epochs mean nothing on the source.
                (
                    partition.clone(),
                    CommittedOffset { offset: position.0, leader_epoch: None, metadata },
                )
            });
            let answer =
                source.client.commit_offsets(&group, &GroupOffsets::from_iter(offsets)).await;
            self.note(Code::PositionNotReturned, &group, answer)?;
        }
        Ok(())
    }

    /// Looks again until the source shows the topics and configs that it has agreed to.
    pub async fn look_after_changes(&self, journal: &Journal, is_early: bool) -> Result<Look> {
        let began = Instant::now();
        loop {
            let look = self.look(journal.history()).await?;
            let is_agreed =
                |code, topic: &String| !self.refusals.contains_key(&(code, topic.clone()));
            let work = &look.assessment.work;
            let is_spreading = work.missing.iter().any(|it| is_agreed(Code::NotReturned, it))
                || work.configs.iter().any(|(topic, changes)| {
                    is_agreed(Code::ConfigNotReturned, topic)
                        && changes
                            .iter()
                            .any(|(key, (new, old))| !is_early || is_lenient(key, new, old))
                });
            if !is_spreading || began.elapsed() > SPREADING_TIME {
                return Ok(look);
            }
            sleep(PAUSE).await;
        }
    }
}

/// The destination's configs of a new topic, as far as the source knows their keys.
fn first_configs(topic: &str, old: &ClusterFacts, new: &ClusterFacts) -> BTreeMap<String, String> {
    let Some(configs) =
        new.configs.get(topic).into_iter().flatten().find_map(|it| it.values().next())
    else {
        return BTreeMap::new();
    };
    let known = old.configs.values().flatten().find_map(|leaders| leaders.values().next());
    let decisive = DECISIVE_CONFIGS
        .iter()
        .filter_map(|key| Some((key.to_string(), value(configs, key)?.into())));
    ferry_mirror::first_configs(decisive.chain(overrides(configs)).collect(), known)
}
