//! Changing ACLs, SCRAM credentials and client quotas.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ferry_wire::ApiError;
use ferry_wire::security::{
    Acl, CLUSTER_NAME, EntityName, Operation, PatternType, Permission, QuotaEntity, QuotaKind,
    ResourceType, ScramCredential, ScramMechanism,
};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::Controller;
use crate::Record;
use crate::records::{
    AclEntry, AclRemoval, CredentialRemoval, MirrorRecord, MirroredAcl, QuotaChange, RevokedAcl,
};

/// This bounds names, principals and salts. Every answer that quotes one must be able to hold it.
const MAX_TEXT_BYTES: usize = i16::MAX as usize;

fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

impl Controller {
    /// Returns whether it is new. `id` must be random.
    pub fn create_acl(&mut self, id: Uuid, acl: &Acl) -> Result<bool, ApiError> {
        check_acl(acl)?;
        let is_new = !self.image.has_acl(acl);
        if is_new {
            self.emit(Record::Acl(AclEntry { id, acl: acl.clone() }));
        }
        Ok(is_new)
    }

    /// Returns whether it existed.
    pub fn remove_acl(&mut self, acl: &Acl) -> bool {
        let Some(id) = self.image.acl_id(acl) else { return false };
        self.emit(Record::RemoveAcl(AclRemoval { id }));
        // A stopped topic is this cluster's, so the source must not undo what is decided here.
        let mirrors: BTreeSet<_> =
            self.image.mirrors_stopped_under(acl).map(str::to_owned).collect();
        for mirror in mirrors {
            self.emit(MirrorRecord::RevokedAcl(RevokedAcl { mirror, acl: acl.clone() }).into());
        }
        true
    }

    /// Creates an ACL for a mirror. One that exists already keeps its owner.
    pub fn create_mirrored_acl(
        &mut self,
        mirror: &str,
        id: Uuid,
        acl: &Acl,
    ) -> Result<(), ApiError> {
        if self.create_acl(id, acl)? {
            self.emit(MirrorRecord::Acl(MirroredAcl { id, mirror: mirror.into() }).into());
        }
        Ok(())
    }

    /// Removes an ACL, but only if this mirror created it.
    pub fn remove_mirrored_acl(&mut self, mirror: &str, acl: &Acl) {
        if self.image.mirror_of_acl(acl) == Some(mirror)
            && let Some(id) = self.image.acl_id(acl)
        {
            self.emit(Record::RemoveAcl(AclRemoval { id }));
        }
    }

    pub fn put_scram_credential(&mut self, credential: &ScramCredential) -> Result<(), ApiError> {
        check_credential(credential)?;
        if self.image.scram_credential(&credential.user, credential.mechanism) != Some(credential) {
            self.emit(Record::ScramCredential(credential.clone()));
        }
        Ok(())
    }

    pub fn remove_scram_credential(
        &mut self,
        user: &str,
        mechanism: ScramMechanism,
    ) -> Result<(), ApiError> {
        check_user(user, mechanism)?;
        if self.image.scram_credential(user, mechanism).is_none() {
            let message = format!("{user} has no {mechanism} credential.");
            return Err(ApiError::new(ResponseError::ResourceNotFound, message));
        }
        let removal = CredentialRemoval { user: user.into(), mechanism };
        self.emit(Record::RemoveScramCredential(removal));
        Ok(())
    }

    /// Sets a quota, or with no value removes it.
    pub fn set_quota(
        &mut self,
        entity: &QuotaEntity,
        key: &str,
        value: Option<f64>,
    ) -> Result<(), ApiError> {
        check_entity(entity)?;
        check_quota(entity, key, value)?;
        if self.image.quota(entity, key) != value {
            let change = QuotaChange { entity: entity.clone(), key: key.into(), value };
            self.emit(Record::ClientQuota(change));
        }
        Ok(())
    }
}

