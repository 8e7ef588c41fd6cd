//! Plays one seed: runs `migrate` through its plan, and asks the oracle at each exit.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use ferry_wire::security::{Acl, Operation, ResourceType, WILDCARD};
use kafka_protocol::ResponseError;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use crate::change::{Change, Side};
use crate::chooser::{Chooser, HIDDEN, Phase, Risk};
use crate::cluster::{Cluster, DESTINATION_USER, SOURCE_USER, Security};
use crate::model::Model;
use crate::oracle::{self, Difference};
use crate::plan::{FIRST_WAVE, Plan, Rollback, WAVE_NAMES};
use crate::process::{LOG, Migrate, NAME, PLAYBOOK, Progress};
use crate::rights::Holder;

const LOG_LINES_SHOWN: usize = 40;
const DIFFERENCES_SHOWN: usize = 10;

/// Returns a line on what happened, or the whole story if the promise was broken.
pub fn play(seed: u64) -> Result<String, String> {
    let (began, mut scenario) = (Instant::now(), Scenario::new(seed));
    let Err(panic) = catch_unwind(AssertUnwindSafe(|| scenario.play())) else {
        let (risks, exits) = (scenario.taken, scenario.exits.join(", "));
        return Ok(format!(
            "{:?}, {risks:?}; {exits}; {:.0?}",
            scenario.plan.security,
            began.elapsed()
        ));
    };
    let why = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    let log = fs::read_to_string(scenario.folder.path().join(LOG)).unwrap_or_default();
    let lines = Vec::from_iter(log.lines());
    Err(format!(
        "{}\n\nWhat happened:\n{}\n\nThe last words of migrate:\n{}",
        why.unwrap_or_default(),
        scenario.story.join("\n"),
        lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
    ))
}

