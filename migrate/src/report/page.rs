//! One self-contained HTML page. `maud` escapes all text that goes into it.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use maud::{DOCTYPE, Markup, PreEscaped, Render, html};

use crate::words::{self, number};

const MAX_ROWS: usize = 10_000;
/// A longer table starts folded, so that what follows it can be reached.
const MAX_OPEN_ROWS: usize = 50;
/// Even markup that slipped through could then neither run nor load anything.
const FILE_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
const LIVE_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; \
                           connect-src 'self'; form-action 'self'";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Good,
    /// Nothing is wrong, and nothing is achieved yet.
    Plain,
    Warn,
    Bad,
}

impl Tone {
    pub fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Plain => "plain",
            Self::Warn => "warn",
            Self::Bad => "bad",
        }
    }
}

/// Each part has an id, by which a live page knows it again after a refresh.
pub struct Page {
    title: String,
    parts: Vec<Markup>,
}

impl Page {
    pub fn new(title: &str) -> Self {
        Self { title: title.to_owned(), parts: Vec::new() }
    }

    pub fn add(&mut self, part: Markup) {
        self.parts.push(part);
    }

    pub fn banner(&mut self, tone: Tone, verdict: &str, text: impl Render) {
        self.add(html! {
            div #banner.banner.(tone.class()) { strong { (verdict) } div { (text) } }
        });
    }

    pub fn aside(&mut self, text: impl Display) {
        self.add(html! { p.faint { (text.to_string()) } });
    }

    pub fn section(&mut self, title: &str, content: Markup) {
        self.add(html! { section id=(id_of(title)) { h2 { (title) } (content) } });
    }

    /// An empty list is left out, with its title.
    pub fn list(&mut self, title: &str, items: impl IntoIterator<Item: Display>) {
        let items = items.into_iter().map(|item| html! { li { (item.to_string()) } });
        let (shown, more) = first_rows(items);
        if !shown.is_empty() {
            self.section(title, html! { ul { @for item in &shown { (item) } } (more) });
        }
    }

    /// A column whose name starts with `#` holds numbers. An empty table is left out.
    pub fn table<const N: usize>(
        &mut self,
        title: &str,
        columns: [&str; N],
        rows: impl IntoIterator<Item = [impl Render; N]>,
    ) {
        let rows = rows.into_iter().map(|cells| html! { tr { (row(columns, cells)) } });
        self.rows(title, columns, rows, MAX_OPEN_ROWS);
    }

    /// Adds a table of rows that [`row`] has filled. It starts folded if they are over `max_open`.
    pub fn rows<const N: usize>(
        &mut self,
        title: &str,
        columns: [&str; N],
        rows: impl Iterator<Item = Markup>,
        max_open: usize,
    ) {
        let (shown, more) = first_rows(rows);
        if shown.is_empty() {
            return;
        }
        self.add(html! {
            details id=(id_of(title)) open[shown.len() <= max_open] {
                summary { h2 { (title) } " " span.faint { (number(shown.len())) } }
                table {
                    thead { tr { @for column in columns {
                        th.number[column.starts_with('#')] { (column.trim_start_matches('#')) }
                    } } }
                    tbody { @for row in &shown { (row) "\n" } }
                }
                (more)
            }
        });
    }

    /// The oldest point comes first. The line has a gap where a value is unknown.
    pub fn chart(&mut self, title: &str, points: &[(SystemTime, Option<i64>)]) {
        const WIDTH: f64 = 1000.0;
        const HEIGHT: f64 = 100.0;

        let [(first, _), .., (last, _)] = *points else { return };
        let Some(peak) = points.iter().filter_map(|(_, value)| *value).max() else { return };
        let since = |time: SystemTime| time.duration_since(first).unwrap_or_default();
        let span = since(last).max(Duration::from_secs(1));
        let point = |(time, value): &(SystemTime, Option<i64>)| {
            let x = WIDTH * since(*time).div_duration_f64(span);
            let y = HEIGHT - HEIGHT * (*value)? as f64 / peak.max(1) as f64;
            Some(format!("{x:.1},{y:.1} "))
        };
        let lines = points.split(|(_, value)| value.is_none()).filter(|line| !line.is_empty());
        let chart = html! {
            p.faint { "The highest is " (number(peak)) "." }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                aria-label=(title) {
                @for line in lines {
                    polyline points=(line.iter().filter_map(point).collect::<String>()) {}
                }
            }
            p.faint.ends { span { (words::time(first)) } span { (words::time(last)) } }
        };
        self.section(title, chart);
    }

    /// A file with no script.
    pub fn finish(self) -> String {
        self.document(FILE_POLICY, html! {}, html! {})
    }

    /// A page that the script at `script` keeps up to date.
    pub fn finish_live(self, script: &str) -> String {
        let head = html! {
            script type="module" src=(script) {}
            noscript { meta http-equiv="refresh" content="10"; }
        };
        self.document(LIVE_POLICY, head, html! { p #stale role="alert" hidden {} })
    }

    fn document(self, policy: &str, head: Markup, above: Markup) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(policy);
                    title { (self.title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                    (head)
                }
                body {
                    (above)
                    main { h1 { (self.title) } @for part in &self.parts { (part) "\n" } }
                }
            }
        };
        page.into_string() + "\n"
    }
}

/// The cells of one row. Each carries its column's name, which a narrow screen shows before it.
pub fn row<const N: usize>(columns: [&str; N], cells: [impl Render; N]) -> Markup {
    html! { @for (column, cell) in columns.iter().zip(cells) {
        td.number[column.starts_with('#')] data-of=(column.trim_start_matches('#')) { (cell) }
    } }
}

/// A cell whose value may be unknown.
pub fn cell(value: Option<impl Display>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

/// As many as a page holds, and a line about the rest.
fn first_rows(mut rows: impl Iterator<Item = Markup>) -> (Vec<Markup>, Markup) {
    let shown = rows.by_ref().take(MAX_ROWS).collect();
    let more = rows.count();
    (shown, html! { @if more > 0 { p.faint { "The JSON has " (number(more)) " more." } } })
}

fn id_of(title: &str) -> String {
    title.to_lowercase().replace(',', "").replace(' ', "-")
}
