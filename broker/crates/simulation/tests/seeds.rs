//! The simulator's seeds for every test run. Only on Linux does a seed decide the whole run.
#![cfg(target_os = "linux")]

use std::process::Command;

fn simulate(arguments: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
    let output = command.args(arguments).env_remove("RUST_LOG").output().expect("it was built");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn ferry_is_safe_under_faults_and_goes_on_once_they_end() {
    simulate(&["many", "0", "120", "--every-sight"]);
}

#[test]
fn a_seed_decides_the_whole_run() {
    let runs = ["0", "1", "2", "3", "10", "5", "6"].map(|seed| {
        let first = simulate(&["one", seed]);
        assert_eq!(first, simulate(&["one", seed]));
        first
    });
    assert_ne!(runs[3], runs[4], "two seeds of one workload gave the same run");
}
