//! `bootstrap.checkpoint`: the users that a new cluster starts with, in Kafka's file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;
use ferry_env::clock;
use ferry_metadata::{Record, features};
use ferry_wire::batch::{BatchBuilder, DECOMPRESSION_CEILING, batches};
use ferry_wire::security::ScramCredential;

const FILE: &str = "bootstrap.checkpoint";

pub(crate) fn write_first_users(folder: &Path, users: Vec<ScramCredential>) -> anyhow::Result<()> {
    let mut batch = BatchBuilder::new(clock::wall());
    for record in features::bootstrap_records()
        .into_iter()
        .chain(users.into_iter().map(Record::ScramCredential))
    {
        batch.push(None, Some(&record.encode()));
    }
    // The dot keeps a folder "empty" if this is cut short.
    let (draft, path) = (folder.join(format!(".{FILE}")), folder.join(FILE));
    let write = || {
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&batch.finish())?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn read_first_users(folder: &Path) -> anyhow::Result<Vec<ScramCredential>> {
    let path = folder.join(FILE);
    // Kafka's tool leaves it readable by all.
    crate::secrets::make_private(&path);
    let read = || {
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read?,
        };
        let mut users = Vec::new();
        for batch in batches(&bytes) {
            let batch = batch?;
            for record in &batch.records(DECOMPRESSION_CEILING)? {
                // Kafka's own file has other records too.
                if let Ok(Record::ScramCredential(user)) =
                    Record::decode(record?.value.unwrap_or_default())
                {
                    users.push(user);
                }
            }
        }
        anyhow::Ok(users)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
