//! One self-contained HTML page, with no script. All text passes through [`escaped`].

use std::fmt::Display;
use std::time::Duration;

use super::words::{self, number};

const MAX_ROWS: usize = 10_000;
/// Even markup that slipped through could then neither run nor load anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Warn,
    Bad,
}

pub struct Page(String);

impl Page {
    pub fn new(title: &str, reload_every: Option<Duration>) -> Self {
        let reload = reload_every
            .map(|it| format!(r#"<meta http-equiv="refresh" content="{}">"#, it.as_secs()));
        let (title, reload, style) =
            (escaped(title), reload.unwrap_or_default(), include_str!("page.css"));
        Self(format!(
            "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">{reload}\n\
             <title>{title}</title>\n<style>\n{style}</style></head>\n<body>\n<h1>{title}</h1>\n"
        ))
    }

    pub fn banner(&mut self, tone: Tone, verdict: &str, text: &str) {
        let tone = ["good", "warn", "bad"][tone as usize];
        let (verdict, text) = (escaped(verdict), escaped(text));
        self.0 += &format!("<p class=\"banner {tone}\"><strong>{verdict}</strong><br>{text}</p>\n");
    }

    pub fn aside(&mut self, text: impl Display) {
        self.0 += &format!("<p class=\"faint\">{}</p>\n", escaped(text));
    }

    /// An empty list is left out, with its title.
    pub fn list(&mut self, title: &str, items: impl IntoIterator<Item: Display>) {
        let items = items.into_iter().map(|item| format!("<li>{}</li>", escaped(item)));
        self.section(title, "<ul>", items, "</ul>");
    }

    /// A column whose name starts with `#` holds numbers. An empty table is left out.
    pub fn table<const N: usize>(
        &mut self,
        title: &str,
        columns: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let row = |tag: &str, cells: [String; N]| {
            let cells = columns.iter().zip(cells).map(|(column, cell)| {
                let class = if column.starts_with('#') { " class=\"number\"" } else { "" };
                format!("<{tag}{class}>{}</{tag}>", escaped(cell))
            });
            format!("<tr>{}</tr>", cells.collect::<String>())
        };
        let head = row("th", columns.map(|column| column.trim_start_matches('#').to_owned()));
        let rows = rows.into_iter().map(|cells| row("td", cells));
        self.section(
            title,
            &format!("<div class=\"scroll\"><table>{head}"),
            rows,
            "</table></div>",
        );
    }

    fn section(
        &mut self,
        title: &str,
        open: &str,
        mut rows: impl Iterator<Item = String>,
        close: &str,
    ) {
        let shown: Vec<_> = rows.by_ref().take(MAX_ROWS).collect();
        if !shown.is_empty() {
            self.0 +=
                &format!("<h2>{}</h2>\n{open}\n{}\n{close}\n", escaped(title), shown.join("\n"));
        }
        if let more @ 1.. = rows.count() {
            self.aside(format!("The JSON has {} more.", number(more)));
        }
    }

    /// Each point is an age and a value, the oldest first.
    pub fn chart(&mut self, title: &str, points: &[(Duration, i64)]) {
        const LEFT: f64 = 110.0;
        const RIGHT: f64 = 990.0;
        const TOP: f64 = 15.0;
        const BOTTOM: f64 = 175.0;

        let [(span, _), _, ..] = points else { return };
        let peak = points.iter().map(|(_, value)| *value).max().unwrap_or(0).max(1);
        let line = points.iter().map(|(age, value)| {
            let x = RIGHT - (RIGHT - LEFT) * age.as_secs_f64() / span.as_secs_f64().max(1.0);
            format!("{x:.1},{:.1} ", BOTTOM - (BOTTOM - TOP) * *value as f64 / peak as f64)
        });
        let line: String = line.collect();
        let level = |y: f64, label: &str| {
            format!(
                "<line x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y}\" y2=\"{y}\"/>\
                 <text x=\"{}\" y=\"{}\" text-anchor=\"end\">{label}</text>",
                LEFT - 8.0,
                y + 4.0
            )
        };
        let levels = level(TOP, &number(peak)) + &level(BOTTOM, "0");
        let (title, span) = (escaped(title), words::duration(*span));
        self.0 += &format!(
            "<h2>{title}</h2>\n<svg viewBox=\"0 0 1000 200\" role=\"img\" aria-label=\"{title}\">\
             {levels}<polyline points=\"{line}\"/><text x=\"{LEFT}\" y=\"196\">{span} ago</text>\
             <text x=\"{RIGHT}\" y=\"196\" text-anchor=\"end\">now</text></svg>\n"
        );
    }

    pub fn finish(self) -> String {
        self.0 + "</body></html>\n"
    }
}

/// A cell whose value may be unknown.
pub fn cell(value: Option<impl Display>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

fn escaped(text: impl Display) -> String {
    let text = words::printable(&text.to_string());
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
