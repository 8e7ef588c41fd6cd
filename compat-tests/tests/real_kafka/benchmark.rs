//! The benchmark stays in working order. Nothing here looks at speed.

use anyhow::Result;
use ferry_compat_tests::Process;
use tokio::process::Command;

#[tokio::test]
async fn every_contestant_makes_a_complete_copy_of_a_small_backlog() -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_benchmark"));
    command.args(["--megabytes", "4", "--rounds", "1"]);
    let output = Process::run(command).await?.success()?;
    assert_eq!(output.stderr.matches("made a complete copy").count(), 3, "{output}");
    assert!(output.stdout.contains("times MirrorMaker 2's"), "{output}");
    Ok(())
}
