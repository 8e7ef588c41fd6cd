//! `run`: the step that hands over to a script.

use std::io;
use std::path::{self, Path};
use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::journal::{Journal, Outcome};
use crate::playbook::Step;
use crate::words;

pub async fn run(
    migration: &Migration<'_>,
    journal: &Journal,
    step: &Step,
    line: &str,
    limit: Duration,
) -> Result<Outcome> {
    let playbook = migration.playbook;
    let history = journal.history();
    let absolute = |path: &Path| path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let attempt = history.attempt_at(step).map_or(1, |attempt| attempt.number);
    let mut command = Command::new("sh");
    command
        .args(["-c", line])
        .current_dir(playbook.folder())
        .env("MIGRATE_NAME", &playbook.name)
        .env("MIGRATE_SOURCE", &playbook.source.bootstrap)
        .env("MIGRATE_DESTINATION", &playbook.destination.bootstrap)
        .env("MIGRATE_PLAYBOOK", absolute(&playbook.path))
        .env("MIGRATE_STATE_DIR", absolute(journal.folder()))
        .env("MIGRATE_STEP", step.number.to_string())
        .env("MIGRATE_ATTEMPT", attempt.to_string())
        .env("MIGRATE_STOPPED", history.stop().is_some().to_string())
        .env("MIGRATE_WAVE", playbook.wave.as_deref().unwrap_or_default())
        // Our stdout is for JSON alone.
        .stdout(io::stderr())
        .kill_on_drop(true);
    for (side, id) in &history.cluster_ids {
        command.env(format!("MIGRATE_{}_CLUSTER_ID", side.name().to_uppercase()), id);
    }

    migration.reporter.note(format!("$ {}", line.trim()));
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
