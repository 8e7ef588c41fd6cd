//! The benchmarks stay in working order. Nothing here looks at speed.

use anyhow::Result;
use ferry_compat_tests::{Output, Process, Scratch};
use tokio::process::Command;

async fn benchmark(arguments: &str) -> Result<Output> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_benchmark"));
    command.args(["--megabytes", "4", "--rounds", "1"]).args(arguments.split(' '));
    Process::run(command).await?.success()
}

#[tokio::test]
async fn every_contestant_makes_a_complete_copy_of_a_small_backlog() -> Result<()> {
    let folder = Scratch::new()?;
    let output = benchmark(&format!("copy --plot {}", folder.file("plot.svg"))).await?;
    assert_eq!(output.stderr.matches("made a complete copy").count(), 3, "{output}");
    assert_eq!(output.stdout.matches("| Copy, zstd").count(), 4, "{output}");
    assert_eq!(std::fs::read_to_string(folder.file("plot.svg"))?.matches("Copy, zstd").count(), 4);
    Ok(())
}

#[tokio::test]
async fn ferry_makes_a_complete_copy_over_tls_and_over_long_links() -> Result<()> {
    let output = benchmark("links --alone").await?;
    assert_eq!(output.stderr.matches("Ferry made a complete copy").count(), 3, "{output}");
    Ok(())
}

#[tokio::test]
async fn status_and_clients_see_the_whole_of_two_small_estates() -> Result<()> {
    let output = benchmark("status --partitions 20").await?;
    assert_eq!(output.stdout.matches("| 10× estate").count(), 2, "{output}");
    Ok(())
}

#[tokio::test]
async fn every_forwarded_write_succeeds() -> Result<()> {
    let output = benchmark("forwarded --seconds 1").await?;
    assert_eq!(output.stdout.matches("| Forwarded writ").count(), 2, "{output}");
    Ok(())
}

#[tokio::test]
async fn a_small_estate_is_cut_over_and_rolled_back() -> Result<()> {
    let output = benchmark("rollback --partitions 20").await?;
    assert_eq!(output.stdout.matches("| Rollback after").count(), 2, "{output}");
    Ok(())
}

#[tokio::test]
async fn a_small_backlog_is_proven_by_verify_by_the_playbook_of_init_and_by_a_rehearsal()
-> Result<()> {
    let output = benchmark("verify job rehearse --alone").await?;
    assert_eq!(output.stdout.matches("| `migrate verify").count(), 4, "{output}");
    assert!(output.stderr.contains("proven in") && output.stdout.contains("rehearse"), "{output}");
    Ok(())
}
