//! What an old cluster keeps only in ZooKeeper: verifiers, quotas and the oldest groups' offsets.

mod session;
mod tunnel;

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ferry_wire::security::{QuotaEntity, Quotas, ScramCredential, ScramMechanism};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::migration::Migration;
use crate::failure::{Failure, Result};
use session::Session;

const DEFAULT_ENTITY: &str = "<default>";

type EntityConfig = BTreeMap<String, String>;

pub struct ZooKeeper(Session);

impl ZooKeeper {
    /// Returns `None` if the playbook names none. Refuses one that belongs to another cluster.
    pub async fn of(migration: &Migration<'_>) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct ClusterId {
            id: String,
        }

        let Some(address) = &migration.playbook.source.zookeeper else { return Ok(None) };
        let session = Session::open(address).await?;
        let stored = session.data("/cluster/id").await?;
        let stored = serde_json::from_slice::<ClusterId>(&stored).ok().map(|it| it.id);
        if stored != Some(migration.source.cluster_id().await?) {
            let holds = stored.map_or("no Kafka cluster".into(), |id| format!("cluster {id}"));
            return Err(Failure::found(format!(
                "ZooKeeper at {address} holds {holds}, not the source"
            ))
            .remedy("Copy the brokers' zookeeper.connect, with its path if it has one."));
        }
        Ok(Some(Self(session)))
    }

    pub async fn credentials(&self) -> Result<Vec<ScramCredential>> {
        let mut credentials = Vec::new();
        for node in self.0.children("/config/users").await? {
            let user = decoded(&node);
            for (key, value) in self.settings(&format!("/config/users/{node}")).await? {
                let Some(mechanism) = ScramMechanism::from_name(&key) else { continue };
                credentials.push(credential(&user, mechanism, &value).ok_or_else(|| {
                    Failure::found(format!("the {key} credential of user {user} is malformed"))
                        .remedy("Set that user's password again on the source, or delete it.")
                })?);
            }
        }
        Ok(credentials)
    }

    pub async fn quotas(&self) -> Result<BTreeMap<QuotaEntity, Quotas>> {
        let mut entities = Vec::new();
        for client in self.0.children("/config/clients").await? {
            entities.push((format!("/config/clients/{client}"), vec![("client-id", client)]));
        }
        for user in self.0.children("/config/users").await? {
            let path = format!("/config/users/{user}");
            for client in self.0.children(&format!("{path}/clients")).await? {
                let path = format!("{path}/clients/{client}");
                entities.push((path, vec![("user", user.clone()), ("client-id", client)]));
            }
            entities.push((path, vec![("user", user)]));
        }
        let mut quotas = BTreeMap::new();
        for (path, nodes) in entities {
            let names: Vec<_> =
                nodes.iter().map(|(_, it)| (it != DEFAULT_ENTITY).then(|| decoded(it))).collect();
            let parts = nodes.iter().zip(&names).map(|((kind, _), name)| (*kind, name.as_deref()));
            let entity = QuotaEntity::from_parts(parts).map_err(Failure::unfinished)?;
            // The only other settings there are credentials.
            let settings = self.settings(&path).await?.into_iter();
            let limits =
                settings.filter_map(|(key, value)| Some((key, value.trim().parse().ok()?)));
            quotas.insert(entity, limits.collect());
        }
        Ok(quotas)
    }

    /// The groups that keep offsets here, each with its topics.
    pub async fn groups(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut groups = BTreeMap::new();
        for group in self.0.children("/consumers").await? {
            let topics = self.0.children(&format!("/consumers/{group}/offsets")).await?;
            groups.insert(group, topics);
        }
        Ok(groups)
    }

    async fn settings(&self, path: &str) -> Result<EntityConfig> {
        #[derive(Deserialize)]
        struct Node {
            config: EntityConfig,
        }

        let data = self.0.data(path).await?;
        if data.is_empty() {
            return Ok(EntityConfig::new());
        }
        // The parser's own words could quote a verifier.
        serde_json::from_slice::<Node>(&data).map(|node| node.config).map_err(|_| {
            Failure::found(format!("the ZooKeeper node {path} is not in Kafka's format"))
                .remedy("Write it again with kafka-configs, or delete it.")
        })
    }
}

fn decoded(node: &str) -> String {
    percent_decode_str(&node.replace('+', " ")).decode_utf8_lossy().into_owned()
}

fn credential(user: &str, mechanism: ScramMechanism, text: &str) -> Option<ScramCredential> {
    let fields: BTreeMap<_, _> = text.split(',').filter_map(|it| it.split_once('=')).collect();
    let bytes = |name| Some(STANDARD.decode(fields.get(name)?).ok()?.into());
    Some(ScramCredential {
        user: user.to_owned(),
        mechanism,
        salt: bytes("salt")?,
        stored_key: bytes("stored_key")?,
        server_key: bytes("server_key")?,
        iterations: fields.get("iterations")?.parse().ok()?,
    })
}
