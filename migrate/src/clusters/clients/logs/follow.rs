//! Who has used a broker between two readings of its request log.

use std::path::{Path, PathBuf};

use ferry_client::Metadata;

use super::BrokerLogs;
use crate::failure::{Failure, Result};
use crate::judge::clients::{Client, Detail, Placement};
use crate::words::count;

/// One broker's files. It goes by the times in them, so neither a rotation nor a time zone matters.
pub struct RequestLog {
    pub pattern: String,
    /// The time of the latest line at the last reading.
    seen_to: String,
    /// How many lines could not be read at the last reading.
    broken_lines: u64,
}

impl RequestLog {
    /// A relative pattern starts in `folder`.
    pub async fn open(folder: &Path, pattern: &str) -> Result<Self> {
        let folder = glob::Pattern::escape(&folder.to_string_lossy());
        let pattern = Path::new(&folder).join(pattern).to_string_lossy().into_owned();
        Ok(Self { seen_to: read(&pattern).await?.1, pattern, broken_lines: 0 })
    }

    /// A warning, if the last reading may have missed a client.
    pub fn unread(&self) -> Option<String> {
        let lines = count(self.broken_lines, "line");
        (self.broken_lines > 0).then(|| format!("{lines} of {} could not be read", self.pattern))
    }

    /// The clients with a line since the last reading. It is `None` if the log has not gone on,
    /// which it would have, since this program's own requests are in it.
    pub async fn new_clients(
        &mut self,
        placement: Placement<'_>,
        metadata: &Metadata,
    ) -> Result<Option<Vec<Client>>> {
        let (logs, latest) = read(&self.pattern).await?;
        if latest <= self.seen_to {
            return Ok(None);
        }
        let since = Some(std::mem::replace(&mut self.seen_to, latest));
        let mut clients = logs.list(placement, &[], Some(metadata)).0;
        clients.retain_mut(|client| {
            let Detail::Logged(it) = &mut client.detail else { return false };
            it.last_unnamed_read.take_if(|time| Some(&*time) <= since.as_ref());
            it.has_client_id && it.last_line > since
        });
        self.broken_lines = logs.broken_lines;
        Ok(Some(clients))
    }
}

async fn read(pattern: &str) -> Result<(BrokerLogs, String)> {
    let refused = |why: &dyn std::fmt::Display| {
        Failure::bad_input(format!("`source_logs` has {pattern}, which {why}")).remedy(
            "Give a pattern for each broker, like logs/1/kafka-request.log*, with its logger \
             kafka.request.logger at DEBUG.",
        )
    };
    let found = glob::glob(pattern).map_err(|error| refused(&format!("is no pattern: {error}")))?;
    let found: std::result::Result<Vec<PathBuf>, _> = found.collect();
    let mut files = found.map_err(|error| refused(&format!("cannot be read: {error}")))?;
    // A log that has just been rotated is empty.
    files.retain(|file| file.metadata().map_or(true, |it| it.len() > 0));
    let reading = tokio::task::spawn_blocking(move || BrokerLogs::read(&files));
    let mut logs = reading.await.map_err(Failure::unfinished)??;
    match logs.latest_request.take() {
        Some(latest) => Ok((logs, latest)),
        None => Err(refused(&"matches no request log that has times and is at DEBUG")),
    }
}
