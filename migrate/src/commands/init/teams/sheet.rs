//! Reads the rows of a spreadsheet that was saved as text, and finds its two columns.

use std::collections::BTreeSet;
use std::path::Path;

use deunicode::deunicode;
use unicode_normalization::UnicodeNormalization;

use super::mistake;
use crate::failure::Result;
use crate::judge::Topics;

pub const MAX_BYTES: usize = 16 << 20;
const MAX_ROWS: usize = 100_000;
const MAX_COLUMNS: usize = 200;
/// The first bytes of a zip archive, as .xlsx and .ods are, and of an .xls.
const WORKBOOKS: [&[u8]; 2] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0"];
/// Where two read a file equally well, the later is taken.
const SEPARATORS: [u8; 4] = *b"|,;\t";
/// The separator is chosen by so many rows.
const SAMPLE_ROWS: usize = 200;
const SAVE_AS_CSV: &str = "Save the sheet as \"CSV UTF-8\", and give that file.";
const ADD_A_HEADER: &str =
    "Give the sheet a first row that calls one column `topic`, and one `team`.";

/// The words of headings, the surest first.
const TOPIC_WORDS: [&str; 3] = ["topic", "pattern", "regex"];
const TEAM_WORDS: [&str; 6] = ["team", "equipe", "equipo", "squad", "owner", "owned"];
const OTHER_WORDS: [&str; 9] =
    ["kafka", "name", "or", "by", "of", "the", "owning", "responsible", "source"];

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub line: usize,
    pub topic: String,
    pub team: String,
}

pub struct Sheet {
    pub rows: Vec<Row>,
    /// How the file was understood, for the operator to check.
    pub reading: String,
}

struct Record {
    line: usize,
    cells: Vec<String>,
    /// A cell has a line break and a separator in it, as if a quote had swallowed rows.
    holds_rows: bool,
}

impl Record {
    fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

/// Returns the file's text.
pub fn decode(path: &Path, bytes: &[u8]) -> Result<String> {
    if WORKBOOKS.iter().any(|start| bytes.starts_with(start)) {
        return Err(mistake(path, 1, "this is a workbook, and not a text file").remedy(SAVE_AS_CSV));
    }
    if bytes.len() > MAX_BYTES {
        return Err(mistake(path, 1, "the file is larger than 16 MiB").remedy("Check the path."));
    }
    // A byte-order mark chooses the encoding. Without one, the text is UTF-8.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.lines().position(|line| line.contains(['\0', char::REPLACEMENT_CHARACTER])) {
        Some(index) => {
            Err(mistake(path, index + 1, "this line is not UTF-8 text").remedy(SAVE_AS_CSV))
        }
        None => Ok(text),
    }
}

pub fn read(path: &Path, text: &str, topics: &Topics) -> Result<Sheet> {
    let is_topics = |cell: &str| {
        let is_pattern = |it: &str| it.contains(['*', '|', '[', '\\']) && !it.contains([';', '\t']);
        topics.contains_key(cell) || (is_pattern(cell) && !cell.contains(' '))
    };
    let all = records_of(path, text, &is_topics)?;
    let first_data =
        all.iter().position(|it| it.filled() > 1 && it.cells.iter().any(|it| is_topics(it)));
    // A topic may be called `topic`, so the first row of data may be the header too.
    let header = all[..first_data.map_or(all.len(), |it| it + 1)].iter().rposition(|record| {
        let mut others = record.cells.iter().filter(|cell| !is_heading(cell));
        record.filled() > 1
            && record.cells.iter().any(|it| is_heading(it))
            && !others.any(|it| is_topics(it))
    });
    let header = header.filter(|at| Some(*at) != first_data || heading_count(&all[*at]) > 1);
    let data = &all[header.map_or(0, |at| at + 1)..];
    let header = header.map(|at| &all[at]);

    let width = header.map_or(usize::MAX, |it| it.cells.len());
    if let Some(record) =
        data.iter().find(|it| it.cells.iter().skip(width).any(|it| !it.is_empty()))
    {
        return Err(mistake(path, record.line, "this row has more cells than the header")
            .remedy("Put a cell that holds the separator in double quotes."));
    }
    let columns = Columns { path, header, data };
    let topic = columns.of_topics(&is_topics)?;
    let team = columns.of_teams(topic)?;
    let rows = data.iter().filter(|it| header.is_none_or(|header| header.cells != it.cells));
    let rows = rows.map(|it| Row {
        line: it.line,
        topic: it.cell(topic).into(),
        team: it.cell(team).into(),
    });
    let topic = columns.name(topic);
    let team = columns.name(team);
    Ok(Sheet {
        rows: rows.collect(),
        reading: format!("topics from {topic}, and teams from {team}"),
    })
}

