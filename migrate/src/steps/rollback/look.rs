//! One look at both clusters, with the account that it gives.

use std::collections::BTreeMap;

use ferry_wire::TopicPartition;

use crate::clusters::Migration;
use crate::clusters::observe::rollback;
use crate::code::Code;
use crate::failure::Result;
use crate::journal::{Bounds, History, Return};
use crate::judge::rollback::{Assessment, RollbackFacts, RollbackQuery, TopicLimits, draw};

/// How many partitions are read or written at one time. Each holds a few megabytes.
pub const AT_ONCE: usize = 16;

/// One rollback, from its first look to its last.
pub struct Rollback<'a> {
    pub migration: &'a Migration<'a>,
    /// The only wave that goes back, if not all do.
    pub wave: Option<&'a str>,
    /// Why the source refused to take something back.
    pub refusals: BTreeMap<(Code, String), String>,
}

pub struct Look {
    pub facts: RollbackFacts,
    pub assessment: Assessment,
}

impl Rollback<'_> {
    pub fn query<'h>(&'h self, history: &'h History) -> RollbackQuery<'h> {
        RollbackQuery::new(self.migration.whole, history, self.wave, &self.refusals)
    }

    pub async fn look(&self, history: &History) -> Result<Look> {
        let query = self.query(history);
        let facts = rollback::facts(self.migration, &query).await?;
        Ok(Look { assessment: draw(&query, &facts), facts })
    }
}

impl Look {
    /// Returns each partition that goes back, with its offsets on the source and on the
    /// destination.
    pub fn partitions(&self) -> impl Iterator<Item = (&TopicPartition, &Return, Bounds, Bounds)> {
        self.assessment.work.partitions.iter().filter_map(|(partition, back)| {
            let [old, new] = [&self.facts.source, &self.facts.destination]
                .map(|side| side.as_ref().ok()?.bounds.get(partition)?.as_ref().ok().copied());
            Some((partition, back, old?, new?))
        })
    }

    pub fn limits(&self, topic: &str) -> TopicLimits {
        let configs = self.facts.source.iter().filter_map(|source| source.configs.get(topic));
        TopicLimits::of(configs.flatten().flat_map(|leaders| leaders.values()))
    }
}
