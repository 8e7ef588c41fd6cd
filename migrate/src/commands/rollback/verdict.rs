//! What a rollback's last account allows it to write down, and to say.

use std::collections::BTreeSet;

use crate::clusters::fence::Fences;
use crate::code::Code;
use crate::commands::summary::mirror_state;
use crate::failure::Result;
use crate::journal::{Cutover, Entry, History, Journal, Outcome, Positions};
use crate::judge::{Kind, Summary};
use crate::playbook::{Playbook, covers};
use crate::steps::rollback::{Look, Rollback};
use crate::words::some_of;

pub fn record(rollback: &Rollback<'_>, look: &Look, journal: &mut Journal) -> Result<()> {
    let account = &look.assessment.account;
    let work = &look.assessment.work;
    if !work.settled_positions.is_empty() || !work.settled_configs.is_empty() {
        let positions = work.settled_positions.clone();
        let configs = work.settled_configs.clone();
        journal.record(Entry::Settled { positions, configs })?;
    }
    // The next run must know that these groups were handed over at a later position.
    let waves = rollback.migration.whole.waves.iter().map(|wave| Some(wave.name.clone()));
    let waves = waves.filter(|wave| covers(rollback.wave, wave.as_ref()));
    for wave in waves.chain([None]) {
        let Some(cutover) = journal.history().cutover_of(wave.as_ref()) else { continue };
        let mut moved: Positions = cutover.moved_groups.clone();
        for (group, positions) in &mut moved {
            for (partition, position) in &mut positions.0 {
                *position =
                    *work.moved_on.get(group).and_then(|it| it.get(partition)).unwrap_or(position);
            }
        }
        if moved != cutover.moved_groups {
            journal.enter(&wave);
            journal.record(Entry::GroupsMoved(moved))?;
        }
    }

    if account.open_items().next().is_none() {
        call_off(rollback, look, journal)?;
    }

    // Applications may return once the records are back, whatever else is open.
    let is_waiting = |wave: &Option<String>| {
        let has_records = look
            .partitions()
            .any(|(_, back, _, new)| back.wave == *wave && back.next.max(new.start) < new.written);
        has_records || !work.obstacles.is_empty() || !work.commits.is_empty()
    };
    for wave in work.promoted.iter().filter(|wave| !is_waiting(wave)) {
        let outcome =
            Outcome::proof(look.assessment.claim(wave, &rollback.query(journal.history())));
        let cutover = journal.history().cutover_of(wave.as_ref());
        if cutover.is_some_and(|it| {
            it.destination_fence.is_some() && it.rolled_back.as_ref() != Some(&outcome)
        }) {
            journal.enter(wave);
            journal.record(Entry::RolledBack(outcome))?;
        }
    }
    let is_closed = account.open_items().next().is_none();
    for wave in work.promoted.iter().filter(|wave| wave.is_some()) {
        let is_closed = !account.open_items().any(|item| item.wave.is_none() || item.wave == *wave);
        let claim =
            journal.history().part(wave.as_ref()).rolled_back.as_ref().filter(|_| is_closed);
        let proven = Vec::from_iter(claim.map(|it| it.message.clone()));
        journal.enter(wave);
        journal.record(Entry::WaveAccounted { is_closed, proven })?;
    }
    if work.promoted.is_empty() || rollback.wave.is_some() {
        return Ok(());
    }
    let is_back =
        |wave: &Option<String>| journal.history().part(wave.as_ref()).rolled_back.is_some();
    if work.promoted.iter().all(is_back) && !journal.history().is_all_rolled_back {
        journal.record(Entry::AllRolledBack)?;
    }
    if is_closed == journal.history().is_in_doubt {
        journal.record(Entry::Accounted { is_closed })?;
    }
    Ok(())
}

/// Ends the waves that were not promoted. Their groups are back, so the next run moves them anew.
fn call_off(rollback: &Rollback<'_>, look: &Look, journal: &mut Journal) -> Result<()> {
    let groups = look.facts.destination.as_ref().ok().and_then(|it| it.groups.as_ref().ok());
    for part in rollback.migration.whole.parts() {
        let Cutover { progress, moved_groups, .. } = journal.history().part(part.wave.as_ref());
        let is_covered = covers(rollback.wave, part.wave.as_ref());
        let is_left_open =
            (progress.has_begun() || progress.failed.is_some()) && !progress.is_called_off;
        if !is_covered || !is_left_open || look.assessment.work.promoted.contains(&part.wave) {
            continue;
        }
        let positions = moved_groups.keys().filter_map(|name| {
            Some((name.clone(), groups?.get(name)?.as_ref().ok()?.positions.clone()))
        });
        let positions = positions.collect();
        let steps = Vec::from_iter(part.steps_of(part.wave.as_deref()));
        let moved_at = progress.finished.iter().position(|it| it.step == "move_groups");
        journal.enter(&part.wave);
        if let Some(index) = moved_at {
            // A question or a script just before it is what stops the consumers.
            let is_prepared = steps[..index].last().is_some_and(|it| it.action.hands_over());
            journal.record(Entry::WaveRewound { to: index - usize::from(is_prepared) })?;
        }
        journal.record(Entry::CalledOff { positions })?;
    }
    Ok(())
}

