//! Kafka 4.4's own tools, and what they print about Ferry.

mod checkers;
mod groups;
mod log_dirs;
mod records;
mod topics;
mod transactions;

use std::collections::BTreeMap;

use anyhow::Result;
use ferry_compat_tests::{Ferry, Java, Output};

/// The arguments are split at spaces.
fn tool(ferry: &Ferry, name: &str, arguments: &str) -> Java {
    Java::tool(name).args(["--bootstrap-server", &ferry.bootstrap()]).args(arguments.split(' '))
}

/// What a tool prints on its way to exit code 0.
async fn printed(ferry: &Ferry, name: &str, arguments: &str) -> Result<String> {
    Ok(tool(ferry, name, arguments).run().await?.success()?.stdout)
}

/// Some tools exit with 0 whatever happens, so only their words count.
async fn check_says(ferry: &Ferry, name: &str, arguments: &str, expected: &str) -> Result<Output> {
    let output = tool(ferry, name, arguments).run().await?;
    assert!(output.text().contains(expected), "expected `{expected}`, but {output}");
    Ok(output)
}

/// The sorted rows of a table whose first line names its columns, cut down to `wanted`.
fn columns(table: &str, wanted: &[&str]) -> Vec<String> {
    let mut lines = table.lines().filter(|line| !line.trim().is_empty());
    let header = lines.next().unwrap_or_default().split_whitespace();
    let mut rows = Vec::from_iter(lines.map(|line| {
        let cells: BTreeMap<_, _> = header.clone().zip(line.split_whitespace()).collect();
        let cell = |name| *cells.get(name).unwrap_or_else(|| panic!("no {name} in:\n{table}"));
        wanted.iter().map(cell).collect::<Vec<_>>().join(" ")
    }));
    rows.sort();
    rows
}
