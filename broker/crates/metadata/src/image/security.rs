//! The image's ACLs, SCRAM credentials, delegation tokens and client quotas.

use std::net::IpAddr;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use ferry_wire::mirror::DesiredState;
use ferry_wire::security::{
    Acl, EntityName, PatternType, Permission, QuotaEntity, QuotaKind, Quotas, ResourceType,
    ScramCredential, ScramMechanism, WILDCARD,
};
use imbl::{OrdMap, OrdSet};
use uuid::Uuid;

use super::{ClusterImage, ReplayError};
use crate::Record;
use crate::records::{
    AclEntry, CredentialRemoval, DelegationToken, MirrorRecord, MirroredAcl, QuotaChange,
    RevokedAcl,
};

/// The ACLs of one resource name, with their ids.
type Entries = Arc<Vec<(Uuid, Arc<Acl>)>>;
type ByName = OrdMap<String, Entries>;

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Security {
    acls: OrdMap<Uuid, Arc<Acl>>,
    /// Each list is in the order of its ids.
    acls_by_resource: OrdMap<(ResourceType, PatternType), ByName>,
    /// The mirror that created each, if one did.
    mirrored_acls: OrdMap<Uuid, String>,
    /// The ACLs that were deleted here, with the mirrors that must not copy each. Making one again
    /// here ends that.
    revoked_acls: OrdMap<Acl, OrdSet<String>>,
    credentials: OrdMap<(String, ScramMechanism), Arc<ScramCredential>>,
    tokens: OrdMap<String, Arc<DelegationToken>>,
    quotas: OrdMap<QuotaEntity, Arc<Quotas>>,
}

impl Security {
    pub fn add_acl(&mut self, AclEntry { id, acl }: &AclEntry) {
        self.revoked_acls.remove(acl);
        let acl = Arc::new(acl.clone());
        let by_name = self.acls_by_resource.entry((acl.resource_type, acl.pattern)).or_default();
        let entries = Arc::make_mut(by_name.entry(acl.resource_name.clone()).or_default());
        entries.insert(entries.partition_point(|(other, _)| other < id), (*id, acl.clone()));
        self.acls.insert(*id, acl);
    }

    pub fn remove_acl(&mut self, id: Uuid) -> Result<(), ReplayError> {
        let acl = self.acls.remove(&id).ok_or_else(|| ReplayError::Missing(format!("ACL {id}")))?;
        self.mirrored_acls.remove(&id);
        let kind = (acl.resource_type, acl.pattern);
        let by_name = self.acls_by_resource.entry(kind).or_default();
        let entries = Arc::make_mut(by_name.entry(acl.resource_name.clone()).or_default());
        entries.retain(|(other, _)| *other != id);
        if entries.is_empty() {
            by_name.remove(&acl.resource_name);
        }
        if by_name.is_empty() {
            self.acls_by_resource.remove(&kind);
        }
        Ok(())
    }

    pub fn note_mirrored(&mut self, MirroredAcl { id, mirror }: MirroredAcl) {
        self.mirrored_acls.insert(id, mirror);
    }

    pub fn note_revoked(&mut self, RevokedAcl { mirror, acl }: RevokedAcl) {
        self.revoked_acls.entry(acl).or_default().insert(mirror);
    }

    /// Makes a mirror's ACLs ordinary ones, which stay.
    pub fn release_acls_of(&mut self, mirror: &str) {
        let revoked = self.revoked_acls.iter().map(|(acl, it)| (acl.clone(), it.without(mirror)));
        self.revoked_acls = revoked.filter(|(_, mirrors)| !mirrors.is_empty()).collect();
        self.mirrored_acls =
            self.mirrored_acls.clone().into_iter().filter(|(_, it)| it != mirror).collect();
    }

    pub fn put_credential(&mut self, credential: &ScramCredential) {
        let key = (credential.user.clone(), credential.mechanism);
        self.credentials.insert(key, Arc::new(credential.clone()));
    }

    pub fn remove_credential(&mut self, removal: &CredentialRemoval) {
        self.credentials.remove(&(removal.user.clone(), removal.mechanism));
    }

    pub fn put_token(&mut self, token: &DelegationToken) {
        self.tokens.insert(token.id.clone(), Arc::new(token.clone()));
    }

    pub fn remove_token(&mut self, id: &str) {
        self.tokens.remove(id);
    }

