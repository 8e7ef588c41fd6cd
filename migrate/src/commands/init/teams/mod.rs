//! One wave for each team of the operator's spreadsheet.

mod cell;
mod sheet;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use deunicode::{deunicode, deunicode_char};
use ferry_mirror::{MAX_PATTERNS, PatternLists, Patterns};

use super::proposal::{Proposal, pattern};
use crate::failure::{Failure, Result};
use crate::judge::Topics;
use crate::playbook::{MAX_OWNER_LENGTH, MAX_WAVES};
use crate::words::{count, some_of};
use cell::Selector;
use sheet::Row;

/// What people write for a team that they do not know.
const NO_TEAM: [&str; 9] = ["", "-", "--", "?", "n/a", "#n/a", "tbd", "none", "unknown"];
const UNASSIGNED: &str = "unassigned";
const MAX_WAVE_NAME_LENGTH: usize = 60;

pub struct Spreadsheet {
    path: PathBuf,
    text: String,
}

#[derive(Debug, Default)]
pub struct Split {
    pub waves: Vec<Proposal>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

/// One name or pattern of a row.
struct Claim<'a> {
    line: usize,
    team: usize,
    word: &'a str,
    entry: Selector,
    /// It matches these topics.
    topics: BTreeSet<&'a String>,
}

fn mistake(path: &Path, line: usize, problem: impl Display) -> Failure {
    Failure::bad_input(format!("{}:{line}: {problem}", path.display()))
}

impl Spreadsheet {
    pub fn load(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path)
            .and_then(|it| it.take(sheet::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| {
            Failure::bad_input(format!("cannot read {}: {error}", path.display()))
                .remedy("Give --waves a number, or a CSV file of topics and teams.")
        })?;
        Self::of(path, &bytes)
    }

    fn of(path: &Path, bytes: &[u8]) -> Result<Self> {
        Ok(Self { path: path.to_owned(), text: sheet::decode(path, bytes)? })
    }

    pub fn split(&self, topics: &Topics) -> Result<Split> {
        let sheet = sheet::read(&self.path, &self.text, topics)?;
        let mut split = Split::default();
        split.notes.push(format!("read {}", sheet.reading));
        let mut claims = self.claims(&sheet.rows, &mut split)?;
        self.match_topics(&mut claims, topics, &mut split)?;
        let owners = self.owners(&claims, &mut split)?;
        if owners.is_empty() {
            return Err(mistake(&self.path, 1, "no row gives a team a topic of the source")
                .remedy("Check --source. Each row needs a topic or a pattern, and a team."));
        }
        fill(&mut split.waves, &claims, &owners);

        for wave in split.waves.extract_if(.., |wave| wave.topics.is_empty()) {
            let team = wave.owner.unwrap_or_default();
            split.warnings.push(format!("the team `{team}` has no topic, and so gets no wave"));
        }
        let left: Vec<_> = topics.keys().filter(|it| !owners.contains_key(it)).cloned().collect();
        let warning =
            format!("no row gives a team to {}: {}", count(left.len(), "topic"), some_of(&left));
        if !left.is_empty() {
            let patterns = left.iter().map(|topic| pattern(topic)).collect();
            split.waves.push(Proposal { topics: left, patterns, ..Proposal::default() });
        }
        name(&mut split.waves);
        if let Some(Proposal { name, owner: None, .. }) = split.waves.last() {
            split.warnings.push(format!("{warning}. The wave `{name}` takes them"));
        }
        if split.waves.len() > MAX_WAVES {
            let problem = format!(
                "the teams need {}, and a playbook has at most {MAX_WAVES}",
                count(split.waves.len(), "wave")
            );
            return Err(mistake(&self.path, 1, problem).remedy("Join some teams."));
        }
        Ok(split)
    }

    fn at(&self, line: usize, what: impl Display) -> String {
        mistake(&self.path, line, what).message
    }

