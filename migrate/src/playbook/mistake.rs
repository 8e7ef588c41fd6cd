//! What is wrong with a playbook, and how to put it right.

/// One fault, at one line of the playbook.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mistake {
    pub line: usize,
    pub problem: String,
    pub remedy: String,
}

impl Mistake {
    pub fn new(line: usize, problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { line, problem: problem.into(), remedy: remedy.into() }
    }

    /// A name that is none of `known`. `what` is its kind, such as "step".
    pub fn unknown(line: usize, what: &str, name: &str, within: &str, known: &[&str]) -> Self {
        let remedy = match (nearest(name, known), known) {
            (Some(near), _) => format!("Did you mean `{near}`?"),
            (None, []) => "Remove it: there are no options here.".to_owned(),
            (None, _) => format!("Use one of: {}.", known.join(", ")),
        };
        Self::new(line, format!("unknown {what} `{}`{within}", shortened(name)), remedy)
    }
}

/// The known name that `name` is most likely a slip for.
pub fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = shortened(name).to_lowercase().replace(['-', ' '], "_");
    let likeness = |candidate: &str| {
        let spelling = strsim::normalized_damerau_levenshtein(&name, candidate);
        let is_extension = name.starts_with(candidate) || candidate.starts_with(&name);
        if is_extension && name.len() > 2 { spelling.max(0.7) } else { spelling }
    };
    known
        .iter()
        .map(|candidate| (likeness(candidate), *candidate))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Returns enough of the user's text to recognise it by.
pub fn shortened(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