    pub fn change_quota(&mut self, change: &QuotaChange) {
        let quotas = Arc::make_mut(self.quotas.entry(change.entity.clone()).or_default());
        match change.value {
            Some(value) => quotas.insert(change.key.clone(), value),
            None => quotas.remove(&change.key),
        };
        if quotas.is_empty() {
            self.quotas.remove(&change.entity);
        }
    }

    pub fn to_records(&self) -> impl Iterator<Item = Record> {
        let acls = self.acls.iter().map(|(id, acl)| AclEntry { id: *id, acl: Acl::clone(acl) });
        let credentials = self.credentials.values().map(|it| ScramCredential::clone(it));
        let quotas = self.quotas.iter().flat_map(|(entity, quotas)| {
            quotas.iter().map(|(key, value)| QuotaChange {
                entity: entity.clone(),
                key: key.clone(),
                value: Some(*value),
            })
        });
        let mirrored = self
            .mirrored_acls
            .clone()
            .into_iter()
            .map(|(id, mirror)| MirrorRecord::Acl(MirroredAcl { id, mirror }).into());
        let revoked = self.revoked_acls.iter().flat_map(|(acl, mirrors)| {
            mirrors.iter().map(|mirror| RevokedAcl { mirror: mirror.clone(), acl: acl.clone() })
        });
        (acls.map(Record::Acl))
            .chain(mirrored)
            .chain(revoked.map(|it| MirrorRecord::RevokedAcl(it).into()))
            .chain(credentials.map(Record::ScramCredential))
            .chain(
                self.tokens.values().map(|it| Record::DelegationToken(DelegationToken::clone(it))),
            )
            .chain(quotas.map(Record::ClientQuota))
    }
}

impl ClusterImage {
    /// An expired token stays until the next is created.
    pub fn delegation_tokens(&self) -> impl Iterator<Item = &DelegationToken> {
        self.security.tokens.values().map(|it| &**it)
    }

    pub fn delegation_token(&self, id: &str) -> Option<&DelegationToken> {
        self.security.tokens.get(id).map(|it| &**it)
    }

    /// Returns the ACLs, in the order of their resources.
    pub fn acls(&self) -> impl Iterator<Item = &Acl> {
        self.security.acls_by_resource.values().flat_map(OrdMap::values).flat_map(acls_of)
    }

    /// Returns the ACLs that the mirror created.
    pub fn acls_of_mirror<'a>(&'a self, mirror: &'a str) -> impl Iterator<Item = &'a Acl> {
        let ids = self.security.mirrored_acls.iter().filter(move |(_, it)| *it == mirror);
        ids.filter_map(|(id, _)| self.security.acls.get(id).map(Arc::as_ref))
    }

    pub(crate) fn mirror_of_acl(&self, acl: &Acl) -> Option<&str> {
        self.security.mirrored_acls.get(&self.acl_id(acl)?).map(String::as_str)
    }

    /// Returns whether somebody deleted this grant here after the mirror stopped a topic that it
    /// covers, and such a topic is stopped still.
    pub fn is_revoked_here(&self, mirror: &str, acl: &Acl) -> bool {
        self.security.revoked_acls.get(acl).is_some_and(|mirrors| mirrors.contains(mirror))
            && self.mirrors_stopped_under(acl).any(|it| it == mirror)
    }

    /// Returns the mirror of each stopped topic that a grant covers.
    pub(crate) fn mirrors_stopped_under(&self, acl: &Acl) -> impl Iterator<Item = &str> {
        let is_grant =
            acl.resource_type == ResourceType::Topic && acl.permission == Permission::Allow;
        let is_wide = acl.pattern == PatternType::Prefixed || acl.resource_name == WILDCARD;
        let named = self.topic(&acl.resource_name).filter(|_| is_grant && !is_wide);
        let all = (is_grant && is_wide && !self.mirrors.is_empty()).then(|| self.topics());
        let covered =
            all.into_iter().flatten().filter(|topic| acl.covers(&topic.name)).chain(named);
        let topic_mirrors = covered.filter_map(|topic| topic.mirror.as_deref());
        topic_mirrors
            .filter(|topic_mirror| topic_mirror.desired == DesiredState::Stopped)
            .map(|topic_mirror| topic_mirror.mirror.as_str())
    }

    pub fn has_acl(&self, acl: &Acl) -> bool {
        self.acl_id(acl).is_some()
    }

