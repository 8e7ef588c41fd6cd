//! `copy_quotas` and `copy_users`.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::security::{ImportScramCredentialsRequest, QuotaEntity, QuotaKind, Quotas};
use tokio::time::{Instant, sleep};

use crate::failure::{Failure, Finding, Result};
use crate::journal::Outcome;
use crate::migration::Migration;
use crate::report::words::count;
use crate::zookeeper::ZooKeeper;

/// Every broker learns of a change well within this.
const SPREADING_TIME: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const USERS_PER_REQUEST: usize = 500;

pub fn needs_zookeeper(what: &str) -> Failure {
    Failure::found(format!("this source gives its {what} only through ZooKeeper"))
        .remedy("Add `zookeeper: host:2181` under `source`, or remove the step.")
}

pub async fn copy_quotas(migration: &Migration<'_>) -> Result<Outcome> {
    let Migration { source, destination, .. } = migration;
    let found = match source.cluster.describe_quotas().await {
        Err(ClientError::Unsupported { .. }) => match ZooKeeper::of(migration).await? {
            Some(mut zookeeper) => zookeeper.quotas().await?,
            None => return Err(needs_zookeeper("quotas")),
        },
        found => found.map_err(|error| source.failure(error))?,
    };
    let (mut quotas, mut warnings) = (BTreeMap::<QuotaEntity, Quotas>::new(), Vec::new());
    for (entity, limits) in found {
        for (key, value) in limits {
            match QuotaKind::from_key(&key).filter(|_| entity.ip.is_none()) {
                Some(_) => drop(quotas.entry(entity.clone()).or_default().insert(key, value)),
                None => warnings.push(format!("{key} of {entity} is not copied: Ferry lacks it")),
            }
        }
    }
    if quotas.is_empty() {
        return Ok(Outcome::new("the source has no quota to copy").warnings(warnings));
    }
    let failed = |error| destination.failure(error);
    destination.cluster.set_quotas(&quotas).await.map_err(failed)?;
    let deadline = Instant::now() + SPREADING_TIME;
    loop {
        let copied = destination.cluster.describe_quotas().await.map_err(failed)?;
        let has = |entity, key, value| copied.get(entity).and_then(|it| it.get(key)) == Some(value);
        let lacking = quotas.iter().find(|(entity, it)| it.iter().any(|(k, v)| !has(entity, k, v)));
        match lacking {
            None => break,
            Some((entity, _)) if Instant::now() > deadline => {
                let message = format!("the destination does not show the quotas of {entity}");
                return Err(Failure::unfinished(message));
            }
            Some(_) => sleep(POLL_INTERVAL).await,
        }
    }
    let copied = count(quotas.values().map(Quotas::len).sum::<usize>(), "quota");
    Ok(Outcome::proof(format!("{copied} copied, and read back equal")).warnings(warnings))
}

pub async fn copy_users(migration: &Migration<'_>, replace: bool) -> Result<Outcome> {
    let Some(mut zookeeper) = ZooKeeper::of(migration).await? else {
        return look_for_users(migration).await;
    };
    let all = zookeeper.credentials().await?;
    if all.is_empty() {
        return Ok(Outcome::new("the source has no SCRAM user"));
    }
    let mut kept = Vec::new();
    for some in all.chunks(USERS_PER_REQUEST) {
        let credentials = some.to_vec();
        let request = ImportScramCredentialsRequest { credentials, replace, validate_only: false };
        let differed = migration.destination.cluster.import_scram_credentials(&request).await;
        let differed = differed.map_err(|error| migration.destination.failure(error))?;
        let own = some.iter().zip(differed).filter(|(_, differed)| *differed && !replace);
        kept.extend(own.map(|(it, _)| {
            format!(
                "user {} keeps the {} password that it has on the destination; `replace: true` \
                 overwrites it",
                it.user, it.mechanism
            )
        }));
    }
    let copied = count(all.len() - kept.len(), "SCRAM credential");
    Ok(Outcome::new(format!("copied {copied}")).warnings(kept))
}

/// No Kafka call gives out a verifier, so without ZooKeeper only the names can be compared.
async fn look_for_users(migration: &Migration<'_>) -> Result<Outcome> {
    let Migration { source, destination, .. } = migration;
    let wanted = match source.cluster.describe_scram_users().await {
        Err(ClientError::Unsupported { .. }) => return Err(needs_zookeeper("SCRAM users")),
        found => found.map_err(|error| source.failure(error))?,
    };
    if wanted.is_empty() {
        return Ok(Outcome::new("the source has no SCRAM user"));
    }
    let present = destination.cluster.describe_scram_users().await;
    let present = present.map_err(|error| destination.failure(error))?;
    let mut missing = Vec::new();
    for (user, mechanisms) in &wanted {
        let is_there = |mechanism| present.get(user).is_some_and(|it| it.contains_key(mechanism));
        let lacking = mechanisms.keys().filter(|mechanism| !is_there(*mechanism));
        missing.extend(lacking.map(|it| Finding::new(format!("user {user} has no {it} password"))));
    }
    if !missing.is_empty() {
        return Err(Failure::found("the destination lacks users whose passwords cannot be read")
            .findings(missing)
            .remedy("Give `source.zookeeper`, or create these users on the destination."));
    }
    let users = count(wanted.len(), "SCRAM user");
    let warning = "SCRAM passwords were neither copied nor compared: that takes `source.zookeeper`";
    Ok(Outcome::new(format!("found {users} on both sides")).warnings(vec![warning.to_owned()]))
}
