//! The least rights, read from the table in `docs/security.md`.

use ferry_wire::security::{Acl, CLUSTER_NAME, Operation, ResourceType, WILDCARD};

const MANUAL: &str = include_str!("../../../docs/security.md");

/// Whom the rights are for, and what they apply to.
pub struct Holder<'a> {
    /// `source` or `destination`.
    pub cluster: &'a str,
    pub principal: &'a str,
    pub topic: &'a str,
    pub playbook: &'a str,
}

impl Holder<'_> {
    /// The ACLs that the table's rows for these purposes ask for on this cluster.
    pub fn acls(&self, purposes: &[&str]) -> Vec<Acl> {
        let lock = format!("ferry-migrate-{}", self.playbook);
        let columns = [
            (ResourceType::Cluster, CLUSTER_NAME),
            (ResourceType::Topic, self.topic),
            (ResourceType::Group, WILDCARD),
            (ResourceType::Group, &lock),
            (ResourceType::TransactionalId, WILDCARD),
        ];
        let mut acls = Vec::new();
        for purpose in purposes {
            let start = format!("| {purpose} |");
            let rows = Vec::from_iter(MANUAL.lines().filter_map(|line| line.strip_prefix(&start)));
            assert!(!rows.is_empty(), "the manual has no row for {purpose}");
            let cluster = format!(" {} |", self.cluster);
            for row in rows.iter().filter_map(|row| row.strip_prefix(&cluster)) {
                for ((kind, name), cell) in columns.into_iter().zip(row.split('|')) {
                    let words = cell.split(',').map(str::trim).filter(|word| !word.is_empty());
                    acls.extend(words.map(|it| Acl::allow(self.principal, named(it), kind, name)));
                }
            }
        }
        acls.sort();
        acls.dedup();
        acls
    }
}

fn named(word: &str) -> Operation {
    let found = (0..16).map(Operation::from_code).find(|it| format!("{it:?}") == word);
    found.unwrap_or_else(|| panic!("the manual names `{word}`, which is no operation"))
}
