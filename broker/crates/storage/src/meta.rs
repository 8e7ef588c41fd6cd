//! Kafka's `meta.properties`.

use std::path::Path;

use anyhow::{Context, ensure};
use ferry_wire::{NodeId, format_uuid, parse_uuid};
use uuid::Uuid;

pub const META_FILE: &str = "meta.properties";

#[derive(Debug, Clone)]
pub(crate) struct Meta {
    pub cluster_id: String,
    pub node_id: NodeId,
    pub directory_id: Uuid,
}

impl Meta {
    pub fn read(folder: &Path) -> anyhow::Result<Option<Self>> {
        let path = folder.join(META_FILE);
        if !path.try_exists()? {
            return Ok(None);
        }
        let properties = ferry_client::read_properties(&path)?;
        let value = |key| properties.get(key).map(String::as_str);
        ensure!(
            value("version") != Some("0"),
            "it is a ZooKeeper-era broker's; give Ferry an empty folder, and copy that cluster with `migrate`"
        );
        let parse = || {
            value("version").filter(|version| *version == "1")?;
            Some(Self {
                cluster_id: value("cluster.id")?.into(),
                node_id: NodeId(value("node.id")?.parse().ok()?),
                directory_id: parse_uuid(value("directory.id")?)?,
            })
        };
        let wanted = "version=1, cluster.id, node.id and directory.id";
        parse()
            .map(Some)
            .with_context(|| format!("its {META_FILE} must have {wanted}; restore the file"))
    }

    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        let Self { cluster_id, node_id, directory_id } = self;
        let directory_id = format_uuid(*directory_id);
        let text = format!(
            "version=1\ncluster.id={cluster_id}\nnode.id={node_id}\ndirectory.id={directory_id}\n"
        );
        ferry_log::write_atomically(&folder.join(META_FILE), text.as_bytes())?;
        Ok(folder.parent().map_or(Ok(()), ferry_log::sync_dir)?)
    }
}