fn check_acl(acl: &Acl) -> Result<(), ApiError> {
    let texts = [&acl.resource_name, &acl.principal, &acl.host];
    let fault = if matches!(acl.resource_type, ResourceType::Unknown | ResourceType::Any) {
        "a type of resource"
    } else if !matches!(acl.pattern, PatternType::Literal | PatternType::Prefixed) {
        "a literal or prefixed pattern"
    } else if matches!(acl.operation, Operation::Unknown | Operation::Any) {
        "an operation"
    } else if !matches!(acl.permission, Permission::Allow | Permission::Deny) {
        "to allow or to deny"
    } else if acl.resource_name.is_empty() {
        "a resource name"
    } else if acl.resource_type == ResourceType::Cluster && acl.resource_name != CLUSTER_NAME {
        "the name kafka-cluster for the cluster"
    } else if !acl.principal.contains(':') {
        "a principal with its type, as in User:alice"
    } else if texts.iter().any(|text| text.len() > MAX_TEXT_BYTES) {
        "names of at most 32,767 bytes"
    } else {
        return Ok(());
    };
    Err(invalid(format!("An ACL needs {fault}.")))
}

fn unacceptable(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::UnacceptableCredential, message)
}

/// Returns the length of the mechanism's keys.
fn check_user(user: &str, mechanism: ScramMechanism) -> Result<usize, ApiError> {
    if !(1..=MAX_TEXT_BYTES).contains(&user.len()) {
        return Err(unacceptable("A user's name has 1 to 32,767 bytes."));
    }
    match mechanism {
        ScramMechanism::Sha256 => Ok(32),
        ScramMechanism::Sha512 => Ok(64),
        ScramMechanism::Unknown => Err(ApiError::new(
            ResponseError::UnsupportedSaslMechanism,
            "The mechanism must be SCRAM-SHA-256 or SCRAM-SHA-512.",
        )),
    }
}

fn check_credential(credential: &ScramCredential) -> Result<(), ApiError> {
    let ScramCredential { user, mechanism, salt, stored_key, server_key, iterations } = credential;
    let key_bytes = check_user(user, *mechanism)?;
    if !ScramCredential::ITERATIONS.contains(iterations) {
        let (least, most) = ScramCredential::ITERATIONS.into_inner();
        return Err(unacceptable(format!(
            "The credential of {user} has {iterations} iterations: use {least} to {most}."
        )));
    }
    if stored_key.len() != key_bytes
        || server_key.len() != key_bytes
        || !(1..=MAX_TEXT_BYTES).contains(&salt.len())
    {
        return Err(unacceptable(format!(
            "The credential of {user} needs a salt, and keys of {key_bytes} bytes for {mechanism}."
        )));
    }
    Ok(())
}

fn check_entity(entity: &QuotaEntity) -> Result<(), ApiError> {
    let is_unusable = |name: &Option<EntityName>| match name {
        Some(EntityName::Named(name)) => !(1..=MAX_TEXT_BYTES).contains(&name.len()),
        _ => false,
    };
    if entity.ip.is_some() && entity.parts().count() > 1 {
        Err(invalid("A quota for an address cannot also name a user or a client id."))
    } else if matches!(&entity.ip, Some(EntityName::Named(ip)) if ip.parse::<IpAddr>().is_err()) {
        Err(invalid("A quota's ip must be an address, such as 10.0.0.1."))
    } else if entity.parts().next().is_none() {
        Err(invalid("A quota needs a user, a client id, both, or an address."))
    } else if is_unusable(&entity.user) || is_unusable(&entity.client_id) {
        Err(invalid("A quota's user or client id has 1 to 32,767 bytes."))
    } else {
        Ok(())
    }
}

