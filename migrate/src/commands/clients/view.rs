//! One census, as people and scripts get it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use crate::commands::job::Job;
use crate::judge::clients::{Cause, Census, Client, Detail, Gap, MoveState, describe};
use crate::playbook::{Playbook, Side};
use crate::report::{Event, Reporter};
use crate::words::{self, count, number, printable};

/// People get about this many lines of clients, shared among the waves. One wave alone gets all.
const LINES_IN_ALL: usize = 200;
const MIN_LINES_OF_A_SIDE: usize = 4;

/// The clients of one wave, or those that are in none.
struct Section<'a> {
    wave: Option<&'a str>,
    owner: Option<&'a str>,
    is_selected: bool,
    /// It has each side's clients, with those that matter most first.
    clients: BTreeMap<Side, Vec<&'a Client>>,
    moving: BTreeMap<MoveState, usize>,
}

pub struct View<'a> {
    job: &'a Job,
    census: &'a Census,
    sections: Vec<Section<'a>>,
}

fn is_too_old(client: &Client) -> bool {
    matches!(&client.detail, Detail::Logged(it) if !it.too_old.is_empty())
}

/// What tells one client from another across looks.
fn identity(client: &Client) -> String {
    let kind = match &client.detail {
        Detail::Group { .. } => "group",
        Detail::Writers { .. } => "writers of",
        Detail::TransactionalId { .. } => "transactional id",
        Detail::Connection(_) | Detail::Logged(_) => "client",
    };
    let host = match &client.detail {
        Detail::Connection(it) => format!(" at {}", it.host),
        _ => String::new(),
    };
    format!("{}{kind} {}{host}", whereabouts(client), describe::name(&client.name))
}

fn whereabouts(client: &Client) -> String {
    let wave = client.place.wave.as_ref().map(|wave| format!("wave {wave}, ")).unwrap_or_default();
    format!("{wave}{}: ", client.cluster)
}

impl Section<'_> {
    fn title(&self) -> String {
        let owner = self.owner.map(|owner| format!(" ({})", printable(owner))).unwrap_or_default();
        match self.wave {
            Some(wave) => format!("Wave {wave}{owner}"),
            None if self.is_selected => "The playbook's topics".into(),
            None => "Other topics, or none".into(),
        }
    }

    fn active(&self, side: Side) -> usize {
        self.clients.get(&side).map_or(0, |all| all.iter().filter(|it| it.active).count())
    }

    fn moving(&self, state: MoveState) -> usize {
        self.moving.get(&state).copied().unwrap_or(0)
    }
}

impl<'a> View<'a> {
    pub fn new(job: &'a Job, playbook: &'a Playbook, census: &'a Census) -> Self {
        let section = |wave, owner, is_selected| Section {
            wave,
            owner,
            is_selected,
            clients: BTreeMap::new(),
            moving: BTreeMap::new(),
        };
        let waves = playbook.waves.iter().filter(|it| job.covers(Some(&it.name)));
        let mut sections: Vec<_> =
            waves.map(|it| section(Some(&*it.name), it.owner.as_deref(), true)).collect();
        sections.extend([true, false].map(|is_selected| section(None, None, is_selected)));
        let indexes: BTreeMap<_, _> =
            sections.iter().map(|it| (it.wave, it.is_selected)).zip(0..).collect();
        for client in &census.clients {
            let index: usize = indexes[&(client.place.wave.as_deref(), client.place.selected)];
            sections[index].clients.entry(client.cluster).or_default().push(client);
        }
        for moving_client in &census.moving {
            *sections[indexes[&(moving_client.wave.as_deref(), true)]]
                .moving
                .entry(moving_client.state)
                .or_default() += 1;
        }
        for clients in sections.iter_mut().flat_map(|it| it.clients.values_mut()) {
            clients.sort_by_key(|it| (!is_too_old(it), !it.active));
        }
        let is_whole = |it: &Section<'_>| it.is_selected && playbook.waves.is_empty();
        sections.retain(|it| it.wave.is_some() || is_whole(it) || !it.clients.is_empty());
        Self { job, census, sections }
    }

    pub fn print(&self, reporter: &Reporter) {
        let sides = self.sections.iter().map(|it| it.clients.len()).sum::<usize>().max(1);
        let share = (LINES_IN_ALL / sides).max(MIN_LINES_OF_A_SIDE);
        for section in self.sections.iter().filter(|it| !it.clients.is_empty()) {
            let is_alone =
                self.job.wave.is_some() || (section.wave.is_none() && self.sections.len() <= 2);
            for (side, clients) in &section.clients {
                reporter.heading(&format!("{}, on the {side}", section.title()));
                // Those that are too old come first, and are never left out.
                let too_old = clients.iter().filter(|it| is_too_old(it)).count();
                let shown =
                    if is_alone { clients.len() } else { (share + too_old).min(clients.len()) };
                clients[..shown]
                    .iter()
                    .for_each(|it| self.client(it, |event| reporter.emit(event)));
                clients[shown..]
                    .iter()
                    .for_each(|it| self.client(it, |event| reporter.write_json(&event)));
                if shown < clients.len() {
                    let how = section.wave.map_or("--json".into(), |wave| format!("--wave {wave}"));
                    reporter.note(format!(
                        "... and {} more; {how} lists all",
                        number(clients.len() - shown)
                    ));
                }
            }
        }
        reporter.heading(&self.table_heading());
        self.sections.iter().for_each(|it| self.row(it, |event| reporter.emit(event)));
        if !self.census.gaps.is_empty() {
            reporter.heading("What this list lacks");
        }
        self.census.gaps.iter().for_each(|gap| reporter.emit(Event::ClientsUnseen(gap)));
        self.conclusion(|event| reporter.emit(event));
    }

