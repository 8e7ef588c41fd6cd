//! Who may read the files that hold secrets.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::properties;
use crate::support::{TestNode, eventually};

fn with_files(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.chain([folder.to_owned()]).collect()
}

fn assert_private(paths: &[PathBuf]) {
    // A file may be renamed or removed meanwhile.
    for (path, found) in paths.iter().filter_map(|it| Some((it, fs::metadata(it).ok()?))) {
        assert_eq!(found.permissions().mode() & 0o077, 0, "{}", path.display());
    }
}

#[tokio::test]
async fn the_metadata_log_is_private_and_an_older_one_is_made_so() {
    let often = [("metadata.log.max.record.bytes.between.snapshots", "1")];
    let (source, node) = tokio::join!(TestNode::start(), TestNode::with(&often));
    let settings = [("bootstrap.servers", &*source.address), ("ssl.key.password", "hunter2")];
    node.cluster.create_mirror("m", &properties(&settings)).await.unwrap();
    let folder = node.data.path().join("__cluster_metadata-0");
    let is_snapshot = |path: &PathBuf| path.extension().is_some_and(|it| it == "checkpoint");
    eventually("a snapshot", async || with_files(&folder).into_iter().find(is_snapshot)).await;
    assert_private(&with_files(&folder));

    let bootstrap = node.data.path().join("bootstrap.checkpoint");
    fs::write(&bootstrap, "").unwrap();
    let all = || [with_files(&folder), vec![bootstrap.clone()]].concat();
    for path in all() {
        drop(fs::set_permissions(path, Permissions::from_mode(0o755)));
    }
    let node = node.restart().await;
    assert_private(&all());
    assert_eq!(node.cluster.list_mirrors().await.unwrap().len(), 1);
}
