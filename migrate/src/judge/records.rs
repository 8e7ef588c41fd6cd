//! What the comparison of records has proven.

use ferry_wire::{Offset, TopicPartition};

use crate::journal::{ByPartition, Compared, Outcome};
use crate::words::{count, some_of};

/// Says how much of each partition, up to its goal, `progress` covers.
pub fn records_claim<'a>(
    progress: &ByPartition<Compared>,
    goals: impl Iterator<Item = (&'a TopicPartition, Offset)>,
    at_cut: bool,
) -> Outcome {
    let mut equal = 0;
    let mut partitions = 0;
    let [mut compacted, mut expired, mut unread, mut undecided] =
        [(); 4].map(|()| Uncompared::default());
    for (partition, goal) in goals {
        let compared = progress.get(partition).copied().unwrap_or_default();
        equal += compared.equal;
        partitions += 1;
        compacted.add(partition, compared.compacted);
        expired.add(partition, compared.expired);
        unread.add(partition, goal - compared.next);
        undecided.add(partition, compared.next.min(goal) - compared.committed_next);
    }
    let mut warnings = Vec::new();
    warnings.extend(compacted.not_compared(
        "record",
        "compaction has taken them from one side; each key's latest value is the same",
    ));
    warnings.extend(expired.not_compared("offset", "one side's log starts after them"));
    let extent = match (at_cut, unread.amount) {
        (true, 0) => "up to the cut".to_owned(),
        (true, _) => "short of the cut".to_owned(),
        (false, 0) => "so far".to_owned(),
        (false, more) => format!("so far, with {} still to be copied", count(more, "offset")),
    };
    if at_cut {
        warnings.extend(unread.not_compared("offset", "they came after the last `verify_data`"));
        let open = undecided.not_compared("offset", "a transaction was open");
        warnings.extend(open.map(|warning| format!("commit status of {warning}")));
    }
    let partitions = count(partitions, "partition");
    let outcome = match equal {
        0 => Outcome::new(format!("no record was compared in {partitions}")),
        _ => Outcome::proof(format!(
            "{} in {partitions} equal {extent} (offset, key, value, headers, timestamp{})",
            count(equal, "record"),
            if undecided.amount == 0 { ", commit status" } else { "" },
        )),
    };
    outcome.warnings(warnings)
}

/// An amount that was not compared, and where.
#[derive(Default)]
struct Uncompared<'a> {
    amount: u64,
    partitions: Vec<&'a TopicPartition>,
}

impl<'a> Uncompared<'a> {
    fn add(&mut self, partition: &'a TopicPartition, amount: impl TryInto<u64>) {
        if let Ok(amount @ 1..) = amount.try_into() {
            self.amount = self.amount.saturating_add(amount);
            self.partitions.push(partition);
        }
    }

    fn not_compared(&self, unit: &str, why: &str) -> Option<String> {
        let amount = count(self.amount, unit);
        let partitions = some_of(&self.partitions);
        (self.amount > 0).then(|| format!("{amount} not compared: {why} ({partitions})"))
    }
}