    /// Scripts get all of each look. A terminal is drawn anew, and a log gets only what has
    /// changed.
    pub fn update(&self, earlier: &mut Option<BTreeSet<String>>, reporter: &Reporter) {
        let active = self.census.clients.iter().filter(|it| it.active);
        let lines = active.map(|it| {
            (identity(it), format!("{}{}", whereabouts(it), it.describe(self.census.time)))
        });
        let mut now: BTreeMap<_, _> = lines.collect();
        let is_failure = |gap: &&Gap| gap.cause == Cause::Failed;
        let failures: Vec<_> = self
            .census
            .gaps
            .iter()
            .filter(is_failure)
            .map(|it| format!("not seen: {}", it.message))
            .collect();
        now.extend(failures.iter().map(|it| (it.clone(), it.clone())));
        let Some(earlier) = earlier.replace(now.keys().cloned().collect()) else {
            return self.print(reporter);
        };
        let json = |event: Event<'_>| reporter.write_json(&event);
        self.census.clients.iter().for_each(|it| self.client(it, json));
        self.sections.iter().for_each(|it| self.row(it, json));
        self.census.gaps.iter().for_each(|gap| json(Event::ClientsUnseen(gap)));
        self.conclusion(json);
        let Some((rows, columns)) = reporter.terminal_size() else {
            now.iter().filter(|it| !earlier.contains(it.0)).for_each(|it| reporter.log(it.1));
            let gone = earlier.iter().filter(|it| !now.contains_key(*it));
            return gone.for_each(|it| reporter.log(&format!("no longer: {it}")));
        };
        let mut lines = vec![format!("{}  {}", words::time(SystemTime::now()), self.message())];
        lines.extend(failures);
        lines.push(self.table_heading());
        lines.extend(self.sections.iter().map(|it| self.table_line(it)));
        for side in [Side::Source, Side::Destination] {
            let all = self.sections.iter().filter_map(|it| it.clients.get(&side)).flatten();
            lines.extend(
                all.filter(|it| it.active)
                    .map(|it| format!("{}{}", whereabouts(it), it.describe(self.census.time))),
            );
        }
        let room = rows.saturating_sub(1).max(2);
        if lines.len() > room {
            let more = lines.split_off(room - 1).len();
            lines.push(format!("... and {}; --wave shows one wave", count(more, "more line")));
        }
        let fit = |line: &String| {
            console::truncate_str(&printable(line), columns.saturating_sub(1), "…").into_owned()
        };
        reporter.redraw(&lines.iter().map(fit).collect::<Vec<_>>());
    }

    fn client(&self, client: &Client, say: impl Fn(Event<'_>)) {
        say(Event::Client { client, message: &client.describe(self.census.time) });
    }

    fn table_heading(&self) -> String {
        format!(
            "{:>9} {:>6} {:>5}  {:>9} {:>11}",
            "not moved", "moved", "idle", "on source", "destination"
        )
    }

    /// The title goes last, since it has any length.
    fn table_line(&self, section: &Section<'_>) -> String {
        let is_known = section.is_selected
            && section.moving(MoveState::Unknown) == 0
            && !self.census.unreached.contains(&Side::Source);
        let [not_moved, moved, idle] = [MoveState::NotMoved, MoveState::Moved, MoveState::Idle]
            .map(|state| if is_known { number(section.moving(state)) } else { "-".into() });
        let [source, destination] = [Side::Source, Side::Destination]
            .map(|side| self.active(section, side).map_or("-".into(), number));
        let on_source = section.clients.get(&Side::Source).into_iter().flatten();
        let logged =
            on_source.filter(|it| matches!(&it.detail, Detail::Logged(it) if !it.is_member));
        let logged = match logged.count() {
            0 => String::new(),
            size => format!(", and {} in the log", count(size, "client")),
        };
        format!(
            "{not_moved:>9} {moved:>6} {idle:>5}  {source:>9} {destination:>11}  {}{logged}",
            section.title()
        )
    }

    fn active(&self, section: &Section<'_>, side: Side) -> Option<usize> {
        (!self.census.unreached.contains(&side)).then(|| section.active(side))
    }

    fn row(&self, section: &Section<'_>, say: impl Fn(Event<'_>)) {
        let moving = self.census.moving_in(section.wave).filter(|_| section.is_selected);
        say(Event::WaveClients {
            wave: section.wave,
            owner: section.owner,
            selected: section.is_selected,
            active_on_source: self.active(section, Side::Source),
            active_on_destination: self.active(section, Side::Destination),
            clients: moving.collect(),
            line: &self.table_line(section),
        });
    }

    fn message(&self) -> String {
        let [source, destination] = [Side::Source, Side::Destination].map(|side| {
            if self.census.unreached.contains(&side) {
                return format!("the {side} did not answer");
            }
            format!(
                "{} on the {side}",
                number(self.sections.iter().map(|it| it.active(side)).sum::<usize>())
            )
        });
        let watched = self
            .census
            .watched
            .map(|it| format!(" in {}", words::duration(it)))
            .unwrap_or_default();
        let too_old: BTreeSet<_> =
            self.census.clients.iter().filter(|it| is_too_old(it)).map(|it| &it.name).collect();
        let too_old = (!too_old.is_empty()).then(|| {
            format!(
                " Too old for Kafka 4: {}.",
                words::some_of(too_old.iter().map(|it| describe::name(it)))
            )
        });
        format!(
            "Seen at work{watched}: {source}, and {destination}.{}",
            too_old.unwrap_or_default()
        )
    }

    fn conclusion(&self, say: impl Fn(Event<'_>)) {
        say(Event::Clients {
            message: &self.message(),
            seconds: self.census.watched.map(words::seconds),
            unreached: &self.census.unreached,
        });
    }
}
