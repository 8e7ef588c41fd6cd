//! What the logs on one disk tell each other of it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::disk;

/// Once one write has failed, no log on the disk takes batches until its owner has cleared the
/// error. So the last of the room is left to retention and the metadata log. Clones share one state.
#[derive(Debug, Clone)]
pub struct DiskState(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    error: Mutex<Option<(io::ErrorKind, String)>>,
    mark: PathBuf,
}

impl DiskState {
    /// `mark` is a file that vouches for the logs on the disk. It goes as soon as one of them fails,
    /// since the process may be killed a moment later.
    pub fn new(mark: PathBuf) -> Self {
        Self(Arc::new(Shared { error: Mutex::new(None), mark }))
    }

    /// Keeps the first error. It ignores those that come from a limit of this process.
    pub fn fail(&self, error: &io::Error) {
        if !disk::is_out_of_descriptors(error) && error.kind() != io::ErrorKind::FileTooLarge {
            self.0.error.lock().get_or_insert_with(|| (error.kind(), error.to_string()));
        }
    }

    pub fn check(&self) -> io::Result<()> {
        let error = self.0.error.lock().clone();
        error.map_or(Ok(()), |(kind, cause)| Err(io::Error::new(kind, cause)))
    }

    pub fn clear(&self) {
        self.0.error.lock().take();
    }

    pub fn mark(&self) -> &Path {
        &self.0.mark
    }

    pub fn remove_mark(&self) -> io::Result<()> {
        disk::remove(&self.0.mark)
    }
}
