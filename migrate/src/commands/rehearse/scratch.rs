//! A rehearsal's broker. Its folder holds the source's records and the mirror's password, so both
//! are this command's alone, and they end with it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use ferry_broker::{Broker, BrokerConfig};
use ferry_client::{ClientConfig, Properties};
use ferry_wire::random_uuid;
use futures::future::select_all;
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};
use crate::playbook::Endpoint;

const PREFIX: &str = "rehearsal-";
const PRIVATE: u32 = 0o700;
const USER: &str = "rehearsal";

pub(super) struct Scratch {
    broker: Broker,
    password: String,
    folder: TempDir,
    /// Tells other commands that the folder is in use. The system lets go of it when we die.
    _lock: File,
}

impl Scratch {
    /// Its folder is in the state folder, since the system's temporary one is often small, or in
    /// memory.
    pub async fn start(state_dir: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(PRIVATE).create(state_dir).map_err(cannot)?;
        let folder = (tempfile::Builder::new().prefix(PREFIX))
            .permissions(Permissions::from_mode(PRIVATE))
            .tempdir_in(state_dir)
            .map_err(cannot)?;
        let lock = File::open(&folder).map_err(cannot)?;
        // Where a folder cannot be locked, no other command can lock it to remove it either.
        drop(lock.try_lock());
        let password = random_uuid().simple().to_string();
        let users = format!(r#"PlainLoginModule required user_{USER}="{password}";"#);
        let settings = [
            ("listeners", "SASL_PLAINTEXT://127.0.0.1:0"),
            ("sasl.enabled.mechanisms", "PLAIN"),
            ("listener.name.sasl_plaintext.plain.sasl.jaas.config", &users),
            ("offsets.topic.num.partitions", "1"),
            ("mirror.state.topic.num.partitions", "1"),
        ];
        let config = BrokerConfig::standalone(&folder, settings).map_err(cannot)?;
        let broker = Broker::start(config).await.map_err(cannot)?;
        Ok(Self { broker, password, folder, _lock: lock })
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let login = format!(
            "org.apache.kafka.common.security.plain.PlainLoginModule required \
             username=\"{USER}\" password=\"{}\";",
            self.password
        );
        let properties = Properties::from_iter([
            ("bootstrap.servers".into(), self.broker.bootstrap_servers().to_string()),
            ("security.protocol".into(), "SASL_PLAINTEXT".into()),
            ("sasl.mechanism".into(), "PLAIN".into()),
            ("sasl.jaas.config".into(), login),
        ]);
        let mut endpoint =
            Endpoint::plain(ClientConfig::from_properties(&properties).map_err(cannot)?);
        endpoint.properties = properties;
        Ok(endpoint)
    }

    pub async fn remove(self) -> Result<()> {
        self.broker.abort().await;
        let path = self.folder.path().display().to_string();
        self.folder.close().map_err(|error| {
            Failure::unfinished(format!("cannot remove the scratch broker's folder: {error}"))
                .remedy(format!("Delete {path}: it holds records and the mirror's settings."))
        })
    }
}

fn cannot(error: impl std::fmt::Display) -> Failure {
    Failure::unfinished(format!("cannot start the scratch broker: {error:#}"))
        .remedy("It keeps its data in the state folder; give another --state-dir.")
}

/// Removes the folders of rehearsals that were killed. Returns a sentence for each that stays.
pub fn remove_dead_rehearsals(state_dir: &Path) -> Vec<String> {
    let mut warnings = Vec::new();
    for entry in fs::read_dir(state_dir).into_iter().flatten().flatten() {
        let path = entry.path();
        // The state folder may be one that the user keeps other things in.
        let is_rehearsal = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && path.join("__cluster_metadata-0").is_dir();
        if is_rehearsal
            && let Ok(lock) = File::open(&path)
            && lock.try_lock().is_ok()
            && let Err(error) = fs::remove_dir_all(&path)
        {
            let path = path.display();
            warnings
                .push(format!("delete {path}, which a rehearsal left with secrets in it: {error}"));
        }
    }
    warnings
}

/// Listens from this call on, so that no signal can end the process between the making of the
/// folder and its removal.
pub(super) fn interruption() -> Result<impl Future<Output = Failure>> {
    let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
    if !is_under_nohup() {
        kinds.push(SignalKind::hangup());
    }
    let signals = kinds.into_iter().map(signal).collect::<std::io::Result<Vec<_>>>();
    let mut signals =
        signals.map_err(|error| Failure::unfinished(format!("cannot catch signals: {error}")))?;
    Ok(async move {
        select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
        Failure::unfinished("interrupted")
    })
}

/// Whether SIGHUP is ignored. It is signal 1, and so the lowest bit of Linux's mask.
fn is_under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).is_some_and(|it| it & 1 == 1)
}

#[cfg(test)]
mod tests {
    use ferry_client::Cluster;

    use super::*;

    #[tokio::test]
    async fn the_scratch_broker_serves_only_its_own_login() {
        let folder = tempfile::tempdir().unwrap();
        let scratch = Scratch::start(folder.path()).await.ok().unwrap();
        let own = scratch.endpoint().ok().unwrap();
        Cluster::connect(own.client).await.unwrap();
        let stranger = Cluster::new(ClientConfig::new(&own.bootstrap).unwrap());
        let refusal = stranger.survey(None).await.unwrap_err();
        assert!(refusal.to_string().contains("needs a login"), "{refusal}");
        assert!(scratch.remove().await.is_ok());
    }
}
