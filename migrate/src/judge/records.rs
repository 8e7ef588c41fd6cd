//! What the comparison of records has proven.

use ferry_wire::{Offset, TopicPartition};

use crate::journal::{ByPartition, Compared, Outcome};
use crate::words::{count, number, some_of};

/// Says how much of each partition, up to its goal, `progress` covers.
pub fn records_claim<'a>(
    progress: &ByPartition<Compared>,
    goals: impl Iterator<Item = (&'a TopicPartition, Offset)>,
    at_cut: bool,
) -> Outcome {
    let mut equal = 0;
    let mut partitions = 0;
    let mut means = Means::default();
    let mut keys_in_doubt = false;
    let [mut compacted, mut expired, mut unread, mut undecided] =
        [(); 4].map(|()| Uncompared::default());
    for (partition, goal) in goals {
        let compared = progress.get(partition).copied().unwrap_or_default();
        equal += compared.equal;
        partitions += 1;
        means.add(&compared);
        keys_in_doubt |= compared.keys_in_doubt;
        compacted.add(partition, compared.compacted);
        expired.add(partition, compared.expired);
        unread.add(partition, goal - compared.next);
        undecided.add(partition, compared.next.min(goal) - compared.committed_next);
    }
    let mut warnings = Vec::new();
    let keys = if keys_in_doubt { "has not been compared since" } else { "is the same" };
    let why = format!("compaction has taken them from one side; each key's latest value {keys}");
    warnings.extend(compacted.not_compared("record", &why));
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
            "{} in {partitions} equal {extent} (offset, key, value, headers, timestamp{}), {}",
            count(equal, "record"),
            if undecided.amount == 0 { ", commit status" } else { "" },
            means.describe(equal),
        )),
    };
    outcome.warnings(warnings)
}

/// How the equal records were compared.
#[derive(Default)]
struct Means {
    identical: u64,
    witnessed: u64,
    /// In some partition, librdkafka has not been over all that was compared as bytes.
    is_sampled: bool,
}

impl Means {
    fn add(&mut self, compared: &Compared) {
        self.identical += compared.identical;
        self.witnessed += compared.witnessed();
        self.is_sampled |= compared.identical > 0 && !compared.is_deep();
    }

    fn describe(&self, equal: u64) -> String {
        let how = match equal.saturating_sub(self.identical) {
            _ if self.identical == 0 => return "compared one by one with librdkafka".to_owned(),
            0 => "compared as bytes".to_owned(),
            decoded => format!("compared as bytes but for {} that were decoded", number(decoded)),
        };
        let witnessed = number(self.witnessed);
        match self.witnessed {
            0 => how,
            _ if self.is_sampled => format!("{how}; librdkafka also read a sample of {witnessed}"),
            all if all >= equal => format!("{how}; librdkafka also read all of them"),
            _ => format!("{how}; librdkafka also read the {witnessed} that were still there"),
        }
    }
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