fn records_of(path: &Path, text: &str, is_topics: &impl Fn(&str) -> bool) -> Result<Vec<Record>> {
    let first_line = text.lines().next().unwrap_or_default().trim_matches(['"', ' ']);
    let stated =
        first_line.split_at_checked(4).filter(|(start, _)| start.eq_ignore_ascii_case("sep="));
    let stated = stated.and_then(|(_, rest)| rest.bytes().next()).filter(u8::is_ascii);
    let fitness = |separator: &u8| {
        let split: Vec<_> =
            records(text, *separator).take(SAMPLE_ROWS).filter(|it| it.filled() > 1).collect();
        let is_known = |cell: &String| is_topics(cell) || is_heading(cell);
        (split.iter().filter(|it| it.cells.iter().any(is_known)).count(), split.len())
    };
    let separator = stated.or_else(|| SEPARATORS.into_iter().max_by_key(fitness)).unwrap_or(b',');
    let mut all = Vec::new();
    for record in records(text, separator).skip(stated.is_some().into()) {
        if all.len() == MAX_ROWS || record.cells.len() > MAX_COLUMNS {
            let problem = format!("a sheet has at most {MAX_ROWS} rows and {MAX_COLUMNS} columns");
            return Err(mistake(path, record.line, problem).remedy("Keep just topics and teams."));
        }
        if record.holds_rows && text.matches('"').count() % 2 == 1 {
            return Err(mistake(path, record.line, "a quote is not closed").remedy("Close it."));
        }
        all.push(record);
    }
    Ok(all)
}

/// Returns the records that are not blank.
fn records(text: &str, separator: u8) -> impl Iterator<Item = Record> {
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(separator);
    let records = reader.from_reader(text.as_bytes()).into_records().flatten().map(move |record| {
        let (line, byte) = record.position().map_or((1, 0), |it| (it.line(), it.byte()));
        // The reader places a record at the empty lines before it.
        let blank = text.bytes().skip(byte as usize).take_while(|it| *it == b'\n').count();
        Record {
            line: line as usize + blank,
            cells: record.iter().map(tidy).collect(),
            holds_rows: record
                .iter()
                .any(|it| it.contains('\n') && it.contains(char::from(separator))),
        }
    });
    records.filter(|record| record.filled() > 0)
}

/// Removes what cannot be seen, and the quotes that a space before them has kept in the cell.
fn tidy(cell: &str) -> String {
    let is_unseen =
        |c| matches!(c, '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}');
    let cell: String = console::strip_ansi_codes(cell).replace(is_unseen, "").nfc().collect();
    let words =
        cell.split(|c: char| c.is_whitespace() || c.is_control()).filter(|it| !it.is_empty());
    let cell = Vec::from_iter(words).join(" ");
    let quotes = [("\"", "\""), ("=\"", "\""), ("'", "'"), ("“", "”"), ("‘", "’")];
    let inner =
        quotes.iter().find_map(|(open, close)| cell.strip_prefix(open)?.strip_suffix(close));
    inner.unwrap_or(&cell).trim().to_owned()
}

