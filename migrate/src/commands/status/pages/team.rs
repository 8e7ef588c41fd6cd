//! The page of one wave, written for its team. It shows nothing of the migration's own login.

use maud::html;

use super::Pages;
use crate::commands::status::clients::ClientStatus;
use crate::commands::status::facts::Share;
use crate::judge::clients::MoveState;
use crate::playbook::{Action, Endpoint};
use crate::report::page::{Page, Tone};
use crate::report::{Health, RunState, WaveStatus};
use crate::words::{self, count, some_of};

impl Pages<'_> {
    /// With `wanted`, it has a search.
    pub(super) fn team(self, status: &WaveStatus, wanted: Option<&str>) -> String {
        let wave = status.wave.as_ref();
        let playbook = &self.facts.job().playbook;
        let name = status.wave.as_deref().unwrap_or_default();
        let mut page = Page::new(&format!("Migration: {}, wave {name}", playbook.name));
        if let Some(owner) = &status.owner {
            page.aside(format!("This wave belongs to {owner}."));
        }
        page.add(self.links(wave));
        let phrase = self.facts.state(playbook.wave_named(name)).phrase;
        let lag = status.may_be_copying.then(|| format!(" Its lag is {}.", status.lag_word()));
        let text = format!("Wave {name} {phrase}.{}", lag.unwrap_or_default());
        self.banner(&mut page, status, &self.whether_done(status), &text, false);
        if let Some(wanted) = wanted {
            self.search(&mut page, wanted);
        }
        self.what_to_change(&mut page, wave);
        let share = self.facts.share(wave);
        self.holdings(&mut page, wave, &share);
        let losses =
            self.facts.observations.mirror().map(|it| it.losses_in(|it| self.facts.has(wave, it)));
        self.warnings(&mut page, losses.unwrap_or_default());
        self.worst_partitions(&mut page, &share.copies, false);
        self.steps(&mut page, "Steps", playbook.steps_of(Some(name)).map(|it| self.facts.step(it)));
        let account = self.facts.files.history.part(wave).account.as_ref();
        if let Some(account) = account.filter(|it| it.is_closed) {
            page.list(&format!("Proven at {}", words::time(account.time)), &account.proven);
        }
        self.finish(page)
    }

    fn whether_done(self, status: &WaveStatus) -> String {
        let cutover = self.facts.files.history.part(status.wave.as_ref());
        let is_checked = self.facts.open_findings(status.wave.as_ref()).is_some();
        let is_all_seen =
            self.facts.observations.clients.current().is_some_and(|it| it.failures.is_empty());
        match (status.state, status.clients_not_moved.filter(|left| is_all_seen || *left > 0)) {
            (RunState::Finished, _) if cutover.promotion().is_none() => {
                "Not moved: its steps have run, and none cuts over".to_owned()
            }
            (RunState::Finished, Some(0)) if is_checked && status.health < Health::Critical => {
                "Done".to_owned()
            }
            (RunState::Finished, Some(0)) => "Moved".to_owned(),
            (RunState::Finished, Some(left)) => {
                format!("Not done: {} not moved", count(left, "client"))
            }
            (RunState::Finished, None) => "Moved, but not all its clients can be seen".to_owned(),
            _ => format!("Not done: {}", status.state_word()),
        }
    }

    pub(super) fn what_to_change(self, page: &mut Page, wave: Option<&String>) {
        let playbook = &self.facts.job().playbook;
        let old = &playbook.source;
        let new = &playbook.destination;
        let protocol = new.client.security.protocol;
        let has = |prefix: &str| new.properties.keys().any(|key| key.starts_with(prefix));
        let (tone, when, why) = self.when_to_change(wave);
        let content = html! {
            p { (self.toned(tone, when)) " " (why) }
            pre #settings { (settings(new)) }
            ul {
                @if protocol.has_sasl() {
                    li { "Log in as your application's own user, in sasl.jaas.config." }
                }
                @if protocol.has_tls() && (has("ssl.truststore.") || has("ssl.ca.")) {
                    li { "Get the new cluster's CA certificate from the operator, for your trust store." }
                }
                @if protocol.has_tls() && (has("ssl.keystore.") || has("ssl.certificate.")) {
                    li { "Give your application's own certificate in its key store." }
                }
                li { "Keep your topic names and your group.id." }
                li { "If the operator has given your applications another listener, use its address and protocol." }
            }
            p.faint { "For the old cluster, that was:" }
            pre.faint { (settings(old)) }
        };
        page.section("What to change in your config", content);
    }

    fn when_to_change(self, wave: Option<&String>) -> (Tone, &'static str, String) {
        let playbook = &self.facts.job().playbook;
        let history = &self.facts.files.history;
        let cutover = history.part(wave);
        let steps = || playbook.steps_of(wave.map(String::as_str));
        let has_moved_groups = !cutover.moved_groups.is_empty();
        let (tone, when, why) = if cutover.is_rolling_back() {
            (Tone::Bad, "Use neither cluster.", "A rollback has begun, and has not finished.")
        } else if cutover.rolled_back.is_some() {
            (
                Tone::Warn,
                "Use the old cluster.",
                "This was rolled back. The settings are for the next try.",
            )
        } else if let Some(time) = cutover.stopped_at {
            let why = format!("The new cluster has taken writes since {}.", words::time(time));
            if steps().all(|step| history.done(step).is_some()) && !cutover.is_in_doubt() {
                return (Tone::Plain, "Change it now, if you have not.", why);
            }
            let why = format!("{why} The steps and checks after that have not all passed.");
            return (Tone::Warn, "Change it when the operator, or a step, tells you to.", why);
        } else if cutover.is_forwarded {
            let why = "An ordinary rolling restart does it. Until the switch, the new cluster \
                       passes your writes on to the old one, and you can go back the same way.";
            (Tone::Plain, "Change it now, if you have not.", why)
        } else if cutover.is_stop_decided {
            (Tone::Warn, "Use neither cluster.", "The cutover has begun, and has not finished.")
        } else if has_moved_groups {
            let groups = some_of(cutover.moved_groups.keys());
            let why = format!(
                "These groups can read from the new cluster: {groups}. Producers must wait."
            );
            return (Tone::Warn, "Change it only for the groups that have moved.", why);
        } else if steps().any(|step| {
            matches!(step.action, Action::StopMirror(_) | Action::ForwardClients { .. })
        }) {
            (
                Tone::Warn,
                "Do not change it yet.",
                "The new cluster refuses your writes until the cutover.",
            )
        } else {
            (Tone::Warn, "Do not change it yet.", "The playbook has no cutover for these topics.")
        };
        (tone, when, why.to_owned())
    }

    /// The clients, topics and groups of a wave, or of a playbook that has none.
    pub(super) fn holdings(self, page: &mut Page, wave: Option<&String>, share: &Share<'_>) {
        match self.facts.observations.clients.current() {
            None => page.section("Clients", html! { p { "They have not been seen." } }),
            Some(_) if share.clients.is_empty() => {
                page.section("Clients", html! { p { "None was seen to use these topics." } });
            }
            Some(_) => self.clients(page, &share.clients),
        }
        let names = self.facts.topics.keys().filter(|name| self.facts.has(wave, name));
        self.topics(page, "Topics", names, &share.copies);
        let groups =
            self.groups().filter(|(_, topics)| topics.iter().any(|it| self.facts.has(wave, it)));
        self.group_table(page, "Groups", groups);
        let unseen =
            self.facts.observations.clients.current().into_iter().flat_map(|it| &it.limits);
        page.list("What the list of clients cannot show", unseen);
    }

    pub(super) fn clients(self, page: &mut Page, clients: &[&ClientStatus]) {
        let rows = clients.iter().map(|it| {
            let state = match it.state {
                MoveState::Moved => self.toned(Tone::Good, it.state_word()),
                MoveState::NotMoved if it.is_late => self.toned(Tone::Bad, it.state_word()),
                _ => html! { (it.state_word()) },
            };
            [html! { (it.name) }, state, html! { (it.detail) }]
        });
        page.table("Clients", ["Client", "State", "Seen"], rows);
    }
}

/// Shows only the keys that are the same for every client of that listener.
fn settings(endpoint: &Endpoint) -> String {
    let protocol = endpoint.client.security.protocol;
    let mut lines =
        format!("bootstrap.servers={}\nsecurity.protocol={protocol}", endpoint.bootstrap);
    for key in ["sasl.mechanism", "sasl.kerberos.service.name"] {
        if let Some(value) = endpoint.properties.get(key).filter(|_| protocol.has_sasl()) {
            lines += &format!("\n{key}={value}");
        }
    }
    lines
}
