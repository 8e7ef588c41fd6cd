//! The findings as text that can be put at the end of a properties file.

use std::fmt::{self, Write};

use ferry_wire::handover::HandoverFinding;

/// What stands between a node and Apache Kafka. It shows as comments and the lines to add, and
/// holds no secret.
#[derive(Debug)]
pub struct HandoverReport(pub(super) Vec<HandoverFinding>);

impl HandoverReport {
    /// Returns whether it has nothing but notes.
    pub fn is_ready(&self) -> bool {
        !self.0.iter().any(HandoverFinding::is_obstacle)
    }

    /// A sentence or two that sum it up.
    pub fn verdict(&self) -> String {
        let obstacles = || self.0.iter().filter(|it| it.is_obstacle());
        let by_hand = obstacles().filter(|it| it.add.is_empty() || !it.remove.is_empty()).count();
        match (obstacles().count(), by_hand) {
            (0, _) => {
                "Ready. Nothing was found that keeps Apache Kafka from taking this node's place."
                    .into()
            }
            (all, 0) => format!(
                "Not ready: {all} finding(s). Add the lines to the end of the config file, and check again."
            ),
            (all, _) => format!(
                "Not ready: {all} finding(s), of which {by_hand} need more than added lines. Do as each says, and check again."
            ),
        }
    }
}

impl fmt::Display for HandoverReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.0 {
            // A line break in a quoted name would end the comment.
            let message = finding.message.replace(char::is_control, " ");
            writeln!(f, "\n# {}: {message}", finding.consequence)?;
            for key in &finding.remove {
                writeln!(f, "# Remove the key {}", escaped(key, true))?;
            }
            for line in &finding.add {
                writeln!(f, "{line}")?;
            }
        }
        Ok(())
    }
}

pub(super) fn line(key: &str, value: &str) -> String {
    format!("{}={}", escaped(key, true), escaped(value, false))
}

/// Escapes the text into ASCII, which Ferry and Java read alike.
fn escaped(text: &str, is_key: bool) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match u8::try_from(unit).map(char::from) {
            Ok('\\') => escaped.push_str(r"\\"),
            Ok(mark @ (' ' | '=' | ':')) if is_key => escaped.extend(['\\', mark]),
            Ok(plain @ ' '..='~') => escaped.push(plain),
            _ => _ = write!(escaped, r"\u{unit:04x}"),
        }
    }
    escaped
}
