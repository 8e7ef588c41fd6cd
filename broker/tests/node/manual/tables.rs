//! Reads the tables of the manual. The tests of `migrate` use this file too.

use std::collections::BTreeSet;
use std::fmt::Debug;

/// The part of a page under one second-level heading.
pub fn section<'a>(page: &'a str, heading: &str) -> &'a str {
    let found = page.split("\n## ").find(|section| section.lines().next() == Some(heading));
    found.unwrap_or_else(|| panic!("the page has no section {heading:?}"))
}

/// The cells of each row, from all tables whose first column has this title.
pub fn rows<'a>(text: &'a str, title: &str) -> Vec<Vec<&'a str>> {
    let tables = text.split("\n\n").filter(|block| block.starts_with(&format!("| {title} |")));
    let lines = tables.flat_map(|table| table.lines().skip(2));
    let cells = |line: &'a str| Vec::from_iter(line.split_terminator('|').skip(1).map(str::trim));
    let rows = Vec::from_iter(lines.map(cells));
    assert!(!rows.is_empty(), "there is no table that begins with {title:?}");
    rows
}

/// What stands in backticks.
pub fn quoted(cell: &str) -> impl Iterator<Item = String> {
    cell.split('`').skip(1).step_by(2).map(str::to_owned)
}

/// What stands in backticks in the first column of those tables.
pub fn names(text: &str, title: &str) -> Vec<String> {
    rows(text, title).iter().flat_map(|row| quoted(row[0])).collect()
}

#[track_caller]
pub fn assert_same<T: Ord + Debug>(
    in_manual: impl IntoIterator<Item = T>,
    in_product: impl IntoIterator<Item = T>,
) {
    let (manual, product) = (BTreeSet::from_iter(in_manual), BTreeSet::from_iter(in_product));
    let missing = Vec::from_iter(product.difference(&manual));
    let stale = Vec::from_iter(manual.difference(&product));
    assert!(manual == product, "the manual lacks {missing:#?}, and should not have {stale:#?}");
}