    /// Lists the rows' names and patterns, and begins a wave for each team.
    fn claims<'a>(&self, rows: &'a [Row], split: &mut Split) -> Result<Vec<Claim<'a>>> {
        let mut claims = Vec::new();
        let mut teams = HashMap::new();
        let mut spellings = BTreeSet::new();
        for Row { line, topic, team } in rows {
            let lacks_team = NO_TEAM.contains(&&*same_team(team));
            if lacks_team || topic.is_empty() {
                let what = if lacks_team {
                    format!("`{topic}` has no team")
                } else {
                    format!("`{team}` has no topic")
                };
                split.warnings.push(self.at(*line, format!("{what}, so the row is left out")));
                continue;
            }
            if team.chars().count() > MAX_OWNER_LENGTH {
                let problem = format!("a team's name has at most {MAX_OWNER_LENGTH} characters");
                return Err(
                    mistake(&self.path, *line, problem).remedy("Shorten it, or close its quote.")
                );
            }
            let index = *teams.entry(same_team(team)).or_insert(split.waves.len());
            if index == split.waves.len() {
                split.waves.push(Proposal { owner: Some(team.clone()), ..Proposal::default() });
            }
            let owner = split.waves[index].owner.as_ref().filter(|owner| *owner != team);
            if let Some(owner) = owner.filter(|_| spellings.insert(team)) {
                split
                    .notes
                    .push(self.at(*line, format!("`{team}` is taken for the team `{owner}`")));
            }
            for (word, entry) in cell::entries(topic) {
                if claims.len() == MAX_PATTERNS {
                    let problem = format!("a sheet has at most {MAX_PATTERNS} names and patterns");
                    return Err(mistake(&self.path, *line, problem).remedy("Use wider patterns."));
                }
                claims.push(Claim {
                    line: *line,
                    team: index,
                    word,
                    entry,
                    topics: BTreeSet::new(),
                });
            }
        }
        Ok(claims)
    }

    fn match_topics<'a>(
        &self,
        claims: &mut [Claim<'a>],
        topics: &'a Topics,
        split: &mut Split,
    ) -> Result<()> {
        const REMEDY: &str =
            "Write a topic's name, a wildcard like orders-*, or a regular expression.";
        let mut compiled = Vec::new();
        for (index, claim) in claims.iter_mut().enumerate() {
            match &claim.entry {
                Selector::Name(name) => {
                    claim.topics.extend(topics.get_key_value(name).map(|it| it.0))
                }
                Selector::Pattern(text) => {
                    let refused = |error| mistake(&self.path, claim.line, error).remedy(REMEDY);
                    compiled.push((index, Patterns::parse(text).map_err(refused)?));
                }
            }
        }
        let lists = PatternLists::new(compiled.iter().map(|(index, it)| (*index, it)));
        let lists = lists.map_err(|error| mistake(&self.path, 1, error).remedy(REMEDY))?;
        for topic in topics.keys() {
            for index in lists.matching(topic) {
                claims[index].topics.insert(topic);
            }
        }

        let lower: HashMap<_, _> = topics.keys().map(|it| (it.to_lowercase(), it)).collect();
        for Claim { line, word, topics, .. } in claims.iter() {
            if topics.is_empty() {
                let near = lower.get(&deunicode(word).to_lowercase());
                let hint = near.map(|it| format!(", but there is `{it}`")).unwrap_or_default();
                split.warnings.push(self.at(*line, format!("`{word}` matches no topic{hint}")));
            } else if let Some(start) = cell::start_as_wildcard(word) {
                let more = some_of(topics.iter().filter(|topic| !topic.starts_with(start)));
                if !more.is_empty() {
                    let what =
                        format!("`{word}` is a regular expression, and so also matches {more}");
                    split.warnings.push(self.at(*line, what));
                }
            }
        }
        Ok(())
    }

    /// Finds each topic's team. A name comes before a pattern, and a pattern before a wider one.
    fn owners<'a>(
        &self,
        claims: &[Claim<'a>],
        split: &mut Split,
    ) -> Result<BTreeMap<&'a String, usize>> {
        let mut rivals = BTreeMap::<_, Vec<_>>::new();
        for (index, claim) in claims.iter().enumerate() {
            claim.topics.iter().for_each(|topic| rivals.entry(*topic).or_default().push(index));
        }
        let width = |at: &usize| {
            (matches!(claims[*at].entry, Selector::Pattern(_)), claims[*at].topics.len())
        };
        let mut owners = BTreeMap::new();
        let mut judged = BTreeSet::new();
        let mut clashes = Vec::new();
        for (topic, indexes) in rivals {
            let best = indexes.iter().copied().min_by_key(width).expect("a topic has a claim");
            let winner = &claims[best];
            owners.insert(topic, winner.team);
            for other in indexes.into_iter().filter(|at| claims[*at].team != winner.team) {
                if !judged.insert((best, other)) {
                    continue;
                }
                let loser = &claims[other];
                let [ours, theirs] = [winner, loser].map(|it| {
                    let team = split.waves[it.team].owner.as_deref().unwrap_or_default();
                    format!("`{team}` (`{}`, line {})", it.word, it.line)
                });
                if width(&best) < width(&other) && winner.topics.is_subset(&loser.topics) {
                    split
                        .notes
                        .push(format!("{topic} goes to {ours}, which is narrower than {theirs}"));
                } else {
                    clashes.push((
                        winner.line.max(loser.line),
                        format!("{topic} is given to {ours} and to {theirs}"),
                    ));
                }
            }
        }
        let Some((line, _)) = clashes.first() else { return Ok(owners) };
        Err(mistake(&self.path, *line, some_of(clashes.iter().map(|it| &it.1))).remedy(
            "A topic moves in one wave. Keep one of the rows, or name the topic in one row.",
        ))
    }
}

