//! DescribeUserScramCredentials, AlterUserScramCredentials, and Ferry's import of verifiers.

use std::collections::{BTreeMap, BTreeSet};

use ferry_metadata::Controller;
use ferry_security::SaltedPassword;
use ferry_wire::security::{
    ImportScramCredentialsRequest, ImportScramCredentialsResponse, ScramCredential, ScramMechanism,
};
use ferry_wire::{ApiError, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use crate::api::{Context, Handler, duplicates, outcome};

fn named_twice() -> ApiError {
    ApiError::new(ResponseError::DuplicateResource, "The request names this user more than once.")
}

impl Handler for DescribeUserScramCredentialsRequest {
    async fn handle(self, context: &Context) -> DescribeUserScramCredentialsResponse {
        let image = context.peer.image(&context.services);
        let asked: Vec<_> = self.users.iter().flatten().map(|user| user.name.as_str()).collect();
        let repeated = duplicates(asked.iter().copied());
        let users: BTreeSet<_> = if asked.is_empty() {
            image.scram_credentials().map(|it| it.user.as_str()).collect()
        } else {
            asked.into_iter().collect()
        };
        let results = users.into_iter().map(|user| {
            let held = ScramMechanism::ALL.map(|mechanism| image.scram_credential(user, mechanism));
            let infos = held.into_iter().flatten().map(|it| {
                CredentialInfo::default()
                    .with_mechanism(it.mechanism.code())
                    .with_iterations(it.iterations)
            });
            let found = match infos.collect::<Vec<_>>() {
                _ if repeated.contains(user) => Err(named_twice()),
                infos if infos.is_empty() => {
                    let message = "This user has no SCRAM credential.";
                    Err(ApiError::new(ResponseError::ResourceNotFound, message))
                }
                infos => Ok(infos),
            };
            let (code, message) = outcome(&found);
            DescribeUserScramCredentialsResult::default()
                .with_user(text(user))
                .with_error_code(code)
                .with_error_message(message)
                .with_credential_infos(found.unwrap_or_default())
        });
        DescribeUserScramCredentialsResponse::default()
            .with_error_message(None)
            .with_results(results.collect())
    }
}

enum CredentialChange {
    Put(ScramCredential),
    Remove(ScramMechanism),
}

impl Handler for AlterUserScramCredentialsRequest {
    async fn handle(self, context: &Context) -> AlterUserScramCredentialsResponse {
        let mut changes = BTreeMap::<String, Vec<CredentialChange>>::new();
        for asked in &self.deletions {
            let change = CredentialChange::Remove(ScramMechanism::from_code(asked.mechanism));
            changes.entry(asked.name.to_string()).or_default().push(change);
        }
        for asked in &self.upsertions {
            let salted = SaltedPassword {
                mechanism: ScramMechanism::from_code(asked.mechanism),
                salt: asked.salt.clone(),
                iterations: asked.iterations,
                hash: asked.salted_password.clone(),
            };
            let change = CredentialChange::Put(salted.credential(&asked.name));
            changes.entry(asked.name.to_string()).or_default().push(change);
        }
        let users: Vec<_> = changes.keys().map(text).collect();
        let apply = |controller: &mut Controller,
                     (user, changes): (String, Vec<CredentialChange>)| {
            match &changes[..] {
                [CredentialChange::Put(it)]
                    if it.iterations > ScramCredential::MAX_NEW_ITERATIONS =>
                {
                    let message =
                        format!("Use at most {} iterations.", ScramCredential::MAX_NEW_ITERATIONS);
                    Err(ApiError::new(ResponseError::UnacceptableCredential, message))
                }
                [CredentialChange::Put(credential)] => controller.put_scram_credential(credential),
                [CredentialChange::Remove(mechanism)] => {
                    controller.remove_scram_credential(&user, *mechanism)
                }
                _ => Err(named_twice()),
            }
        };
        let applied =
            context.services.controller.decide_each(Vec::from_iter(changes), false, apply).await;
        let results = users.into_iter().zip(applied).map(|(user, result)| {
            let (code, message) = outcome(&result);
            AlterUserScramCredentialsResult::default()
                .with_user(user)
                .with_error_code(code)
                .with_error_message(message)
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }
}

impl Handler for ImportScramCredentialsRequest {
    async fn handle(self, context: &Context) -> ImportScramCredentialsResponse {
        let imported = context.services.controller.decide(move |controller| {
            let mut differed = Vec::new();
            for credential in &self.credentials {
                let held =
                    controller.image().scram_credential(&credential.user, credential.mechanism);
                let differs = held.is_some_and(|held| held != credential);
                if self.replace || !differs {
                    controller.put_scram_credential(credential)?;
                }
                differed.push(differs);
            }
            if self.validate_only {
                controller.discard_records();
            }
            Ok(differed)
        });
        match imported.await {
            Ok(differed) => ImportScramCredentialsResponse { differed, ..Default::default() },
            Err(error) => {
                ImportScramCredentialsResponse { status: error.into(), differed: Vec::new() }
            }
        }
    }
}