    pub(crate) fn acl_id(&self, acl: &Acl) -> Option<Uuid> {
        let by_name = self.security.acls_by_resource.get(&(acl.resource_type, acl.pattern))?;
        let entries = by_name.get(&acl.resource_name)?;
        entries.iter().find(|(_, other)| **other == *acl).map(|(id, _)| *id)
    }

    /// The ACLs that cover one resource: by its name, by a prefix of it, or by the wildcard.
    pub fn acls_on<'a>(
        &'a self,
        kind: ResourceType,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Acl> {
        let of = |pattern| self.security.acls_by_resource.get(&(kind, pattern)).into_iter();
        let literal = of(PatternType::Literal)
            .flat_map(move |by_name| [by_name.get(name), by_name.get(WILDCARD)])
            .flatten();
        let prefixed = of(PatternType::Prefixed).flat_map(move |by_name| prefixes(by_name, name));
        literal.chain(prefixed).flat_map(acls_of)
    }

    pub fn acls_of_type(&self, kind: ResourceType) -> impl Iterator<Item = &Acl> {
        let kinds = self.security.acls_by_resource.iter().filter(move |(key, _)| key.0 == kind);
        kinds.flat_map(|(_, by_name)| by_name.values()).flat_map(acls_of)
    }

    pub fn scram_credential(
        &self,
        user: &str,
        mechanism: ScramMechanism,
    ) -> Option<&ScramCredential> {
        self.security.credentials.get(&(user.to_owned(), mechanism)).map(Arc::as_ref)
    }

    /// Returns the credentials, in the order of their users.
    pub fn scram_credentials(&self) -> impl Iterator<Item = &ScramCredential> {
        self.security.credentials.values().map(Arc::as_ref)
    }

    pub fn quotas(&self) -> impl Iterator<Item = (&QuotaEntity, &Quotas)> {
        self.security.quotas.iter().map(|(entity, quotas)| (entity, quotas.as_ref()))
    }

    pub(crate) fn quota(&self, entity: &QuotaEntity, key: &str) -> Option<f64> {
        self.security.quotas.get(entity)?.get(key).copied()
    }

    /// How many connections an address may open in a second.
    pub fn quota_of_address(&self, address: IpAddr) -> Option<f64> {
        let (mut default, mut own) = (None, None);
        // An entity with neither a user nor a client id sorts first.
        for (entity, quotas) in self.quotas().take_while(|(entity, _)| entity.ip.is_some()) {
            let limit = quotas.get(QuotaKind::Connection.key()).copied();
            match &entity.ip {
                Some(EntityName::Named(name)) if name.parse() == Ok(address) => own = limit,
                Some(EntityName::Default) => default = limit,
                _ => {}
            }
        }
        own.or(default)
    }

    /// A client's limit, by Kafka's order of precedence, and those who share it.
    pub fn quota_of_client(
        &self,
        kind: QuotaKind,
        user: &str,
        client_id: &str,
    ) -> Option<(QuotaEntity, f64)> {
        if self.security.quotas.is_empty() {
            return None;
        }
        let named = |name: &str| EntityName::Named(name.into());
        let choices = |name| [Some(named(name)), Some(EntityName::Default), None];
        let mut entity = QuotaEntity::default();
        for user_choice in choices(user) {
            entity.user = user_choice;
            for client_choice in choices(client_id) {
                entity.client_id = client_choice;
                if let Some(limit) = self.quota(&entity, kind.key()) {
                    // A default gives each name a limit of its own.
                    entity.user = entity.user.map(|_| named(user));
                    entity.client_id = entity.client_id.map(|_| named(client_id));
                    return Some((entity, limit));
                }
            }
        }
        None
    }
}

fn acls_of(entries: &Entries) -> impl Iterator<Item = &Acl> {
    entries.iter().map(|(_, acl)| acl.as_ref())
}

/// The entries whose key is a prefix of `name`, without a look-up for each of its characters.
fn prefixes<'a>(by_name: &'a ByName, mut name: &'a str) -> impl Iterator<Item = &'a Entries> {
    std::iter::from_fn(move || {
        while !name.is_empty() {
            let (key, entries) =
                by_name.range::<_, str>((Unbounded, Included(name))).next_back()?;
            let shared = key.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
            if shared == key.len() {
                name = &name[..name.floor_char_boundary(shared.saturating_sub(1))];
                return Some(entries);
            }
            name = &name[..name.floor_char_boundary(shared)];
        }
        None
    })
}
