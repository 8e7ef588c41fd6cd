//! Ends work early on Ctrl-C or SIGTERM.

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};

/// Drops `work` on Ctrl-C or SIGTERM.
pub(super) async fn until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        caught = interruption() => caught.and(Err(Failure::unfinished("interrupted"))),
        result = work => result,
    }
}

/// SIGHUP is left alone, so that `nohup` works.
pub(super) async fn interruption() -> Result<()> {
    let listen =
        |kind| signal(kind).map_err(|e| Failure::unfinished(format!("cannot catch signals: {e}")));
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
