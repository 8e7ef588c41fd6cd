//! Gathers the account's facts, at a fixed number of requests for each broker. It changes nothing.

mod access;
mod cluster;
mod identity;
pub mod reversed;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use ferry_client::ClientError;
use ferry_wire::TopicPartition;

use crate::account::{self, Account, Aspects, Cluster, Facts, Occasion, Pair, Question, Unseen};
use crate::checks;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::migration::{Migration, Mirror};
use crate::site::{Site, is_denied};
pub use access::is_denied_topic;
pub use identity::{QuotaPairs, UserPairs, needs_zookeeper};

/// A failover does not wait long for a source that is probably gone.
pub const FORCED_SOURCE_TIMEOUT: Duration = Duration::from_secs(5);

impl Migration<'_> {
    /// The question of this occasion, about this migration's wave.
    pub fn question<'h>(&self, history: &'h History, occasion: Occasion) -> Question<'h> {
        let mut question = Question::new(self.whole, history, occasion);
        question.wave.clone_from(&self.playbook.wave);
        question.focus.clone_from(&self.focus);
        question
    }

    /// Draws the account of everything.
    pub async fn account(&self, history: &History, occasion: Occasion) -> Result<Account> {
        self.account_of(history, occasion, Aspects::ALL).await
    }

    /// Draws the account of the topics and these aspects.
    pub async fn account_of(
        &self,
        history: &History,
        occasion: Occasion,
        aspects: Aspects,
    ) -> Result<Account> {
        let mut question = self.question(history, occasion);
        question.aspects = aspects;
        Ok(account::draw(&question, &facts(self, &question).await?))
    }
}

/// Fails only if a cluster is not the journal's. Any other failure is a fact.
pub async fn facts(migration: &Migration<'_>, question: &Question<'_>) -> Result<Facts> {
    let time = SystemTime::now();
    let mut whole = migration.for_part(migration.whole);
    if question.is_forced(None) {
        whole.source = whole.source.impatient(FORCED_SOURCE_TIMEOUT);
    }
    let reach = async |site: &Site| or_unseen(site.pinned_id(question.history).await);
    let (source, destination) = tokio::try_join!(reach(&whole.source), reach(&whole.destination))?;
    let mirror = match destination {
        Ok(_) => mirror(&whole, question).await.map_err(Unseen::from),
        Err(unseen) => Err(unseen),
    };
    let destination = match &mirror {
        Ok(mirror) => cluster::look(&whole.destination, question, mirror).await,
        Err(unseen) => Err(unseen.clone()),
    };
    let mirror = mirror.unwrap_or_default();
    let source = match source {
        Ok(_) => cluster::look(&whole.source, question, &mirror).await,
        Err(unseen) => Err(unseen),
    };

    let mut facts = Facts {
        time,
        source,
        destination,
        mirror,
        only_aborted: BTreeSet::new(),
        users: None,
        quotas: None,
    };
    if let (Ok(source), Ok(destination)) = (&facts.source, &facts.destination) {
        facts.only_aborted =
            only_aborted(&whole, question, &facts.mirror, source, destination).await;
        if question.aspects.identity {
            (facts.users, facts.quotas) = identity::look(&whole, question.history).await;
        }
    }
    Ok(facts)
}

async fn mirror(whole: &Migration<'_>, question: &Question<'_>) -> Result<Mirror> {
    // Once the journal has every cut, Apache Kafka may have taken the destination over.
    if question.is_over() && !whole.destination.can_mirror().await? {
        return Ok(Mirror::default());
    }
    Ok(whole.mirror_of(|_| true).await?.unwrap_or_default())
}

/// A stranger at a cluster's address ends the command, since the journal says nothing about it.
fn or_unseen<T>(looked: Result<T>) -> Result<account::Seen<T>> {
    match looked {
        Err(failure) if failure.is_stranger => Err(failure),
        looked => Ok(looked.map_err(Unseen::from)),
    }
}

/// A transaction that was open at the cut ends on the source later, with a marker.
async fn only_aborted(
    whole: &Migration<'_>,
    question: &Question<'_>,
    mirror: &Mirror,
    source: &Cluster,
    destination: &Cluster,
) -> BTreeSet<TopicPartition> {
    let mut found = BTreeSet::new();
    for (place, now) in source.bounds.iter().filter_map(|(at, it)| Some((at, *it.as_ref().ok()?))) {
        let cut = question.cut(place, mirror);
        if let Some(at_cut) = cut.and_then(|cut| cut.source).filter(|it| it.stable < it.end)
            && at_cut.written < now.written
            && now.written == now.end
            && let Some(Ok(copy)) = destination.bounds.get(place)
        {
            let pair = Pair { source: now, destination: *copy, cut };
            // What cannot be read counts as a write.
            if checks::only_aborts_follow(whole, place, pair, at_cut).await.unwrap_or(false) {
                found.insert(place.clone());
            }
        }
    }
    found
}

impl From<Failure> for Unseen {
    fn from(failure: Failure) -> Self {
        Self { why: failure.message, is_denied: false, is_passing: failure.is_passing }
    }
}

impl Site {
    fn unseen(&self, error: ClientError) -> Unseen {
        Unseen { is_denied: is_denied(&error), ..self.failure(error).into() }
    }
}
