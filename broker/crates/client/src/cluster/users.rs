//! Users' SCRAM credentials and quotas. Every call is safe to repeat.

use std::collections::BTreeMap;

use ferry_wire::security::{ImportScramCredentialsRequest, QuotaEntity, Quotas, ScramMechanism};
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterUserScramCredentialsRequest, DescribeClientQuotasRequest,
    DescribeUserScramCredentialsRequest,
};

use super::Cluster;
use super::fan_out::{check_each, left_out};
use crate::ClientError;

const ENTITIES_PER_REQUEST: usize = 500;

/// Each user's mechanisms, with their iteration counts.
pub type ScramUsers = BTreeMap<String, BTreeMap<ScramMechanism, i32>>;

impl Cluster {
    /// Returns every quota. Before Kafka 2.6 it fails with `Unsupported`.
    pub async fn describe_quotas(&self) -> Result<BTreeMap<QuotaEntity, Quotas>, ClientError> {
        const SUBJECT: &str = "the quotas";
        let reply = self.send(&DescribeClientQuotasRequest::default()).await?;
        ClientError::check(SUBJECT, reply.error_code, reply.error_message.as_ref())?;
        let entries = reply.entries.into_iter().flatten().map(|entry| {
            let parts = entry.entity.iter().map(|it| (&*it.entity_type, it.entity_name.as_deref()));
            let entity = QuotaEntity::from_parts(parts)
                .map_err(|error| ClientError::refused_with(SUBJECT, error.kind, &error.message))?;
            Ok((entity, entry.values.iter().map(|it| (it.key.to_string(), it.value)).collect()))
        });
        entries.collect()
    }

    /// Sets these quotas and keeps the rest. After an error, some may be set.
    pub async fn set_quotas(
        &self,
        quotas: &BTreeMap<QuotaEntity, Quotas>,
    ) -> Result<(), ClientError> {
        let set =
            |quotas: &Quotas| quotas.iter().map(|(key, it)| (key.clone(), Some(*it))).collect();
        self.alter_quotas(&quotas.iter().map(|(entity, it)| (entity.clone(), set(it))).collect())
            .await
    }

    /// Does what [`Self::set_quotas`] does, and removes a quota whose value is `None`.
    pub async fn alter_quotas(
        &self,
        changes: &BTreeMap<QuotaEntity, BTreeMap<String, Option<f64>>>,
    ) -> Result<(), ClientError> {
        let entries: Vec<_> =
            changes.iter().map(|(entity, quotas)| entry(entity, quotas)).collect();
        for entries in entries.chunks(ENTITIES_PER_REQUEST) {
            let request = AlterClientQuotasRequest::default().with_entries(entries.to_vec());
            self.retrying(|| async {
                let connection = self.any_connection().await?;
                let results = connection.send(&request).await?.entries;
                results.iter().try_for_each(|result| {
                    let parts = result.entity.iter();
                    let parts = parts.map(|it| (&*it.entity_type, it.entity_name.as_deref()));
                    let entity = QuotaEntity::from_parts(parts).unwrap_or_default();
                    let subject = format_args!("the quotas of {entity}");
                    ClientError::check(subject, result.error_code, result.error_message.as_ref())
                })?;
                if results.len() < entries.len() {
                    return Err(left_out(connection.address(), "some of the quotas"));
                }
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Before Kafka 2.7 it fails with `Unsupported`.
    pub async fn describe_scram_users(&self) -> Result<ScramUsers, ClientError> {
        let request = DescribeUserScramCredentialsRequest::default().with_users(None);
        let reply = self.send(&request).await?;
        ClientError::check("the SCRAM users", reply.error_code, reply.error_message.as_ref())?;
        let users = reply.results.into_iter().map(|found| {
            let subject = format_args!("user {}", found.user);
            ClientError::check(subject, found.error_code, found.error_message.as_ref())?;
            let infos = found.credential_infos.iter();
            let infos = infos.map(|it| (ScramMechanism::from_code(it.mechanism), it.iterations));
            Ok((found.user.to_string(), infos.collect()))
        });
        users.collect()
    }

    /// Creates the user if need be. The password itself is not sent.
    pub async fn set_scram_password(
        &self,
        user: &str,
        mechanism: ScramMechanism,
        password: &str,
    ) -> Result<(), ClientError> {
        let salted = ferry_security::SaltedPassword::new(mechanism, password);
        let upsertion = ScramCredentialUpsertion::default()
            .with_name(text(user))
            .with_mechanism(mechanism.code())
            .with_iterations(salted.iterations)
            .with_salt(salted.salt)
            .with_salted_password(salted.hash);
        let request = AlterUserScramCredentialsRequest::default().with_upsertions(vec![upsertion]);
        self.alter_user(user, request).await
    }

    /// A credential that does not exist is no error.
    pub async fn delete_scram_credential(
        &self,
        user: &str,
        mechanism: ScramMechanism,
    ) -> Result<(), ClientError> {
        let deletion = ScramCredentialDeletion::default()
            .with_name(text(user))
            .with_mechanism(mechanism.code());
        let request = AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion]);
        match self.alter_user(user, request).await {
            Err(error) if error.kind() == Some(ResponseError::ResourceNotFound) => Ok(()),
            outcome => outcome,
        }
    }

    async fn alter_user(
        &self,
        user: &str,
        request: AlterUserScramCredentialsRequest,
    ) -> Result<(), ClientError> {
        self.retrying(|| async {
            let connection = self.any_connection().await?;
            let results = connection.send(&request).await?.results;
            check_each(
                connection.address(),
                &[format!("user {user}")],
                &results,
                |subject, result| {
                    ClientError::check(subject, result.error_code, result.error_message.as_ref())
                },
            )
        })
        .await
    }

    /// Only Ferry has this call. It returns, for each credential, whether the user had a different
    /// one.
    pub async fn import_scram_credentials(
        &self,
        request: &ImportScramCredentialsRequest,
    ) -> Result<Vec<bool>, ClientError> {
        self.retrying(|| async {
            let reply = self.any_connection().await?.send(request).await?;
            ClientError::check_status("the SCRAM users", &reply.status)?;
            Ok(reply.differed)
        })
        .await
    }
}

fn entry(entity: &QuotaEntity, quotas: &BTreeMap<String, Option<f64>>) -> EntryData {
    let parts = entity.parts().map(|(kind, name)| {
        EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text))
    });
    let ops = quotas.iter().map(|(key, value)| {
        let op = OpData::default().with_key(text(key)).with_value(value.unwrap_or_default());
        op.with_remove(value.is_none())
    });
    EntryData::default().with_entity(parts.collect()).with_ops(ops.collect())
}
