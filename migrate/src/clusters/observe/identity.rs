//! Both clusters' SCRAM credentials and quotas, side by side.

use std::collections::BTreeMap;

use ferry_client::ClientError;
use ferry_wire::security::{
    EntityName, ImportScramCredentialsRequest, QuotaEntity, QuotaKind, Quotas, ScramCredential,
    ScramMechanism,
};
use twox_hash::XxHash3_64;

use crate::clusters::cluster::Cluster;
use crate::clusters::migration::Migration;
use crate::clusters::zookeeper::ZooKeeper;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::judge::{Comparison, Counterpart, Counterparts, Seen, Unseen, needs_zookeeper, value};

const USERS_PER_REQUEST: usize = 500;
/// Until Kafka 3.0, these applied to each client id that had no other quota.
const STATIC_QUOTAS: [(&str, QuotaKind); 2] =
    [("quota.producer.default", QuotaKind::Produce), ("quota.consumer.default", QuotaKind::Fetch)];

/// What no step copies is listed only if one call to the source gives it.
pub(super) async fn look(
    migration: &Migration<'_>,
    history: &History,
) -> (Option<Seen<Counterparts>>, Option<Seen<Counterparts>>) {
    let source = &migration.source.client;
    let left_out = |subject| {
        (subject, Counterpart { version: Some(String::new()), destination: Comparison::Absent })
    };
    let users = async {
        if history.has_done("copy_users") {
            return Some(
                UserPairs::read(migration).await.map(|it| it.copies).map_err(Unseen::from),
            );
        }
        let users = source.describe_scram_users().await.ok()?;
        let all = users.iter().flat_map(|(user, it)| it.keys().map(|it| user_subject(user, *it)));
        Some(Ok(all.map(left_out).collect()))
    };
    let quotas = async {
        if history.has_done("copy_quotas") {
            return Some(
                QuotaPairs::read(migration).await.map(|it| it.copies).map_err(Unseen::from),
            );
        }
        let quotas = source.describe_quotas().await.ok()?;
        Some(Ok(each_quota(&quotas).map(|(subject, ..)| left_out(subject)).collect()))
    };
    tokio::join!(users, quotas)
}

pub struct UserPairs {
    pub copies: Counterparts,
    /// The source's verifiers, by subject. No Kafka call gives them out, so they take ZooKeeper.
    pub credentials: BTreeMap<String, ScramCredential>,
    /// What the destination has, by subject.
    pub on_destination: BTreeMap<String, (String, ScramMechanism)>,
}

fn user_subject(user: &str, mechanism: ScramMechanism) -> String {
    format!("the {mechanism} password of user {user}")
}

pub(super) async fn user_names(
    cluster: &Cluster,
) -> std::result::Result<BTreeMap<String, (String, ScramMechanism)>, ClientError> {
    let users = cluster.client.describe_scram_users().await?;
    let all = users.iter().flat_map(|(user, it)| it.keys().map(move |it| (user, *it)));
    Ok(all.map(|(user, it)| (user_subject(user, it), (user.clone(), it))).collect())
}

impl UserPairs {
    pub async fn read(migration: &Migration<'_>) -> Result<Self> {
        let Migration { source, destination, .. } = migration;
        let on_destination = user_names(destination).await.map_err(|it| destination.failure(it))?;
        let theirs = Counterpart { version: None, destination: Comparison::Present };
        let mut copies: Counterparts =
            on_destination.keys().map(|it| (it.clone(), theirs.clone())).collect();
        let mut add = |subject: &String, version, comparison| {
            let is_there = on_destination.contains_key(subject);
            let destination = if is_there { comparison } else { Comparison::Absent };
            copies.insert(subject.clone(), Counterpart { version: Some(version), destination });
        };
        let mut credentials = BTreeMap::new();
        match ZooKeeper::of(migration).await? {
            Some(zookeeper) => {
                let all = zookeeper.credentials().await?;
                for (credential, comparison) in all.iter().zip(compare(destination, &all).await?) {
                    let subject = user_subject(&credential.user, credential.mechanism);
                    // Each new password gets a new salt, which any login attempt is told.
                    add(
                        &subject,
                        format!("{:016x}", XxHash3_64::oneshot(&credential.salt)),
                        comparison,
                    );
                    credentials.insert(subject, credential.clone());
                }
            }
            None => match user_names(source).await {
                Ok(names) => {
                    names.keys().for_each(|it| add(it, String::new(), Comparison::Present))
                }
                Err(ClientError::Unsupported { .. }) => return Err(needs_zookeeper("SCRAM users")),
                Err(error) => return Err(source.failure(error)),
            },
        }
        Ok(Self { copies, credentials, on_destination })
    }

