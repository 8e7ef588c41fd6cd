//! The comparisons that tests of several modules end with.

use std::fmt::Debug;

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, eventually};

/// Each stopped partition holds its source's very bytes, and nothing else.
pub async fn check_same_bytes(old: &Client, new: &Client, topics: &[&str]) -> Result<()> {
    let partitions = old.partitions(topics).await?;
    assert_eq!(new.partitions(topics).await?, partitions);
    for partition in &partitions {
        let original = old.raw_log(partition).await?;
        let copy = eventually("a copy to be served", async || new.raw_log(partition).await).await?;
        assert_eq!(copy.offsets, original.offsets, "{partition}");

        let mut copied = copy.batches();
        for batch in original.batches() {
            let same = copied.next().is_some_and(|copied| copied.bytes() == batch.bytes());
            assert!(same, "{partition} differs in the batch at {}", batch.base_offset());
        }
        assert!(copied.next().is_none(), "{partition} has a batch that its source lacks");
    }
    Ok(())
}

/// Like `assert_eq!`, but shows only the first difference of two long lists.
pub fn check_equal<T: PartialEq + Debug>(expected: &[T], found: &[T]) -> Result<()> {
    for index in 0..expected.len().max(found.len()) {
        let (expected, found) = (expected.get(index), found.get(index));
        ensure!(expected == found, "item {index} should be {expected:?}, but is {found:?}");
    }
    Ok(())
}