/// The place in `wanted` of the heading's word. `team lead` and `team-a` are no such headings.
fn rank(cell: &str, wanted: &[&str]) -> Option<usize> {
    let plain = deunicode(cell).to_lowercase().replace("(s)", "");
    let words = plain.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let words: Vec<_> =
        words.map(|it| it.strip_suffix("name").filter(|it| !it.is_empty()).unwrap_or(it)).collect();
    let is_word = |word: &str, known: &str| word == known || word.strip_suffix('s') == Some(known);
    let known = || TOPIC_WORDS.iter().chain(&TEAM_WORDS).chain(&OTHER_WORDS);
    let is_plain = words.iter().all(|word| known().any(|it| is_word(word, it)));
    wanted.iter().position(|it| words.iter().any(|word| is_word(word, it))).filter(|_| is_plain)
}

fn team_rank(cell: &str) -> Option<usize> {
    rank(cell, &TEAM_WORDS)
}

/// `topic owner` is the team's column.
fn topic_rank(cell: &str) -> Option<usize> {
    rank(cell, &TOPIC_WORDS).filter(|_| team_rank(cell).is_none())
}

fn is_heading(cell: &str) -> bool {
    rank(cell, &TOPIC_WORDS).or_else(|| team_rank(cell)).is_some()
}

fn heading_count(record: &Record) -> usize {
    record.cells.iter().filter(|cell| is_heading(cell)).count()
}

struct Columns<'a> {
    path: &'a Path,
    header: Option<&'a Record>,
    data: &'a [Record],
}

impl Columns<'_> {
    fn of_topics(&self, is_topics: &impl Fn(&str) -> bool) -> Result<usize> {
        let mut found = self.headed(topic_rank);
        if found.is_empty() {
            let teams = self.headed(team_rank);
            let score = |at: usize| self.values(at).into_iter().filter(|it| is_topics(it)).count();
            let scores: Vec<_> =
                self.filled().filter(|it| !teams.contains(it)).map(|at| (at, score(at))).collect();
            let best = scores.iter().map(|it| it.1).max().unwrap_or(0).max(1);
            found.extend(scores.iter().filter(|it| it.1 == best).map(|it| it.0));
        }
        self.only(found, "the source's topics")
    }

    fn of_teams(&self, topics: usize) -> Result<usize> {
        let mut found = self.headed(team_rank);
        if found.is_empty() {
            let has_names =
                |at: &usize| self.values(*at).iter().any(|it| it.contains(char::is_alphabetic));
            found.extend(self.filled().filter(|at| *at != topics).filter(has_names));
        }
        self.only(found, "the teams")
    }

    /// Columns that say the same count as one.
    fn only(&self, mut found: Vec<usize>, what: &str) -> Result<usize> {
        found.dedup_by(|a, b| self.data.iter().all(|it| it.cell(*a) == it.cell(*b)));
        let problem = match found[..] {
            [column] => return Ok(column),
            [] => format!("no column holds {what}"),
            [one, other, ..] => {
                format!("{} or {} may hold {what}", self.name(one), self.name(other))
            }
        };
        Err(mistake(self.path, self.header.map_or(1, |it| it.line), problem).remedy(ADD_A_HEADER))
    }

    /// The columns with the surest heading of a kind.
    fn headed(&self, rank: fn(&str) -> Option<usize>) -> Vec<usize> {
        let ranks: Vec<_> =
            self.header.iter().flat_map(|it| &it.cells).map(|it| rank(it)).collect();
        let best = ranks.iter().flatten().min().copied();
        (0..ranks.len()).filter(|at| best.is_some() && ranks[*at] == best).collect()
    }

    fn filled(&self) -> impl Iterator<Item = usize> {
        let width = self.data.iter().map(|it| it.cells.len()).max().unwrap_or(0);
        (0..width).filter(|at| !self.values(*at).is_empty())
    }

    /// A title, which stands alone in its row, is not among them.
    fn values(&self, column: usize) -> BTreeSet<&str> {
        let rows = self.data.iter().filter(|record| record.filled() > 1);
        rows.map(|record| record.cell(column)).filter(|cell| !cell.is_empty()).collect()
    }

    fn name(&self, column: usize) -> String {
        let heading = self.header.map(|it| it.cell(column)).filter(|it| !it.is_empty());
        format!(
            "column {}{}",
            column + 1,
            heading.map(|it| format!(" (`{it}`)")).unwrap_or_default()
        )
    }
}
