//! What is wrong with a wave, or with a whole migration.

use std::cmp::Reverse;

use ferry_wire::TopicPartition;
use ferry_wire::mirror::MirrorState;

use super::facts::{Partition, Share, StatusFacts};
use super::observations::LatestAnswer;
use super::trend::STALLED_AFTER;
use crate::clusters::fence;
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::{Cutover, History};
use crate::judge::is_accepted;
use crate::playbook::{Side, Wave, covers};
use crate::report::state::is_before_waves;
use crate::report::{Health, Problem, RunState};
use crate::words::{self, count, some_of};

pub struct Judge<'a> {
    pub facts: &'a StatusFacts,
    /// It is `None` for the whole migration.
    pub wave: Option<&'a Wave>,
    pub share: &'a Share<'a>,
}

impl Judge<'_> {
    /// The worst problem comes first.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::from_iter(self.facts.unreadable.clone());
        problems.extend(self.clusters());
        problems.extend(self.copies());
        problems.extend(self.missing_copies());
        problems.extend(self.copies_back());
        problems.extend(self.fences());
        problems.extend(self.halts());
        problems.extend(self.leaderless());
        problems.extend(self.open_findings());
        problems.extend(self.late_topics());
        problems.extend(self.late_clients());
        problems.sort_by_key(|problem| Reverse(problem.health));
        problems
    }

    fn history(&self) -> &History {
        &self.facts.files.history
    }

    fn name(&self) -> Option<&String> {
        self.wave.map(|wave| &wave.name)
    }

    /// What is cut over at one time, of all that is judged.
    fn parts(&self) -> Vec<(Option<&String>, &Cutover)> {
        let names = match (self.wave, &*self.facts.job().playbook.waves) {
            (None, waves @ [_, ..]) => waves.iter().map(|wave| Some(&wave.name)).collect(),
            _ => vec![self.name()],
        };
        names.into_iter().map(|name| (name, self.history().part(name))).collect()
    }

    fn is_promoted(&self) -> bool {
        self.parts().iter().all(|(_, it)| it.promotion().is_some() && !it.is_rolling_back())
    }

    /// Where these topics are, if several waves are judged.
    fn among<'t>(&self, topics: impl IntoIterator<Item = &'t String>) -> String {
        self.in_waves(Vec::from_iter(self.facts.waves_of(topics)))
    }

    fn in_waves(&self, waves: Vec<&String>) -> String {
        match waves.len() {
            _ if self.wave.is_some() => String::new(),
            0 => String::new(),
            1 => format!(" in wave {}", some_of(waves)),
            _ => format!(" in waves {}", some_of(waves)),
        }
    }

    fn clusters(&self) -> Vec<Problem> {
        let observations = &self.facts.observations;
        let mut problems = Vec::from_iter(silence(Side::Destination, &observations.mirror));
        problems.extend(silence(Side::Source, &observations.source).map(|problem| {
            if !self.is_promoted() {
                return problem;
            }
            let message = format!("{}. It is needed only to go back", problem.message);
            Problem::warning(message).because(problem.cause)
        }));
        if let Some(failure) = observations.clients.failure.as_ref().filter(|_| problems.is_empty())
        {
            let cause = Some(failure.message.clone());
            problems.push(Problem::warning("The clients cannot be seen").because(cause));
        }
        if let Some(failure) = observations.clients.current().and_then(|it| it.failures.first()) {
            problems.push(
                Problem::warning("Not all clients can be seen").because(Some(failure.clone())),
            );
        }
        if let Some(failure) = observations.moved.failure.as_ref().filter(|_| problems.is_empty()) {
            let problem = Problem::warning("What has moved cannot be checked");
            let has_moved = self.parts().iter().any(|(_, it)| it.promotion().is_some());
            problems.extend(has_moved.then(|| problem.because(Some(failure.message.clone()))));
        }
        let is_copying = self.share.copies.iter().any(|it| it.is_live());
        let errors = observations.mirror().filter(|_| is_copying).map(|it| &it.refresh_errors);
        if let Some(error) = errors.and_then(|errors| errors.first()) {
            let message = "The mirror cannot keep all topics, configs, groups and ACLs up to date";
            problems.push(Problem::warning(message).because(Some(error.clone())));
        }
        problems
    }

    fn copies(&self) -> Vec<Problem> {
        let those = |is_one: fn(&Partition) -> bool| {
            let found = Vec::from_iter(self.share.copies.iter().filter(|it| is_one(it)));
            let worst = found.first()?;
            let in_waves = self.among(found.iter().map(|it| &it.status.topic));
            let text =
                format!("{}{in_waves}, such as {}", count(found.len(), "partition"), worst.name());
            Some((text, worst.status.error.clone()))
        };
        let mut problems = Vec::new();
        if let Some((those, error)) = those(Partition::is_failing) {
            problems
                .push(Problem::critical(format!("The copy has FAILED for {those}")).because(error));
        }
        if let Some((those, _)) = those(|it| it.is_stalled) {
            let time = words::duration(STALLED_AFTER);
            problems.push(Problem::critical(format!(
                "The copy has stalled for over {time} on {those}"
            )));
        }
        if let Some((those, _)) = those(|it| it.state == MirrorState::Paused) {
            problems.push(Problem::warning(format!("The copy is paused for {those}")));
        }
        let is_unknown = |it: &Partition| {
            it.is_live()
                && it.status.lag.is_none()
                && !it.is_failing()
                && it.state != MirrorState::Paused
        };
        if let Some((those, _)) = those(is_unknown) {
            problems.push(Problem::warning(format!("The lag is unknown for {those}")));
        }
        problems
    }

    /// Finds topics that the journal takes to be mirrored, and that are not.
    fn missing_copies(&self) -> Option<Problem> {
        let history = self.history();
        let mirror = self.facts.observations.mirror.current()?;
        let is_expected = |wave: Option<&String>| {
            let cutover = history.part(wave);
            let began = history.last(wave, "discover_topics").map(|done| done.ended);
            began.is_some_and(|began| Some(began) < self.facts.observations.mirror.at)
                && history.last(wave, "delete_mirror").is_none()
                && !cutover.is_stop_decided
                && cutover.rolled_back.is_none()
                && !history.part(None).is_stop_decided
        };
        if mirror.is_none() {
            let is_missed = self.parts().iter().any(|(wave, _)| is_expected(*wave));
            return is_missed.then(|| Problem::critical("The mirror is gone from the destination"));
        }
        let stopped =
            self.share.copies.iter().filter(|it| !it.is_live() && it.status.partition == 0);
        // A wave that was rolled back may since have been renamed or split.
        let back = history.topics_rolled_back();
        let topics = stopped.map(|it| &it.status.topic).filter(|topic| {
            let wave = self.facts.wave_of(topic);
            is_expected(wave)
                && !self.facts.running.has(wave)
                && history.part(wave).switch.is_none()
                && !history.restarted.contains(*topic)
                && !back.contains(topic.as_str())
        });
        let topics = Vec::from_iter(topics);
        (!topics.is_empty()).then(|| {
            let in_waves = self.among(topics.iter().copied());
            let topics = some_of(topics);
            Problem::critical(format!(
                "The copy was stopped outside this playbook{in_waves}: {topics}"
            ))
        })
    }

    fn copies_back(&self) -> Vec<Problem> {
        let failing =
            self.facts.mirrored_back(self.name()).filter(|(_, it)| it.error_message.is_some());
        let (diverged, held_up): (Vec<_>, Vec<_>) =
            failing.partition(|(_, it)| it.diverged_at.known().is_some());
        let mut problems = Vec::new();
        for (failing, health, what) in [
            (diverged, Health::Critical, "The source can no longer have the same offsets in"),
            (held_up, Health::Warning, "The copy back is held up in"),
        ] {
            let Some((_, first)) = failing.first() else { continue };
            let message = format!("{what} {}", some_of(failing.iter().map(|it| it.0)));
            problems.push(Problem { health, message, cause: first.error_message.clone() });
        }
        if let Some(mirror) = self.facts.observations.mirror.current() {
            let is_listed = |topic: &str| {
                mirror.iter().any(|it| it.back.contains_key(&TopicPartition::new(topic, 0)))
            };
            let asked =
                self.history().mirrored_back.running().filter(|it| self.facts.has(self.name(), it));
            let missing = asked
                .filter(|it| !is_listed(it) && !self.facts.running.has(self.facts.wave_of(it)));
            let missing = some_of(missing);
            if !missing.is_empty() {
                problems.push(Problem::warning(format!("No longer mirrored back: {missing}")));
            }
            let gaps = mirror.iter().flat_map(|it| &it.gaps_back);
            let missed = gaps.filter(|it| it.is_trimmed && self.facts.has(self.name(), &it.topic));
            let missed = some_of(missed.map(|it| TopicPartition::new(&*it.topic, it.partition)));
            if !missed.is_empty() {
                let what = "Records were deleted before they were mirrored back";
                problems.push(Problem::warning(format!("{what} in {missed}")));
            }
        }
        problems
    }

    fn fences(&self) -> Vec<Problem> {
        let observations = &self.facts.observations;
        let sides = [
            (Side::Source, &observations.source_fences, observations.source.current().is_some()),
            (
                Side::Destination,
                &observations.destination_fences,
                observations.mirror.current().is_some(),
            ),
        ];
        // The brokers lift a size limit to mirror back, and report a write that then gets in.
        let is_opened = |topic: &String| {
            self.history().mirrored_back.topics.get(topic) == Some(&true)
                && self.history().cutovers().any(|it| it.source_fence.limited.contains_key(topic))
        };
        let problems = sides.into_iter().filter_map(|(side, seen, is_up)| {
            let mut fenced = self.parts();
            fenced.retain(|(_, cutover)| fence::of(cutover, side).is_some());
            if let Some(failure) = seen.failure.as_ref().filter(|_| is_up && !fenced.is_empty()) {
                let message = format!("The {side}'s fence cannot be seen");
                return Some(Problem::warning(message).because(Some(failure.message.clone())));
            }
            let gaps = seen.current()?;
            let open = Vec::from_iter(
                (fenced.iter().filter_map(|(wave, _)| gaps.get(&wave.cloned())).flatten())
                    .filter(|topic| side != Side::Source || !is_opened(topic)),
            );
            (!open.is_empty()).then(|| {
                let in_waves = self.among(open.iter().copied());
                let topics = some_of(open);
                Problem::critical(format!(
                    "The {side}'s fence is NOT in place on {topics}{in_waves}"
                ))
            })
        });
        problems.collect()
    }

    /// Work that has begun, and that no process is at. To stand between two waves is no halt.
    fn halts(&self) -> Vec<Problem> {
        let playbook = &self.facts.job().playbook;
        let history = self.history();
        let waves = self.wave.map_or(&*playbook.waves, std::slice::from_ref);
        let states = waves.iter().map(|wave| (&wave.name, self.facts.state(Some(wave))));
        let halted = states.filter(|(_, it)| it.state == RunState::Unfinished);
        let mut problems = Vec::from_iter(
            halted.map(|(name, it)| Problem::critical(format!("Wave {name} {}", it.phrase))),
        );
        if self.wave.is_some() || !problems.is_empty() {
            return problems;
        }
        let whole = self.facts.state(None);
        let shared = &history.part(None).progress;
        let is_between_waves = !playbook.waves.is_empty()
            && !is_before_waves(playbook, history)
            && playbook.steps.iter().any(|step| history.is_left(step, playbook));
        if whole.state == RunState::Unfinished && !is_between_waves {
            problems.push(Problem::critical(format!("The migration {}", whole.phrase)));
        } else if let Some(attempt) =
            shared.attempt.as_ref().filter(|_| whole.state == RunState::Unfinished)
        {
            problems
                .push(Problem::critical(format!("The shared step {} has not ended", attempt.step)));
        }
        problems
    }

    /// The mirror reports the partitions that it copies, but not those that have moved.
    fn leaderless(&self) -> Option<Problem> {
        let has_moved = |topic: &str| {
            self.facts.has(self.name(), topic)
                && self.history().part(self.facts.wave_of(topic)).promotion().is_some()
        };
        let partitions = self.facts.observations.leaderless.current()?.iter();
        let partitions = Vec::from_iter(partitions.filter(|it| has_moved(&it.topic)));
        let topics = Vec::from_iter(partitions.iter().map(|it| it.topic.to_string()));
        let message = format!(
            "The destination has no leader for {}{}",
            some_of(&partitions),
            self.among(&topics)
        );
        (!partitions.is_empty()).then(|| Problem::critical(message))
    }

    fn open_findings(&self) -> Option<Problem> {
        let open = self.facts.open_findings(self.name())?;
        let more =
            (open.len() > 1).then(|| format!(", and {}", count(open.len() - 1, "more finding")));
        let in_waves = self.among(open.iter().flat_map(|it| &it.topic));
        let first = &open.first()?.message;
        Some(Problem::critical(format!(
            "Open since the cutover{in_waves}: {first}{}",
            more.unwrap_or_default()
        )))
    }

    /// A wave that has been cut takes no more topics, though its team may think so.
    fn late_topics(&self) -> Option<Problem> {
        let playbook = &self.facts.job().playbook;
        let waveless =
            self.facts.topics.iter().filter(|(_, it)| it.is_selected && it.wave.is_none());
        let late = some_of(waveless.map(|it| it.0).filter(|topic| {
            let finding = Finding::of_topic(topic, "").coded(Code::NotMoved);
            playbook.wave_of(topic).is_some_and(|it| covers(self.name(), Some(&it.name)))
                && !is_accepted(&playbook.accept, &finding)
        }));
        let message = format!("Made on the source after the cutover, and so not moved: {late}");
        (!late.is_empty()).then(|| Problem::warning(message))
    }

    /// What such a client writes reaches nobody, and what it reads is old.
    fn late_clients(&self) -> Option<Problem> {
        let late = Vec::from_iter(self.share.clients.iter().filter(|it| it.is_late));
        let in_waves = self.among(late.iter().flat_map(|it| &it.topics));
        let names = some_of(late.iter().map(|it| &it.name));
        let message = format!("Still on the source after the cutover{in_waves}: {names}");
        (!late.is_empty()).then(|| Problem::warning(message))
    }
}

fn silence<T>(side: Side, seen: &LatestAnswer<T>) -> Option<Problem> {
    let failure = seen.failure.as_ref()?;
    let message = match seen.at {
        _ if failure.is_other_cluster => {
            format!("The {side} is not the cluster that the journal knows")
        }
        Some(time) => format!("The {side} has not answered since {}", words::time(time)),
        None => format!("The {side} does not answer"),
    };
    Some(Problem::critical(message).because(Some(failure.message.clone())))
}