/// A pattern stays one, for topics to come, unless it matches another team's topic.
fn fill(waves: &mut [Proposal], claims: &[Claim<'_>], owners: &BTreeMap<&String, usize>) {
    let mut covered = BTreeSet::<&String>::new();
    let mut written = BTreeSet::new();
    for Claim { team, entry, topics, .. } in claims {
        let is_own = !topics.is_empty() && topics.iter().all(|topic| owners[topic] == *team);
        if let Selector::Pattern(text) = entry
            && is_own
            && written.insert(text)
        {
            waves[*team].patterns.push(text.clone());
            // These are taken only when they are named in full.
            covered.extend(topics.iter().filter(|topic| !topic.starts_with("__")));
        }
    }
    for (topic, team) in owners {
        waves[*team].topics.push((*topic).clone());
        waves[*team].patterns.extend((!covered.contains(topic)).then(|| pattern(topic)));
    }
}

/// Returns a key that is equal for names that differ only in case, or in accents on Latin letters.
fn same_team(team: &str) -> String {
    let plain = |c: char| match deunicode_char(c) {
        Some(plain) if c < '\u{370}' || !c.is_alphabetic() && c < '\u{2100}' => plain.to_owned(),
        _ => c.to_string(),
    };
    team.to_lowercase().chars().map(plain).collect()
}

/// Gives each wave a name of its own that is easy to type.
fn name(waves: &mut [Proposal]) {
    let mut taken = BTreeSet::new();
    for wave in waves {
        let plain = deunicode(wave.owner.as_deref().unwrap_or(UNASSIGNED)).to_lowercase();
        let words = plain
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|it| !it.is_empty());
        let mut stem = Vec::from_iter(words).join("-");
        stem.truncate(MAX_WAVE_NAME_LENGTH);
        if stem.is_empty() {
            stem.push_str("team");
        }
        let mut names = [stem.clone()].into_iter().chain((2..).map(|it| format!("{stem}-{it}")));
        wave.name = names.find(|name| taken.insert(name.clone())).expect("the numbers do not end");
    }
}
