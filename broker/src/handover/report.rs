//! The findings as text that can be put at the end of a properties file.

use std::fmt;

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
                writeln!(f, "# Remove the key {}", ferry_client::escape_property_key(key))?;
            }
            for line in &finding.add {
                writeln!(f, "{line}")?;
            }
        }
        Ok(())
    }
}
