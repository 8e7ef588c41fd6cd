//! What a seed decides before anything runs: the clusters, the playbook, and what befalls it when.

use std::collections::BTreeMap;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::change::Side;
use crate::chooser::{Phase, RISKS, Risk};
use crate::cluster::Security;
use crate::model::EXCLUDED;
use crate::process::{HOOK, NAME};

/// The first of two waves takes the topics whose names begin so.
pub const FIRST_WAVE: &str = "orders";
pub const WAVE_NAMES: [&str; 2] = ["first", "rest"];
const DISCOVER: &str = "discover_topics: {timeout: 1m}";
const STOP: &str = "stop_mirror: {timeout: 1m}";

#[derive(Debug)]
pub struct Step {
    pub text: String,
    pub wave: Option<usize>,
}

#[derive(Debug, Clone, Copy)]
pub struct Rollback {
    pub gap: usize,
    /// The only wave to go back.
    pub wave: Option<usize>,
    /// After how many entries in the journal the first try is killed.
    pub kill: Option<usize>,
}

/// A gap is named by the number of steps before it. One more follows the run's exit.
#[derive(Debug)]
pub struct Plan {
    pub security: Security,
    pub fence: Option<&'static str>,
    pub has_waves: bool,
    /// Whether the mirror looks at the source by itself during the run, or only when it is asked.
    pub refreshes_often: bool,
    pub steps: Vec<Step>,
    /// Whether `migrate verify` follows the run.
    pub verifies: bool,
    /// The changes that are not harmless, each with the first gap in which it may happen.
    pub risks: Vec<(usize, Risk)>,
    /// After how many entries in the journal, from a gap on, the run is killed.
    pub kills: BTreeMap<usize, usize>,
    pub rollback: Option<Rollback>,
}

impl Plan {
    pub fn new(seed: u64, random: &mut StdRng) -> Self {
        // Every third seed is harmless. The others take the risks in turn, so that few cover many.
        let risk =
            (!seed.is_multiple_of(3)).then(|| RISKS[(seed - seed / 3 - 1) as usize % RISKS.len()]);
        let all =
            [Security::LeastRights, Security::LeastRights, Security::OpenByDefault, Security::None];
        let fitting =
            all.into_iter().filter(|it| risk.is_none_or(|risk| risk.verb.works_with(*it)));
        let security = *Vec::from_iter(fitting).choose(random).unwrap();
        let fences = match security {
            Security::None => [None, Some("watch"), Some("size_limit"), Some("size_limit")],
            _ => [None, Some("acls"), Some("acls"), Some("size_limit")],
        };
        let mut plan = Self {
            security,
            fence: *fences.choose(random).unwrap(),
            has_waves: random.random(),
            refreshes_often: random.random(),
            steps: Vec::new(),
            verifies: random.random_bool(0.3),
            risks: Vec::new(),
            kills: BTreeMap::new(),
            rollback: None,
        };
        plan.choose_steps(random);
        // One finding hides the lack of another, so each risk comes alone first, and mostly later.
        let second = risk.and(RISKS.choose(random).copied()).filter(|_| random.random_bool(0.15));
        let second = second.filter(|_| seed > 2 * RISKS.len() as u64);
        for risk in risk.into_iter().chain(second).filter(|it| it.verb.works_with(security)) {
            plan.risks.push((plan.gap_for(risk, random), risk));
        }
        for gap in 0..=plan.steps.len() {
            let is_delicate = plan.steps.get(gap).is_some_and(|step| {
                ["fence_source", STOP].iter().any(|name| step.text.starts_with(name))
            });
            if random.random_bool(if is_delicate { 0.3 } else { 0.05 }) {
                plan.kills.insert(gap, random.random_range(0..8));
            }
        }
        plan.rollback = plan.choose_rollback(random);
        plan
    }

    fn choose_steps(&mut self, random: &mut StdRng) {
        let mut add = |wave, text: &str, chance| {
            if random.random_bool(chance) {
                self.steps.push(Step { text: text.to_owned(), wave });
            }
        };
        let wait = "wait_for_zero_lag: {quiet_for: 0s, timeout: 1m}";
        add(None, "preflight", if self.security == Security::LeastRights { 1.0 } else { 0.5 });
        add(None, "copy_users", 1.0);
        add(None, "copy_quotas", 1.0);
        add(None, "throttle: 50MB", 0.3);
        add(None, "create_mirror", 1.0);
        add(None, DISCOVER, 1.0);
        add(None, "wait_for_lag: {timeout: 1m}", 0.5);
        for check in ["verify_data", "verify_configs", "verify_acls"] {
            add(None, check, 0.2);
        }
        for wave in if self.has_waves { vec![Some(0), Some(1)] } else { vec![None] } {
            if let Some(method) = self.fence {
                add(wave, &format!("fence_source: {{method: {method}, quiet_for: 0s}}"), 1.0);
            }
            add(wave, wait, 0.7);
            add(wave, "verify_data", 0.3);
            add(wave, STOP, 1.0);
            for check in ["offsets", "groups", "data", "configs", "acls"] {
                add(wave, &format!("verify_{check}"), 0.15);
            }
        }
        add(None, "delete_mirror", 0.3);
    }

