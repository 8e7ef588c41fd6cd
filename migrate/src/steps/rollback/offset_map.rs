//! Writes down where the records that were copied back lie on each side.

use std::path::{Path, PathBuf};

use ferry_wire::TopicPartition;
use serde_json::json;

use crate::failure::Result;
use crate::journal::Return;
use crate::report::write_whole;

pub fn write<'a>(
    state_dir: &Path,
    wave: Option<&str>,
    returned: impl Iterator<Item = (&'a TopicPartition, &'a Return)>,
) -> Result<PathBuf> {
    let partitions = returned.map(|(partition, Return { cut, runs, .. })| {
        json!({ "topic": &*partition.topic, "partition": partition.partition, "cut": cut.0, "runs": runs })
    });
    let map = json!({ "format": 1, "partitions": partitions.collect::<Vec<_>>() });
    let name = wave.map_or("offset-map.json".to_owned(), |wave| format!("offset-map.{wave}.json"));
    write_whole(&state_dir.join(name), &format!("{map:#}\n"))
}