    /// Stores these verifiers on the destination, whatever it has.
    pub async fn import(cluster: &Cluster, credentials: &[ScramCredential]) -> Result<()> {
        import(cluster, credentials, false).await.map(drop).map_err(|error| cluster.failure(error))
    }
}

async fn compare(cluster: &Cluster, credentials: &[ScramCredential]) -> Result<Vec<Comparison>> {
    let comparison = |differs| if differs { Comparison::Different } else { Comparison::Equal };
    match import(cluster, credentials, true).await {
        Ok(differ) => Ok(differ.into_iter().map(comparison).collect()),
        // Apache Kafka has taken the destination over.
        Err(ClientError::Unsupported { .. }) => Ok(vec![Comparison::Present; credentials.len()]),
        Err(error) => Err(cluster.failure(error)),
    }
}

async fn import(
    cluster: &Cluster,
    credentials: &[ScramCredential],
    validate_only: bool,
) -> std::result::Result<Vec<bool>, ClientError> {
    let mut differed = Vec::new();
    for some in credentials.chunks(USERS_PER_REQUEST) {
        let request = ImportScramCredentialsRequest {
            credentials: some.to_vec(),
            replace: true,
            validate_only,
        };
        differed.extend(cluster.client.import_scram_credentials(&request).await?);
    }
    Ok(differed)
}

pub struct QuotaPairs {
    pub copies: Counterparts,
    /// It has each subject's entity and key, and its value on the source.
    pub limits: BTreeMap<String, (QuotaEntity, String, Option<f64>)>,
}

pub(super) fn each_quota(
    quotas: &BTreeMap<QuotaEntity, Quotas>,
) -> impl Iterator<Item = (String, &QuotaEntity, &String, f64)> {
    quotas.iter().flat_map(|(entity, limits)| {
        limits.iter().map(move |(key, limit)| (format!("{key} of {entity}"), entity, key, *limit))
    })
}

impl QuotaPairs {
    pub async fn read(migration: &Migration<'_>) -> Result<Self> {
        let destination = &migration.destination;
        let originals = source_quotas(migration).await?;
        let theirs =
            destination.client.describe_quotas().await.map_err(|it| destination.failure(it))?;
        let mut copies = Counterparts::new();
        let mut limits = BTreeMap::new();
        for (subject, entity, key, _) in each_quota(&theirs) {
            copies.insert(
                subject.clone(),
                Counterpart { version: None, destination: Comparison::Present },
            );
            limits.insert(subject, (entity.clone(), key.clone(), None));
        }
        for (subject, entity, key, limit) in each_quota(&originals) {
            let destination = match theirs.get(entity).and_then(|it| it.get(key)) {
                Some(copied) if *copied == limit => Comparison::Equal,
                Some(_) => Comparison::Different,
                None if !is_supported(entity, key) => Comparison::Unsupported,
                None => Comparison::Absent,
            };
            copies.insert(
                subject.clone(),
                Counterpart { version: Some(limit.to_string()), destination },
            );
            limits.insert(subject, (entity.clone(), key.clone(), Some(limit)));
        }
        Ok(Self { copies, limits })
    }
}

/// Apache Kafka also takes a host's name in the place of an address.
fn is_supported(entity: &QuotaEntity, key: &str) -> bool {
    let is_host_name = |(kind, name): (&str, Option<&str>)| {
        kind == "ip" && name.is_some_and(|it| it.parse::<std::net::IpAddr>().is_err())
    };
    QuotaKind::from_key(key).is_some() && !entity.parts().any(is_host_name)
}

async fn source_quotas(migration: &Migration<'_>) -> Result<BTreeMap<QuotaEntity, Quotas>> {
    let source = &migration.source;
    let mut quotas = match source.client.describe_quotas().await {
        Err(ClientError::Unsupported { .. }) => match ZooKeeper::of(migration).await? {
            Some(zookeeper) => zookeeper.quotas().await?,
            None => return Err(needs_zookeeper("quotas")),
        },
        found => found.map_err(|error| source.failure(error))?,
    };
    let brokers = source.all_broker_configs().await?;
    if brokers.is_empty() {
        return Err(Failure::found("the source does not show its brokers' default quotas")
            .remedy("Grant this client DescribeConfigs on the source cluster."));
    }
    let any_client = QuotaEntity { client_id: Some(EntityName::Default), ..QuotaEntity::default() };
    for (key, kind) in STATIC_QUOTAS {
        // Where brokers differ, the highest holds up nobody who ran freely before.
        let limits = brokers.iter().map(|it| value(it, key).and_then(|it| it.parse().ok()));
        let highest = limits.map(|limit| limit.unwrap_or(i64::MAX)).max();
        if let Some(limit) = highest.filter(|limit| *limit < i64::MAX) {
            let defaults = quotas.entry(any_client.clone()).or_default();
            defaults.entry(kind.key().to_owned()).or_insert(limit as f64);
        }
    }
    Ok(quotas)
}
