//! Waiting for every broker to apply a change, and how that fails.

use std::time::Duration;

use ferry_client::ClientError;
use tokio::time::{Instant, sleep};

/// Writes may be waiting, so the first looks come soon.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum FenceError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error("topic {0} has a fence of some other run")]
    OthersFence(String),
    #[error("timed out waiting {goal}: {}", laggards[0].what)]
    TimedOut { goal: &'static str, laggards: Vec<Laggard> },
}

/// A broker that does not apply a change yet.
#[derive(Debug)]
pub struct Laggard {
    pub topic: Option<String>,
    pub what: String,
}

/// Repeats `look` until it finds nothing, and otherwise fails with what it last found.
pub(super) async fn until_none<F: Future<Output = Result<Vec<Laggard>, ClientError>>>(
    goal: &'static str,
    timeout: Duration,
    look: impl Fn() -> F,
) -> Result<(), FenceError> {
    let (deadline, mut pause) = (Instant::now() + timeout, FIRST_PAUSE);
    loop {
        let laggards = look().await?;
        if laggards.is_empty() {
            return Ok(());
        }
        if Instant::now() > deadline {
            return Err(FenceError::TimedOut { goal, laggards });
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
