//! The account of the waves that have moved. Their own runs have ended, so nothing else would
//! notice what has gone wrong with them since.

use std::collections::BTreeSet;
use std::time::SystemTime;

use super::files::Files;
use crate::clusters::Migration;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::Running;
use crate::judge::{Aspects, Focus, Occasion};

/// Each wave that stands promoted with no command at work on it, and when it was cut.
pub type AtRest = BTreeSet<(Option<String>, SystemTime)>;

pub fn at_rest(files: &Files, running: &Running) -> AtRest {
    let parts = files.history.parts().filter(|(wave, it)| {
        let is_moved = it.promotion().is_some() && !it.is_rolling_back();
        is_moved && files.job.covers(wave.as_ref()) && !running.has(wave.as_ref())
    });
    parts.filter_map(|(wave, it)| Some((wave.clone(), it.stopped_at?))).collect()
}

pub struct Moved {
    pub waves: AtRest,
    /// Each is about a topic.
    pub open: Vec<Finding>,
}

impl Moved {
    pub async fn look(migration: &Migration<'_>, files: &Files, waves: AtRest) -> Result<Self> {
        if waves.is_empty() {
            return Ok(Self { waves, open: Vec::new() });
        }
        let mut others =
            BTreeSet::from_iter(migration.whole.waves.iter().map(|it| it.name.clone()));
        waves.iter().flat_map(|it| &it.0).for_each(|wave| _ = others.remove(wave));
        let migration = Migration { focus: Focus::AllBut(others), ..migration.clone() };
        // Users and quotas belong to no wave, and only a run carries their changes over.
        let aspects = Aspects { identity: false, ..Aspects::ALL };
        let account = migration.account_of(&files.history, Occasion::End, aspects).await?;
        let open = Vec::from_iter(account.open_items().map(|it| it.finding.clone()));
        let (unseen, mut open): (Vec<_>, Vec<_>) = open
            .into_iter()
            .partition(|it| matches!(it.code, Some(Code::Unseen | Code::Permission)));
        open.retain(|it| it.topic.is_some());
        match unseen.into_iter().next().filter(|_| open.is_empty()) {
            Some(unseen) => Err(Failure::unfinished(unseen.message)),
            None => Ok(Self { waves, open }),
        }
    }
}
