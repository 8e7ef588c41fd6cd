//! `copy_users` and `copy_quotas`. Once one has run, it is repeated until the last promotion.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::clusters::Migration;
use crate::clusters::observe::{QuotaPairs, UserPairs};
use crate::failure::{Exit, Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, History, Journal, Ledger, Outcome, Turn};
use crate::judge::{Comparison, Counterparts};
use crate::playbook::Action;
use crate::words::count;

/// Every broker learns of a change well within this.
const SPREADING_TIME: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What would make the destination follow the source.
#[derive(Debug, Default, PartialEq)]
struct Changes<'a> {
    put: Vec<&'a String>,
    remove: Vec<&'a String>,
    /// The ledger once that is done.
    ledger: Ledger,
}

impl<'a> Changes<'a> {
    /// `may_put` says whether a subject is one for this migration to set.
    fn new(
        copies: &'a Counterparts,
        ledger: &Ledger,
        history: &History,
        may_put: impl Fn(&String) -> bool,
    ) -> Self {
        let is_in_use = history.stops().next().is_some();
        let mut changes = Self::default();
        for (subject, copy) in copies {
            let copied = ledger.get(subject);
            if copy.version.is_none() {
                changes.remove.extend(copied.map(|_| subject));
            } else if copy.destination != Comparison::Unsupported && may_put(subject) {
                // Once applications use the destination, a change made there stays.
                let is_owners = is_in_use && copied == Some(&copy.version);
                if copy.destination != Comparison::Equal && !is_owners {
                    changes.put.push(subject);
                }
                changes.ledger.insert(subject.clone(), copy.version.clone());
            }
        }
        changes
    }

    /// The ledger while the changes are under way, so that a crash cannot lose whose they are.
    fn pending(&self) -> Ledger {
        let changing = self.put.iter().chain(&self.remove).map(|it| ((*it).clone(), None));
        self.ledger.clone().into_iter().chain(changing).collect()
    }

    fn is_empty(&self) -> bool {
        self.put.is_empty() && self.remove.is_empty()
    }
}

pub async fn copy_quotas(migration: &Migration<'_>, journal: &mut Journal) -> Result<Outcome> {
    let _turn = journal.turn(Turn::Identity).await?;
    let destination = &migration.destination;
    let mut deadline = None;
    loop {
        let QuotaPairs { copies, limits } = QuotaPairs::read(migration).await?;
        let changes = Changes::new(&copies, &journal.history().quotas, journal.history(), |_| true);
        if changes.is_empty() {
            let copied = changes.ledger.len();
            if changes.ledger != journal.history().quotas {
                journal.record(Entry::QuotasCopied(changes.ledger))?;
            }
            return Ok(match copied {
                0 => Outcome::new("the source has no quota to copy"),
                _ => Outcome::new(format!("copied {}, and read them back", count(copied, "quota"))),
            });
        }
        refuse_endless(&changes, &mut deadline)?;
        journal.record(Entry::QuotasCopied(changes.pending()))?;
        let mut altered = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (entity, key, limit) in changes.put.iter().chain(&changes.remove).map(|it| &limits[*it])
        {
            altered.entry(entity.clone()).or_default().insert(key.clone(), *limit);
        }
        destination.client.alter_quotas(&altered).await.map_err(|it| destination.failure(it))?;
        sleep(POLL_INTERVAL).await;
    }
}

pub async fn copy_users(
    migration: &Migration<'_>,
    journal: &mut Journal,
    replace: bool,
) -> Result<Outcome> {
    let _turn = journal.turn(Turn::Identity).await?;
    let destination = &migration.destination;
    let mut deadline = None;
    loop {
        let UserPairs { copies, credentials, on_destination } = UserPairs::read(migration).await?;
        if migration.playbook.source.zookeeper.is_none() {
            return require_names(&copies);
        }
        let history = journal.history();
        let is_theirs = |subject: &&String| {
            let differs = copies[*subject].destination == Comparison::Different;
            differs && !replace && !history.users.contains_key(*subject)
        };
        let kept: BTreeSet<_> = credentials.keys().filter(is_theirs).cloned().collect();
        let changes = Changes::new(&copies, &history.users, history, |it| !kept.contains(it));
        if changes.is_empty() {
            let copied = changes.ledger.len();
            if (&changes.ledger, &kept) != (&history.users, &history.kept_users) {
                journal.record(Entry::UsersCopied { copied: changes.ledger, kept })?;
            }
            return Ok(match credentials.len() {
                0 => Outcome::new("the source has no SCRAM user"),
                _ => Outcome::new(format!("copied {}", count(copied, "SCRAM credential"))),
            });
        }
        refuse_endless(&changes, &mut deadline)?;
        journal.record(Entry::UsersCopied { copied: changes.pending(), kept })?;
        let new: Vec<_> = changes.put.iter().map(|it| credentials[*it].clone()).collect();
        UserPairs::import(destination, &new).await?;
        for (user, mechanism) in changes.remove.iter().map(|it| &on_destination[*it]) {
            let deleted = destination.client.delete_scram_credential(user, *mechanism).await;
            deleted.map_err(|error| destination.failure(error))?;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// The time counts from the first try.
fn refuse_endless(changes: &Changes<'_>, deadline: &mut Option<Instant>) -> Result<()> {
    let deadline = *deadline.get_or_insert(Instant::now() + SPREADING_TIME);
    match changes.put.iter().chain(&changes.remove).next() {
        Some(subject) if Instant::now() > deadline => Err(Failure::unfinished(format!(
            "the destination does not show the change to {subject}"
        ))),
        _ => Ok(()),
    }
}

/// Without ZooKeeper only the names can be compared.
fn require_names(copies: &Counterparts) -> Result<Outcome> {
    let missing = copies.iter().filter(|(_, copy)| copy.destination == Comparison::Absent);
    let missing: Vec<_> = missing
        .map(|(subject, _)| Finding::new(format!("the destination lacks {subject}")))
        .collect();
    if !missing.is_empty() {
        return Err(Failure::found("the destination lacks users whose passwords cannot be read")
            .findings(missing)
            .remedy("Give `source.zookeeper`, or create these users on the destination."));
    }
    Ok(Outcome::new(match copies.values().filter(|copy| copy.version.is_some()).count() {
        0 => "the source has no SCRAM user".to_owned(),
        all => format!("found {} on both sides", count(all, "SCRAM credential")),
    }))
}

/// Repeats `copy_users` and `copy_quotas`, if they have run. The account names what they refuse.
pub(super) async fn follow_identity(
    migration: &Migration<'_>,
    journal: &mut Journal,
) -> Result<()> {
    let history = journal.history();
    let done = || migration.whole.steps.iter().filter(|step| history.done(step).is_some());
    let has_quotas = done().any(|step| step.action == Action::CopyQuotas);
    let mut users = done().filter_map(|step| match step.action {
        Action::CopyUsers { replace } => Some(replace),
        _ => None,
    });
    let users = users.next_back();
    let mut results = Vec::new();
    if let Some(replace) = users {
        results.push(copy_users(migration, journal, replace).await);
    }
    if has_quotas {
        results.push(copy_quotas(migration, journal).await);
    }
    results
        .into_iter()
        .filter_map(Result::err)
        .find(|it| it.exit != Exit::Found)
        .map_or(Ok(()), Err)
}