/// Sums up a rollback that leaves nothing open, for one of `parts` or for all. Without `look`, the
/// destination did not answer.
pub fn summary(
    rollback: &Rollback<'_>,
    parts: &[Playbook],
    wave: Option<&String>,
    look: Option<&Look>,
    history: &History,
    fences: &Fences,
) -> Summary {
    let parts: Vec<_> = parts.iter().filter(|it| covers(wave, it.wave.as_ref())).collect();
    let mut query = rollback.query(history);
    query.wave = wave.map(String::as_str);
    let mut summary = look.map(|it| it.assessment.summary(&query)).unwrap_or_default();
    let is_seen = look.is_some_and(|it| it.facts.destination.is_ok());
    let is_promoted =
        |part: &&Playbook| look.is_some_and(|it| it.assessment.work.promoted.contains(&part.wave));
    let states = parts.iter().map(|part| {
        let wave = part.wave.as_ref().map(|wave| format!("Wave {wave}: ")).unwrap_or_default();
        let state = match look.filter(|_| is_promoted(part)) {
            Some(look) if is_seen && !has_given_up_records(look) => {
                "The source has the destination's records."
            }
            Some(_) => "The source has the destination's records, but for what `accept` gives up.",
            None if is_seen => {
                "Nothing was promoted, and the source has no fence of this run. The mirror is left as it is."
            }
            None => "This run stopped no mirror, and the source has no fence of it.",
        };
        format!("{wave}{state}{}", fences.sentences(&part.wave))
    });
    let name = &query.playbook.name;
    let states = Vec::from_iter(states).join(" ");
    let (what, whose) = match wave {
        Some(wave) => (format!("Wave {wave} of {name}"), "Its applications"),
        None => (name.clone(), "Applications"),
    };
    summary.message = format!("{what} is rolled back. {states} {whose} can use the source.");

    if let Some(look) = look {
        let shifted = look
            .partitions()
            .filter(|(_, back, ..)| back.has_shifted() && covers(wave, back.wave.as_ref()));
        let shifted = some_of(shifted.map(|(partition, ..)| partition));
        if !shifted.is_empty() {
            let what = "records went back at other offsets, so checkpoints kept outside Kafka since the cut are wrong; the offset map translates them";
            summary.warnings.insert(0, format!("{what} ({shifted})"));
        }
        let copied = look.partitions().filter(|(_, back, ..)| !back.runs.is_empty());
        let mut topics: BTreeSet<_> = copied.map(|(partition, ..)| &*partition.topic).collect();
        topics.retain(|topic| !look.limits(topic).keeps_times);
        if !topics.is_empty() {
            let what = "records that went back lost their times, to LogAppendTime or an old format";
            summary.warnings.push(format!("{what} ({})", some_of(topics)));
        }
    }
    if !is_seen {
        let what = "the destination was not asked whether someone else has stopped the mirror";
        summary.warnings.push(what.to_owned());
    }
    summary.warnings.extend(fences.warnings());
    summary
}

fn has_given_up_records(look: &Look) -> bool {
    let mut items = look.assessment.account.items.iter();
    items.any(|item| {
        matches!(item.kind, Kind::Topic | Kind::Partition)
            && item.finding.code.is_some_and(Code::is_open)
    })
}

/// Where a rollback that failed has left things. `writable` was stopped behind the journal's back.
pub fn state_after_failure(
    playbook: &Playbook,
    wave: Option<&String>,
    history: &History,
    fences: &Fences,
    writable: &[String],
) -> String {
    let mut parts = history.parts_in(wave);
    if writable.is_empty() || parts.any(|(_, cutover)| cutover.destination_fence.is_some()) {
        return mirror_state(playbook, wave, history, fences);
    }
    let fences: String = playbook.parts().iter().map(|part| fences.sentences(&part.wave)).collect();
    format!(
        "The mirror is stopped, and the destination takes writes, on {}.{fences}",
        some_of(writable)
    )
}