struct Scenario {
    plan: Plan,
    chooser: Chooser,
    model: Model,
    source: Cluster,
    destination: Cluster,
    folder: TempDir,
    /// Earlier gaps have had their changes. A run that comes by them again just goes on.
    next_gap: usize,
    /// The risks that have happened. While there is none, every command must exit 0.
    taken: Vec<Risk>,
    story: Vec<String>,
    exits: Vec<String>,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let plan = Plan::new(seed, &mut random);
        let refresh = if plan.refreshes_often { "300" } else { "600000" };
        let settings = [("mirror.metadata.refresh.interval.ms", refresh)];
        Self {
            chooser: Chooser::new(random, plan.security),
            model: Model::default(),
            source: Cluster::start(plan.security, &[]),
            destination: Cluster::start(plan.security, &settings),
            folder: TempDir::new().unwrap(),
            next_gap: 0,
            taken: Vec::new(),
            story: vec![format!("security: {:?}; {settings:?}", plan.security)],
            exits: Vec::new(),
            plan,
        }
    }

    fn play(&mut self) {
        self.prepare();
        let mut failures = 0;
        // An operator whose run has failed tries once more, and believes that exit code too.
        while failures < 2 {
            let Some(code) = self.run() else {
                if !self.roll_back() || !self.model.waves.is_empty() {
                    return;
                }
                continue;
            };
            if self.is_success("run", code) {
                self.judge_migration();
                break;
            }
            failures += 1;
        }
        if self.model.is_over && self.plan.verifies {
            let code = self.start(&["verify"]).finish();
            if self.is_success("verify", code) {
                self.judge_migration();
            }
        }
        if self.model.is_over {
            self.disturb(self.plan.gap_after_exit());
        }
        if self.plan.rollback.is_some() {
            self.roll_back();
        } else if failures < 2 {
            self.require_writable(Side::Destination, None);
        }
    }

    fn prepare(&mut self) {
        let write = |name: &str, text: String| fs::write(self.folder.path().join(name), text);
        write(PLAYBOOK, self.plan.playbook(&self.source.address, &self.destination.address))
            .unwrap();
        let sides = [
            (Side::Source, "source", SOURCE_USER),
            (Side::Destination, "destination", DESTINATION_USER),
        ];
        for (_, cluster, user) in sides {
            let login = self.plan.security.login(user).into_iter();
            let lines = login.map(|(key, value)| format!("{key}={value}\n"));
            write(&format!("{cluster}.properties"), lines.collect()).unwrap();
        }
        if self.plan.security == Security::LeastRights {
            for (side, cluster, user) in sides {
                let principal = &format!("User:{user}");
                let holder = Holder { cluster, principal, topic: WILDCARD, playbook: NAME };
                let mut acls = holder.acls(&self.plan.purposes());
                if side == Side::Source {
                    acls.push(Acl::deny(principal, Operation::All, ResourceType::Topic, HIDDEN));
                }
                self.apply(side, acls.into_iter().map(Change::Grant).collect(), false);
            }
        }
        let beginning = self.chooser.beginning();
        self.apply(Side::Source, beginning, false);
    }

    fn start(&self, arguments: &[&str]) -> Migrate {
        Migrate::start(self.folder.path(), arguments)
    }

    /// Returns the exit code, or `None` if the run was ended for its rollback.
    fn run(&mut self) -> Option<i32> {
        let mut migrate = self.start(&["run"]);
        loop {
            let gap = match migrate.wait() {
                Progress::Exit(code) => return Some(code),
                Progress::Gap(gap) => gap,
            };
            if gap < self.next_gap {
                migrate.go_on();
                continue;
            }
            self.enter(gap);
            self.disturb(gap);
            if self.plan.rollback.is_some_and(|it| it.gap == gap) {
                assert_eq!(migrate.finish(), 1, "a hook that fails ends the run");
                return None;
            }
            migrate.go_on();
            if let Some(&entries) = self.plan.kills.get(&gap) {
                self.story.push(format!("  kill -9 after {entries} entries in the journal"));
                if let Some(code) = migrate.kill_after(entries) {
                    return Some(code);
                }
                migrate = self.start(&["run"]);
            }
        }
    }

    /// Tells the model what the step before this gap has done.
    fn enter(&mut self, gap: usize) {
        assert_eq!(gap, self.next_gap, "a step was skipped");
        self.next_gap += 1;
        self.story.extend(gap.checked_sub(1).map(|step| format!("{:?}", self.plan.steps[step])));
        self.model.is_copying = gap >= self.plan.copy_gap();
        let cuts = self.plan.cut_gaps();
        if let Some(wave) = cuts.iter().position(|cut| *cut == gap) {
            self.model.cut(wave, if wave + 1 < cuts.len() { FIRST_WAVE } else { "" });
        }
    }

    fn disturb(&mut self, gap: usize) {
        let is_busy = gap == 0 || self.plan.cut_gaps().contains(&gap);
        for _ in 0..self.chooser.random.random_range(if is_busy { 3..9 } else { 0..4 }) {
            let (side, changes) = self.chooser.harmless(&self.model);
            self.apply(side, changes, false);
        }
        for (from, risk) in std::mem::take(&mut self.plan.risks) {
            let tries = if from <= gap { 10 } else { 0 };
            let Some(changes) = (0..tries).find_map(|_| self.chooser.risky(&self.model, risk))
            else {
                self.plan.risks.push((from, risk));
                continue;
            };
            self.story.push(format!("  {risk:?}"));
            let is_meddling = risk.side == Side::Destination && risk.phase == Phase::BeforeCut;
            if self.apply(risk.side, changes, is_meddling) > 0 {
                self.taken.push(risk);
            } else if !is_meddling {
                self.plan.risks.push((from, risk));
            }
        }
    }

    /// Makes the changes up to one that is refused, and returns how many it made. A copy may refuse
    /// whoever meddles with it.
    fn apply(&mut self, side: Side, changes: Vec<Change>, is_meddling: bool) -> usize {
        for (made, change) in changes.iter().enumerate() {
            self.story.push(format!("  {side:?}: {change}"));
            let Err(error) = self.cluster(side).apply(change) else {
                self.model.apply(side, change);
                continue;
            };
            self.story.push(format!("    refused: {error}"));
            let is_fenced =
                side == Side::Source && error.kind() == Some(ResponseError::MessageTooLarge);
            assert!(is_fenced || is_meddling || !self.taken.is_empty(), "{change}: {error}");
            return made;
        }
        changes.len()
    }

    fn cluster(&self, side: Side) -> &Cluster {
        match side {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }

    /// Returns whether it succeeded.
    fn roll_back(&mut self) -> bool {
        let Rollback { wave, kill, .. } = self.plan.rollback.take().unwrap();
        let work = self.chooser.work_to_undo(&self.model);
        self.apply(Side::Destination, work, false);
        let mut arguments = vec!["rollback", "--yes"];
        arguments.extend(wave.iter().flat_map(|wave| ["--wave", WAVE_NAMES[*wave]]));
        self.story.push(format!("{arguments:?}, with a kill after {kill:?} entries"));
        let mut code = kill.and_then(|entries| self.start(&arguments).kill_after(entries));
        for _ in 0..2 {
            let code = code.take().unwrap_or_else(|| self.start(&arguments).finish());
            if self.is_success("rollback", code) {
                let found = self.source.read();
                require_none("the source", &oracle::of_rollback(&self.model, wave, &found));
                self.require_writable(Side::Source, wave);
                return true;
            }
        }
        false
    }

    fn is_success(&mut self, command: &str, code: i32) -> bool {
        self.story.push(format!("{command} exits {code}"));
        self.exits.push(format!("{command} {code}"));
        assert!([0, 1, 3].contains(&code), "{command} exits {code}");
        assert!(
            code == 0 || !self.taken.is_empty(),
            "{command} exits {code} after only harmless changes"
        );
        code == 0
    }

    fn judge_migration(&self) {
        require_none(
            "the destination",
            &oracle::of_destination(&self.model, &self.destination.read()),
        );
        require_none("the source", &oracle::of_source(&self.model, &self.source.read()));
    }

    /// A copy that is equal but read-only has not moved.
    fn require_writable(&mut self, side: Side, wave: Option<usize>) {
        let model = &self.model;
        let contents = if side == Side::Source { &model.source } else { &model.destination };
        let places = contents
            .places()
            .filter(|it| wave.is_none() || model.waves.get(&*it.topic) == wave.as_ref());
        for place in Vec::from_iter(places.cloned()) {
            let change = Change::Write { place, serials: self.chooser.serials(1) };
            let written = self.cluster(side).apply(&change);
            written.unwrap_or_else(|error| panic!("exit 0, but {side:?} takes no write: {error}"));
            self.model.apply(side, &change);
        }
    }
}

fn require_none(side: &str, differences: &[Difference]) {
    let shown =
        Vec::from_iter(differences.iter().take(DIFFERENCES_SHOWN).map(Difference::to_string));
    assert!(differences.is_empty(), "exit 0, but on {side}\n{}", shown.join("\n"));
}
