//! One look at both clusters, with the account that it gives.

use std::collections::BTreeMap;

use ferry_wire::TopicPartition;

use super::rules::Rules;
use crate::account::reversed::{self, Facts, Question, Reversed};
use crate::code::Code;
use crate::failure::Result;
use crate::journal::{Bounds, History, Return};
use crate::migration::Migration;
use crate::observe;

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
    pub facts: Facts,
    pub reversed: Reversed,
}

impl Rollback<'_> {
    pub fn question<'h>(&'h self, history: &'h History) -> Question<'h> {
        Question::new(self.migration.whole, history, self.wave, &self.refusals)
    }

    pub async fn look(&self, history: &History) -> Result<Look> {
        let question = self.question(history);
        let facts = observe::reversed::facts(self.migration, &question).await?;
        Ok(Look { reversed: reversed::draw(&question, &facts), facts })
    }
}

impl Look {
    /// Each partition that goes back, with its offsets on the source and on the destination.
    pub fn partitions(&self) -> impl Iterator<Item = (&TopicPartition, &Return, Bounds, Bounds)> {
        self.reversed.work.partitions.iter().filter_map(|(place, back)| {
            let [old, new] = [&self.facts.source, &self.facts.destination]
                .map(|side| side.as_ref().ok()?.bounds.get(place)?.as_ref().ok().copied());
            Some((place, back, old?, new?))
        })
    }

    pub fn rules(&self, topic: &str) -> Rules {
        let configs = self.facts.source.iter().filter_map(|source| source.configs.get(topic));
        Rules::of(configs.flatten().flat_map(|leaders| leaders.values()))
    }
}
