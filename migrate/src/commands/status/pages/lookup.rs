//! Finds any topic or group, and says which wave holds it.

use std::collections::{BTreeSet, HashMap};

use maud::{Markup, html};

use super::{MAX_OPEN_ROWS, Pages};
use crate::commands::status::facts::{Partition, Share, total_lag};
use crate::report::page::{Page, cell, row};
use crate::words::{count, number, some_of};

const MAX_MATCHES: usize = 25;

impl<'a> Pages<'a> {
    pub(super) fn search(self, page: &mut Page, wanted: &str) {
        if !self.is_live {
            return;
        }
        page.add(html! { form #search role="search" {
            input #q type="search" name="q" value=(wanted) autocomplete="off" autocapitalize="off"
                placeholder="Find a topic or a group" aria-label="Find a topic or a group";
            button #find { "Find" }
        } });
        let wanted = wanted.trim();
        if wanted.is_empty() {
            return;
        }
        let topics = matching(self.facts.topics.keys(), wanted);
        let groups = matching(self.groups().map(|(name, _)| name), wanted);
        let all_topics = count(topics.len(), "topic");
        let all_groups = count(groups.len(), "group");
        page.add(html! { p #found role="status" {
            "Found " (all_topics) " and " (all_groups) "."
            @if topics.len().max(groups.len()) > MAX_MATCHES { " Type more of the name to see the rest." }
            @if self.facts.observations.clients.last().is_none() { " The groups have not been seen yet." }
            @if self.facts.observations.source.current().is_none() {
                " The source does not answer, so it may have others."
            }
        } });
        let copies = self.facts.share(None).copies;
        self.topics(page, "Topics found", topics.into_iter().take(MAX_MATCHES), &copies);
        let groups = BTreeSet::from_iter(groups.into_iter().take(MAX_MATCHES));
        self.group_table(
            page,
            "Groups found",
            self.groups().filter(|(name, _)| groups.contains(name)),
        );
    }

    pub fn topic(self, name: &str) -> Option<String> {
        let topic = self.facts.topics.get(name)?;
        let mut page = Page::new(&format!("Topic {name}"));
        page.add(html! { nav { (self.home()) } });
        let status = topic.wave.as_ref().and_then(|wave| self.snapshot.wave(wave));
        let status = status.unwrap_or(&self.snapshot.subject);
        let size = count(topic.partitions, "partition");
        page.add(html! { p #place { "It has " (size) ". Wave: " (self.place(name)) "." } });
        if topic.is_selected {
            let whose =
                status.wave.as_ref().map_or("The migration".to_owned(), |it| format!("Wave {it}"));
            self.banner(&mut page, status, &format!("{whose}: {}", status.state_word()), "", true);
        }
        let Share { mut copies, mut clients } = self.facts.share(None);
        copies.retain(|it| it.status.topic == name);
        copies.sort_by_key(|it| it.status.partition);
        clients.retain(|it| it.topics.contains(name));
        self.clients(&mut page, &clients);
        self.group_table(
            &mut page,
            "Groups",
            self.groups().filter(|(_, topics)| topics.contains(name)),
        );
        self.partitions(&mut page, "Partitions", &copies, true);
        Some(self.finish(page))
    }

    pub(super) fn groups(self) -> impl Iterator<Item = (&'a String, &'a BTreeSet<String>)> {
        self.facts.observations.clients.last().into_iter().flat_map(|it| &it.groups)
    }

    /// Names a topic's wave, or says why it has none.
    fn place(self, name: &str) -> Markup {
        let topic = self.facts.topics.get(name);
        let playbook = &self.facts.job().playbook;
        match topic.and_then(|it| it.wave.as_ref()) {
            Some(wave) => html! {
                (self.link("waves", wave))
                @if let Some(owner) = playbook.wave_named(wave).and_then(|it| it.owner.as_ref()) {
                    " (" (owner) ")"
                }
            },
            None if !topic.is_some_and(|it| it.is_selected) => {
                html! { "none, the playbook leaves it out" }
            }
            None if playbook.waves.is_empty() => html! { "none, it moves with all the others" },
            None => html! { "none, no wave takes it" },
        }
    }

    /// `copies` has those of these topics, the worst first.
    pub(super) fn topics(
        self,
        page: &mut Page,
        title: &str,
        names: impl Iterator<Item = &'a String>,
        copies: &[&Partition],
    ) {
        let mut by_topic = HashMap::<_, Vec<_>>::new();
        copies.iter().for_each(|copy| by_topic.entry(&copy.status.topic).or_default().push(*copy));
        let columns = ["Topic", "Wave", "#Partitions", "#Lag", "Copy"];
        let rows = names.map(|name| {
            let copies = by_topic.remove(name).unwrap_or_default();
            let state = match copies.first() {
                Some(worst) => self.copy_state(worst),
                None if self.facts.observations.mirror.current().is_none() => html! { "unknown" },
                None => html! { "not in the mirror" },
            };
            let cells = [
                self.link("topics", name),
                self.place(name),
                html! { (number(self.facts.topics[name].partitions)) },
                html! { (cell(total_lag(&copies).map(number))) },
                state,
            ];
            html! { tr id={ "topic/" (name) } { (row(columns, cells)) } }
        });
        page.rows(title, columns, rows, MAX_OPEN_ROWS);
    }

    pub(super) fn group_table(
        self,
        page: &mut Page,
        title: &str,
        groups: impl Iterator<Item = (&'a String, &'a BTreeSet<String>)>,
    ) {
        let rows = groups.map(|(name, topics)| {
            let waves = self.facts.waves_of(topics);
            let waves = html! { @for (index, wave) in waves.iter().enumerate() {
                @if index > 0 { ", " } (self.link("waves", wave))
            } };
            [html! { (name) }, waves, html! { (some_of(topics)) }]
        });
        page.table(title, ["Group", "Wave", "Topics"], rows);
    }
}

/// The names that have `wanted` in them, in any case. An equal one comes first.
fn matching<'a>(names: impl Iterator<Item = &'a String>, wanted: &str) -> Vec<&'a String> {
    let part = wanted.to_lowercase();
    let mut found = Vec::from_iter(names.filter(|name| name.to_lowercase().contains(&part)));
    found.sort_by_key(|name| *name != wanted);
    found
}
