//! Which partition of an internal topic holds a key.

/// Kafka's choice for a group id or a transactional id, so that either broker finds what the
/// other wrote: `Utils.abs(key.hashCode()) % partitions`.
pub fn partition_for(key: &str, partitions: i32) -> i32 {
    // Kafka's `abs` maps the one value without a positive twin to zero.
    java_hash(key).checked_abs().unwrap_or(0) % partitions.max(1)
}

fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash, unit| hash.wrapping_mul(31).wrapping_add(i32::from(unit)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_javas() {
        assert_eq!(java_hash(""), 0);
        assert_eq!(java_hash("hello"), 99_162_322);
        assert_eq!(java_hash("\u{1f600}"), 1_772_899, "counts UTF-16 units");
        assert_eq!(java_hash("polygenelubricants"), i32::MIN);
    }

    #[test]
    fn negative_hashes_are_mirrored_not_masked() {
        assert_eq!(java_hash("my-group"), -1_906_497_762);
        assert_eq!(partition_for("my-group", 50), 12);
        assert_eq!(partition_for("polygenelubricants", 50), 0);
    }
}
