//! Waiting on conditions.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::time::{sleep, timeout};

/// How long anything may take. It only ends a hung test, so it allows for a very busy machine.
pub const PATIENCE: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Repeats `attempt` until it succeeds. On giving up, reports its last error.
///
/// Write the condition with `ensure!`, so that the error tells what was seen instead.
pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut last_error = anyhow!("the first attempt never ended");
    let repeat = async {
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => last_error = error,
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let outcome = timeout(PATIENCE, repeat).await;
    outcome.map_err(|_| last_error.context(format!("gave up waiting for {what}")))
}

/// Like [`eventually`], for a condition that cannot come true once `program` has ended.
pub(crate) async fn while_running<T>(
    program: &str,
    mut is_running: impl AsyncFnMut() -> Result<bool>,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let outcome = eventually(what, async || {
        let running = is_running().await?;
        match attempt().await {
            Err(error) if running => Err(error),
            outcome => Ok(outcome),
        }
    });
    outcome.await?.with_context(|| format!("`{program}` ended while we waited for {what}"))
}