fn check_quota(entity: &QuotaEntity, key: &str, value: Option<f64>) -> Result<(), ApiError> {
    let kind = QuotaKind::from_key(key).ok_or_else(|| {
        let known = QuotaKind::ALL.map(QuotaKind::key).join(", ");
        invalid(format!("Ferry has no quota named {key}: use one of {known}."))
    })?;
    let is_by_address = kind == QuotaKind::Connection;
    let may_be_fraction = matches!(kind, QuotaKind::Request | QuotaKind::Mutation);
    match value {
        _ if is_by_address != entity.ip.is_some() => {
            let connections = QuotaKind::Connection.key();
            Err(invalid(format!("{connections} is the one quota of an ip, and only of an ip.")))
        }
        Some(value) if !value.is_finite() || value <= 0.0 => {
            Err(invalid(format!("{key} must be above 0.")))
        }
        Some(value) if !may_be_fraction && value.fract() != 0.0 => {
            Err(invalid(format!("{key} must be a whole number.")))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ClusterImage;

    fn on(name: &str) -> Acl {
        Acl::allow("User:a", Operation::Read, ResourceType::Topic, name)
    }

    /// Every text of up to three of a few letters, one of which has two bytes.
    fn names() -> Vec<String> {
        let longer = |texts: &[String]| -> Vec<String> {
            texts.iter().flat_map(|text| ['a', 'è', 'é'].map(|c| format!("{text}{c}"))).collect()
        };
        let one = longer(&[String::new()]);
        let two = longer(&one);
        [longer(&two), two, one].concat()
    }

    #[test]
    fn the_index_finds_exactly_the_acls_that_cover_a_name() {
        for step in 1..6 {
            let mut controller = Controller::new(&ClusterImage::default());
            let chosen = names().into_iter().step_by(step);
            let acls = chosen.flat_map(|name| [on(&name), on(&name).prefixed()]).chain([on("*")]);
            for (id, acl) in (1..).zip(acls) {
                assert_eq!(controller.create_acl(Uuid::from_u128(id), &acl), Ok(true));
            }
            let image = controller.image();
            for name in names() {
                let mut found: Vec<_> = image.acls_on(ResourceType::Topic, &name).collect();
                let mut wanted: Vec<_> = image.acls().filter(|acl| acl.covers(&name)).collect();
                found.sort();
                wanted.sort();
                assert_eq!(found, wanted, "{name}");
            }
        }
    }

    #[test]
    fn a_snapshot_holds_what_the_log_built() {
        let mut controller = Controller::new(&ClusterImage::default());
        for (id, name) in [(3, "a"), (2, "b"), (1, "c")] {
            controller.create_acl(Uuid::from_u128(id), &on(name)).unwrap();
        }
        assert_eq!(controller.create_acl(Uuid::from_u128(4), &on("a")), Ok(false));
        assert!(controller.remove_acl(&on("b")) && !controller.remove_acl(&on("b")));
        for user in ["kept", "gone"] {
            let credential = ScramCredential {
                user: user.into(),
                mechanism: ScramMechanism::Sha256,
                salt: vec![1].into(),
                stored_key: vec![2; 32].into(),
                server_key: vec![3; 32].into(),
                iterations: 4096,
            };
            controller.put_scram_credential(&credential).unwrap();
            controller
                .set_quota(&QuotaEntity::user(user), "request_percentage", Some(0.5))
                .unwrap();
        }
        controller.remove_scram_credential("gone", ScramMechanism::Sha256).unwrap();
        controller.set_quota(&QuotaEntity::user("gone"), "request_percentage", None).unwrap();

        let built = controller.image().clone();
        assert_eq!(built.to_records().len(), 4);
        for records in [built.to_records(), controller.into_records()] {
            let mut image = ClusterImage::default();
            for record in records {
                image.replay(&Record::decode(&record.encode()).unwrap()).unwrap();
            }
            image.skip_to(built.end_offset());
            assert_eq!(image, built);
        }
    }

    #[test]
    fn the_most_specific_quota_wins() {
        let (user, client, default) = (Some("u"), Some("c"), None);
        let weakest_first = [
            vec![("client-id", default)],
            vec![("client-id", client)],
            vec![("user", default)],
            vec![("user", default), ("client-id", default)],
            vec![("user", default), ("client-id", client)],
            vec![("user", user)],
            vec![("user", user), ("client-id", default)],
            vec![("user", user), ("client-id", client)],
        ];
        let mut controller = Controller::new(&ClusterImage::default());
        for (limit, parts) in (1..).map(f64::from).zip(weakest_first) {
            let entity = QuotaEntity::from_parts(parts.clone()).unwrap();
            controller.set_quota(&entity, "consumer_byte_rate", Some(limit)).unwrap();
            let named = parts.iter().map(|(kind, _)| (*kind, Some(&kind[..1])));
            let sharers = QuotaEntity::from_parts(named).unwrap();
            let found = |kind| controller.image().quota_of_client(kind, "u", "c");
            assert_eq!(found(QuotaKind::Fetch), Some((sharers, limit)));
            assert_eq!(found(QuotaKind::Produce), None);
        }
    }
}
