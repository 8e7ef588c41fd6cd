//! Kafka's records for ACLs, SCRAM credentials, delegation tokens and client quotas.

use ferry_wire::fields::{Field, Reader, Writer};
use ferry_wire::security::{Acl, QuotaEntity, ScramMechanism};
use ferry_wire::{Timestamp, WireError, wire_struct};
use uuid::Uuid;

#[derive(Debug, Clone, PartialEq)]
pub struct AclEntry {
    pub id: Uuid,
    pub acl: Acl,
}

impl Field for AclEntry {
    fn write(&self, out: &mut Writer) {
        out.put(&self.id).put(&self.acl);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        Ok(Self { id: input.get()?, acl: input.get()? })
    }
}

wire_struct! {
    #[derive(Debug)]
    pub struct AclRemoval {
        pub id: Uuid,
    }

    #[derive(Debug)]
    pub struct CredentialRemoval {
        pub user: String,
        pub mechanism: ScramMechanism,
    }

    /// Each principal has its type in front, as in `User:alice`.
    #[derive(Debug)]
    pub struct DelegationToken {
        pub owner: String,
        pub requester: String,
        pub renewers: Vec<String>,
        pub issued: Timestamp,
        /// No renewal goes beyond this time.
        pub max_expiry: Timestamp,
        pub expiry: Timestamp,
        pub id: String,
    }

    #[derive(Debug)]
    pub struct TokenRemoval {
        pub id: String,
    }

    struct EntityPart {
        kind: String,
        name: Option<String>,
    }
}

/// Sets a quota, or with no value removes it.
#[derive(Debug, Clone, PartialEq)]
pub struct QuotaChange {
    pub entity: QuotaEntity,
    pub key: String,
    pub value: Option<f64>,
}

impl Field for QuotaChange {
    fn write(&self, out: &mut Writer) {
        let part = |(kind, name): (&str, Option<&str>)| EntityPart {
            kind: kind.into(),
            name: name.map(Into::into),
        };
        out.put(&self.entity.parts().map(part).collect::<Vec<_>>()).put(&self.key);
        out.put(&self.value.unwrap_or_default()).put(&self.value.is_none()).no_tags();
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let parts: Vec<EntityPart> = input.get()?;
        let entity =
            QuotaEntity::from_parts(parts.iter().map(|it| (&*it.kind, it.name.as_deref())))
                .map_err(|error| WireError::malformed(error.message))?;
        let (key, value, remove): (String, f64, bool) = (input.get()?, input.get()?, input.get()?);
        input.skip_tags()?;
        Ok(Self { entity, key, value: (!remove).then_some(value) })
    }
}
