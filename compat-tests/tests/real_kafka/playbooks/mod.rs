//! `migrate` as an operator uses it, against Kafka 2.1.

mod browser;
mod live;
mod old_cluster;
mod shipped;

use anyhow::Result;
use ferry_compat_tests::{Output, Process, Scratch, binary};
use serde_json::Value;
use tokio::process::Command;

/// Starts `migrate --json` in `folder`.
fn spawn(folder: &Scratch, arguments: &[&str], variables: &[(&str, &str)]) -> Result<Process> {
    let mut command = Command::new(binary("migrate")?);
    command.arg("--json").args(arguments).envs(variables.iter().copied());
    command.current_dir(folder.path());
    Process::spawn(command)
}

async fn migrate(folder: &Scratch, arguments: &[&str]) -> Result<Output> {
    spawn(folder, arguments, &[])?.wait().await
}

fn events(output: &Output, name: &str) -> Vec<Value> {
    let all = output.stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    all.filter(|event| event["event"] == name).collect()
}

#[track_caller]
fn assert_proven(output: &Output, text: &str) {
    let proven = events(output, "summary")[0]["proven"].to_string();
    assert!(proven.contains(text), "{text:?} is not proven in\n{}", output.stderr);
}
