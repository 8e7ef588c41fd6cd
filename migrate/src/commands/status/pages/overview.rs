//! The page of a whole migration.

use maud::{Markup, html};

use super::{Pages, tone_of, waiting};
use crate::report::page::{Page, row};
use crate::report::{Health, RunState, WaitKind, WaveStatus};
use crate::words::count;

impl Pages<'_> {
    pub(super) fn overview(self, wanted: &str) -> String {
        let snapshot = self.snapshot;
        let playbook = &self.facts.job().playbook;
        let mut page = Page::new(&format!("Migration: {}", playbook.name));
        page.aside(format!(
            "From {} to {}",
            playbook.source.bootstrap, playbook.destination.bootstrap
        ));
        page.add(self.links(None));
        self.banner(&mut page, &snapshot.subject, &self.verdict(), &snapshot.message, self.is_live);
        self.search(&mut page, wanted);
        self.waves(&mut page);
        self.warnings(&mut page, snapshot.warnings(None));
        page.chart("Total lag, in offsets", &snapshot.lags);
        let share = snapshot.share();
        self.worst_partitions(&mut page, &share.copies, self.is_live);
        if snapshot.is_overview() {
            self.steps(&mut page, "Shared steps", snapshot.own_steps());
        } else {
            self.steps(&mut page, "Steps", snapshot.own_steps());
            self.what_to_change(&mut page, None);
            self.holdings(&mut page, None, &share);
        }
        self.finish(page)
    }

    fn verdict(self) -> String {
        let subject = &self.snapshot.subject;
        let waves = &self.snapshot.waves;
        match subject.state {
            RunState::NotStarted => "Not started".to_owned(),
            RunState::RolledBack => "Rolled back".to_owned(),
            RunState::Finished if subject.may_be_copying => {
                "Finished, and the copy is to go on".to_owned()
            }
            RunState::Finished => "Finished".to_owned(),
            _ if subject.waits(WaitKind::Approval) => "Waiting for an answer".to_owned(),
            RunState::Running if waves.is_empty() => "Running".to_owned(),
            _ if waves.is_empty() => "Halted".to_owned(),
            _ => {
                let moved = waves.iter().filter(|it| it.state == RunState::Finished).count();
                let asking = waves.iter().filter(|it| it.waits(WaitKind::Approval)).count();
                let asking = (asking > 0).then(|| format!(", {asking} waiting for an answer"));
                format!(
                    "{moved} of {} finished{}",
                    count(waves.len(), "wave"),
                    asking.unwrap_or_default()
                )
            }
        }
    }

    fn waves(self, page: &mut Page) {
        let columns = [
            "Wave",
            "Owner",
            "State",
            "Health",
            "#Lag",
            "#Clients moved",
            "#Not moved",
            "Waits for",
        ];
        let rows = self.snapshot.waves.iter().map(|it| {
            let name = it.wave.as_deref().unwrap_or_default();
            let [moved, not_moved] = it.client_words();
            let cells = [
                self.link("waves", name),
                html! { (it.owner.as_deref().unwrap_or_default()) },
                self.state(it),
                self.health(it),
                html! { (it.lag_word()) },
                html! { (moved) },
                html! { (not_moved) },
                html! { @if let Some(wait) = &it.waits_for { (waiting(wait)) } },
            ];
            html! { tr id={ "wave/" (name) } { (row(columns, cells)) } }
        });
        page.rows("Waves", columns, rows, usize::MAX);
    }

    fn state(self, wave: &WaveStatus) -> Markup {
        if matches!(wave.state, RunState::NotStarted | RunState::RolledBack) {
            return html! { (wave.state_word()) };
        }
        self.toned(wave.tone(), wave.state_word())
    }

    fn health(self, wave: &WaveStatus) -> Markup {
        if wave.health == Health::Ok {
            return html! { (wave.health.word()) };
        }
        self.toned(tone_of(wave.health), wave.health.word())
    }
}
