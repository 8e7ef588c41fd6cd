//! `migrate` as an operator uses it, against Kafka 2.1.

mod browser;
mod changes;
mod chromium;
mod clients;
mod live;
mod old_cluster;
mod planning;
mod project;
mod rollback;
mod shipped;
mod status;
mod zookeeper;

use std::fs;

use anyhow::Result;
use ferry_compat_tests::{Ferry, Output, Port, Process, Scratch, binary};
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

/// Restarts the destination with a listener on which SCRAM users can log in.
async fn add_sasl_listener(ferry: &mut Ferry) -> Result<Port> {
    let (port, file) = (Port::claim()?, ferry.data_dir().with_file_name("server.properties"));
    let listener = format!("listeners=SASL_PLAINTEXT://{},", port.address());
    let settings = fs::read_to_string(&file)?.replace("listeners=", &listener);
    let more = "
        listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT
        sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512";
    fs::write(file, settings + more)?;
    ferry.stop().await?;
    ferry.restart().await?;
    Ok(port)
}