    /// The gap that follows the start of the copy.
    pub fn copy_gap(&self) -> usize {
        self.gaps_after(DISCOVER)[0]
    }

    /// The gap that follows each wave's cut.
    pub fn cut_gaps(&self) -> Vec<usize> {
        self.gaps_after(STOP)
    }

    pub fn gap_after_exit(&self) -> usize {
        self.steps.len() + 1
    }

    fn gaps_after(&self, text: &str) -> Vec<usize> {
        (1..).zip(&self.steps).filter(|(_, step)| step.text == text).map(|(gap, _)| gap).collect()
    }

    fn gap_for(&self, risk: Risk, random: &mut StdRng) -> usize {
        let cuts = self.cut_gaps();
        match risk.phase {
            Phase::BeforeCut => random.random_range(self.copy_gap()..cuts[cuts.len() - 1]),
            Phase::AfterCut if risk.side == Side::Destination && random.random_bool(0.7) => {
                self.gap_after_exit()
            }
            Phase::AfterCut => random.random_range(cuts[0]..=self.steps.len()),
        }
    }

    fn choose_rollback(&self, random: &mut StdRng) -> Option<Rollback> {
        let (first_cut, end) = (self.cut_gaps()[0], self.gap_after_exit());
        let last_risk = self.risks.iter().map(|(gap, _)| *gap).max().unwrap_or(0);
        let gap = match random.random_range(0..10) {
            _ if last_risk == end => end,
            0 => random.random_range(self.copy_gap()..first_cut),
            1 => first_cut - 1,
            2 => random.random_range(first_cut.max(last_risk)..=end),
            3..6 => end,
            _ => return None,
        };
        let is_partial = self.has_waves && gap == end && random.random_bool(0.3);
        let wave = is_partial.then(|| random.random_range(0..WAVE_NAMES.len()));
        let kill = random.random_bool(0.3).then(|| random.random_range(1..6));
        Some(Rollback { gap, wave, kill })
    }

    /// The rows of the manual's table of rights that this plan needs.
    pub fn purposes(&self) -> Vec<&'static str> {
        let goes_back = self.rollback.is_some_and(|it| it.gap >= self.cut_gaps()[0]);
        let rows = [
            ("Every migration", true),
            ("`copy_users`, `copy_quotas`", true),
            ("`throttle`", self.steps.iter().any(|step| step.text.starts_with("throttle"))),
            ("A fence of ACLs", self.fence == Some("acls")),
            ("A size limit as a fence", self.fence == Some("size_limit")),
            ("A rollback after the promotion", goes_back),
            (
                "A rollback of new topics, partitions and configs",
                goes_back && !self.risks.is_empty(),
            ),
        ];
        rows.into_iter().filter(|(_, is_needed)| *is_needed).map(|(row, _)| row).collect()
    }

    pub fn playbook(&self, source: &str, destination: &str) -> String {
        let mut yaml = format!(
            "name: {NAME}\n\
             source: {{bootstrap: '{source}', config: source.properties}}\n\
             destination: {{bootstrap: '{destination}', config: destination.properties}}\n\
             topics: {{exclude: ['{EXCLUDED}.*']}}\n\
             groups: {{exclude: ['{EXCLUDED}.*']}}\n\
             patience: 30s\n\
             steps:\n  - {HOOK}\n"
        );
        for steps in self.steps.chunk_by(|one, next| one.wave == next.wave) {
            let list = Vec::from_iter(steps.iter().flat_map(|step| [&*step.text, HOOK]));
            let Some(wave) = steps[0].wave else {
                yaml.extend(list.iter().map(|step| format!("  - {step}\n")));
                continue;
            };
            let part = match wave {
                0 => format!("topics: ['{FIRST_WAVE}.*'], groups: [billing], "),
                _ => String::new(),
            };
            let (name, list) = (WAVE_NAMES[wave], list.join(", "));
            yaml += &format!("  - wave: {{name: {name}, {part}steps: [{list}]}}\n");
        }
        yaml
    }
}
