//! `confirm` and `run`: the steps that hand over to a person or a script.

use std::io;
use std::path::{self, Path};
use std::time::Duration;

use tokio::process::Command;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::failure::{Failure, Result};
use crate::journal::{History, Outcome};
use crate::migration::Migration;
use crate::report::{Report, words};

/// Whoever answers a `confirm`.
pub trait Operator {
    /// Returns how the answer came about, or an error for "no".
    async fn confirm(&mut self, question: &str, report: &Report) -> Result<String>;
}

/// `--yes`
pub struct Yes;

impl Operator for Yes {
    async fn confirm(&mut self, question: &str, report: &Report) -> Result<String> {
        report.note(question);
        Ok("confirmed by --yes".to_owned())
    }
}

pub struct Terminal;

impl Operator for Terminal {
    /// Only a clear answer counts: an Enter pressed hours ago must not end the run.
    async fn confirm(&mut self, question: &str, report: &Report) -> Result<String> {
        loop {
            report.ask(question);
            // A thread of its own, since a read cannot be cancelled and tokio would wait for it.
            let (sender, answer) = oneshot::channel();
            std::thread::spawn(move || sender.send(io::stdin().lines().next()));
            let line = answer.await.ok().flatten().and_then(io::Result::ok);
            match line.map(|line| line.trim().to_lowercase()).as_deref() {
                Some("y" | "yes") => return Ok("confirmed".to_owned()),
                Some("n" | "no") | None => return Err(Failure::unfinished("not confirmed")),
                Some(_) => {}
            }
        }
    }
}

pub async fn confirm(
    migration: &Migration<'_>,
    operator: &mut impl Operator,
    question: &str,
    limit: Duration,
) -> Result<Outcome> {
    let unanswered =
        |_| Failure::unfinished(format!("no answer within {}", words::duration(limit)));
    let answer = timeout(limit, operator.confirm(question, migration.report)).await;
    answer.map_err(unanswered)?.map(Outcome::new)
}

pub async fn run_hook(
    migration: &Migration<'_>,
    history: &History,
    state_dir: &Path,
    line: &str,
    limit: Duration,
) -> Result<Outcome> {
    let playbook = migration.playbook;
    let absolute = |path: &Path| path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let attempt = history.attempt.as_ref().map_or(1, |attempt| attempt.number);
    let mut command = Command::new("sh");
    command
        .args(["-c", line])
        .current_dir(playbook.folder())
        .env("MIGRATE_NAME", &playbook.name)
        .env("MIGRATE_SOURCE", &playbook.source.bootstrap)
        .env("MIGRATE_DESTINATION", &playbook.destination.bootstrap)
        .env("MIGRATE_PLAYBOOK", absolute(&playbook.path))
        .env("MIGRATE_STATE_DIR", absolute(state_dir))
        .env("MIGRATE_STEP", (history.finished.len() + 1).to_string())
        .env("MIGRATE_ATTEMPT", attempt.to_string())
        .env("MIGRATE_STOPPED", history.stop().is_some().to_string())
        .env("MIGRATE_WAVE", playbook.wave.as_deref().unwrap_or_default())
        // Our stdout is for JSON alone.
        .stdout(io::stderr())
        .kill_on_drop(true);
    for (side, id) in &history.cluster_ids {
        command.env(format!("MIGRATE_{}_CLUSTER_ID", side.name().to_uppercase()), id);
    }

    migration.report.note(format!("$ {}", line.trim()));
    match timeout(limit, command.status()).await {
        Ok(Ok(status)) if status.success() => Ok(Outcome::new("the command succeeded")),
        Ok(Ok(status)) => Err(Failure::unfinished(format!("the command failed ({status})"))
            .remedy("Put it right; the next run starts with it.")),
        Ok(Err(error)) => Err(Failure::unfinished(format!("cannot start sh: {error}"))),
        Err(_) => {
            let message = format!("the command did not end within {}", words::duration(limit));
            Err(Failure::unfinished(message).remedy(
                "Its shell was killed, but programs that it started may still run. For more \
                 time, write `run: { command: ..., timeout: 2h }`.",
            ))
        }
    }
}
