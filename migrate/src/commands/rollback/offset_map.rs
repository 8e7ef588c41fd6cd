//! Where the records that were copied back lie on each side.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ferry_wire::{Offset, TopicPartition};
use serde_json::json;

use crate::commands::write_whole;
use crate::failure::Result;

/// Records that lie one after another on both sides.
#[derive(Debug, Clone, Copy)]
struct Run {
    destination: Offset,
    source: Offset,
    count: i64,
}

#[derive(Debug, Clone)]
pub struct OffsetMap {
    /// Below it, offsets are the same on both sides.
    cut: Offset,
    runs: Vec<Run>,
    /// Offsets after the cut that the source did not get from the destination.
    pub strangers: i64,
}

impl OffsetMap {
    pub fn new(cut: Offset, strangers: i64) -> Self {
        Self { cut, runs: Vec::new(), strangers }
    }

    pub fn push(&mut self, destination: Offset, source: Offset) {
        match self.runs.last_mut() {
            Some(run)
                if run.destination + run.count == destination
                    && run.source + run.count == source =>
            {
                run.count += 1
            }
            _ => self.runs.push(Run { destination, source, count: 1 }),
        }
    }

    pub fn records(&self) -> i64 {
        self.runs.iter().map(|run| run.count).sum()
    }

    /// Where a consumer goes on that has read the destination up to `position`.
    pub fn position(&self, position: Offset) -> Offset {
        let begun = self.runs.partition_point(|run| run.destination < position);
        match self.runs[..begun].last() {
            Some(run) => run.source + (position - run.destination).min(run.count),
            None => position.min(self.cut),
        }
    }
}

pub fn write(
    state_dir: &Path,
    wave: Option<&str>,
    maps: &BTreeMap<TopicPartition, OffsetMap>,
) -> Result<PathBuf> {
    let partitions = maps.iter().map(|(place, map)| {
        let runs = map.runs.iter().map(|run| {
            json!({ "destination": run.destination.0, "source": run.source.0, "count": run.count })
        });
        let runs: Vec<_> = runs.collect();
        json!({ "topic": &*place.topic, "partition": place.partition, "cut": map.cut.0, "runs": runs })
    });
    let map = json!({ "format": 1, "partitions": partitions.collect::<Vec<_>>() });
    let name = wave.map_or("offset-map.json".to_owned(), |wave| format!("offset-map.{wave}.json"));
    write_whole(&state_dir.join(name), &format!("{map:#}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_neither_skips_nor_repeats_a_record() {
        // Markers lie at 100 and 103 on the destination.
        let mut map = OffsetMap::new(Offset(100), 0);
        for (destination, source) in [(101, 100), (102, 101), (104, 102)] {
            map.push(Offset(destination), Offset(source));
        }
        let positions = [7, 100, 101, 102, 103, 104, 105, 106].map(|at| map.position(Offset(at)).0);
        assert_eq!(positions, [7, 100, 100, 101, 102, 102, 103, 103]);
    }
}
