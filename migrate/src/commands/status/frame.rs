//! One screen of `status --watch`. It fits the terminal however large the migration is.

use super::snapshot::Snapshot;
use crate::report::words::{self, number, printable};
use crate::report::{PartitionStatus, StepState, partition_heading};

const MAX_STEPS: usize = 7;
const MAX_WARNINGS: usize = 2;

pub fn lines(snapshot: &Snapshot, rows: usize, columns: usize) -> Vec<String> {
    let width = columns.saturating_sub(1).max(20);
    let mut lines = words::wrap(&snapshot.message(), width);
    lines.extend(snapshot.warnings.iter().take(MAX_WARNINGS).map(|it| format!("warning: {it}")));
    lines.push(String::new());

    let steps = &snapshot.steps;
    let current =
        steps.iter().position(|step| step.state != StepState::Done).unwrap_or(steps.len());
    let first = current.saturating_sub(MAX_STEPS / 2).min(steps.len().saturating_sub(MAX_STEPS));
    let shown = steps.iter().skip(first).take(MAX_STEPS);
    lines.extend(shown.map(|step| step.label() + step.message.as_deref().unwrap_or_default()));

    if !snapshot.partitions.is_empty() {
        lines.extend([String::new(), partition_heading()]);
        let room = rows.saturating_sub(lines.len() + 3);
        lines.extend(snapshot.partitions.iter().take(room).map(PartitionStatus::line));
        if let Some(more @ 1..) = snapshot.partitions.len().checked_sub(room) {
            lines.push(format!("... and {} more, none of them worse", number(more)));
        }
        lines.extend(
            snapshot.partitions[0].error.iter().map(|error| format!("first error: {error}")),
        );
    }
    lines.truncate(rows.saturating_sub(1).max(1));
    lines
        .iter()
        .map(|line| console::truncate_str(&printable(line), width, "...").into_owned())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::StepStatus;

    #[test]
    fn ten_thousand_partitions_fit_a_small_terminal() {
        let step = |number| StepStatus {
            number,
            step: "wait_for_zero_lag",
            wave: None,
            state: if number < 40 { StepState::Done } else { StepState::Pending },
            message: Some("x".repeat(200)),
        };
        let partition = |partition| PartitionStatus {
            topic: "a-very-long-name-".repeat(9),
            partition,
            state: "LOG_ALIGNMENT".to_owned(),
            source_offset: Some(123_456_789_012),
            destination_offset: Some(0),
            lag: Some(123_456_789),
            lag_ms: None,
            error: None,
        };
        let snapshot =
            Snapshot::of_rows((1..100).map(step).collect(), (0..10_000).map(partition).collect());
        let lines = lines(&snapshot, 24, 80);
        assert!(
            lines.len() < 24 && lines.iter().all(|line| line.chars().count() < 80),
            "{lines:#?}"
        );
        for expected in
            ["3s left", " 40 wait_for_zero_lag", "name--0 ", "LOG_ALIGNMENT", "9,990 more"]
        {
            assert!(lines.iter().any(|line| line.contains(expected)), "{expected}: {lines:#?}");
        }
    }
}
