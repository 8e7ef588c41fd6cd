//! DescribeAcls, CreateAcls and DeleteAcls.

use ferry_metadata::Controller;
use ferry_wire::security::{Acl, AclFilter, Operation, PatternType, Permission, ResourceType};
use ferry_wire::{ApiError, random_uuid, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};

use crate::api::{Context, Handler, invalid, outcome};

/// As in Kafka: one request's records are one batch of the metadata log.
const MAX_CHANGES: usize = 10_000;

fn check_enabled(context: &Context) -> Result<(), ApiError> {
    let message = "This cluster has no authorizer: set authorizer.class.name on every node.";
    let disabled = || ApiError::new(ResponseError::SecurityDisabled, message);
    context.services.config.authorizer.as_ref().map(drop).ok_or_else(disabled)
}

fn check_count(changes: usize) -> Result<(), ApiError> {
    if changes <= MAX_CHANGES {
        return Ok(());
    }
    let message = format!("One request may change at most {MAX_CHANGES} ACLs: split it.");
    Err(invalid(message))
}

/// Two messages have these fields, but no type in common.
macro_rules! filter_of {
    ($asked:expr) => {
        known(AclFilter {
            resource_type: ResourceType::from_code($asked.resource_type_filter),
            resource_name: $asked.resource_name_filter.as_deref().map(String::from),
            pattern: PatternType::from_code($asked.pattern_type_filter),
            principal: $asked.principal_filter.as_deref().map(String::from),
            host: $asked.host_filter.as_deref().map(String::from),
            operation: Operation::from_code($asked.operation),
            permission: Permission::from_code($asked.permission_type),
        })
    };
}

fn known(filter: AclFilter) -> Result<AclFilter, ApiError> {
    let message = "The filter has an unknown resource type, pattern, operation or permission.";
    if filter.has_unknown_code() { Err(invalid(message)) } else { Ok(filter) }
}

impl Handler for DescribeAclsRequest {
    async fn handle(self, context: &Context) -> DescribeAclsResponse {
        let filter = check_enabled(context).and(filter_of!(self));
        let (code, message) = outcome(&filter);
        let image = context.peer.image(&context.services);
        let acls: Vec<_> =
            image.acls().filter(|acl| filter.as_ref().is_ok_and(|it| it.matches(acl))).collect();
        let by_resource = acls.chunk_by(|a, b| {
            (a.resource_type, a.pattern, &a.resource_name)
                == (b.resource_type, b.pattern, &b.resource_name)
        });
        let resources = by_resource.map(|acls| {
            let entries = acls.iter().map(|acl| {
                AclDescription::default()
                    .with_principal(text(&acl.principal))
                    .with_host(text(&acl.host))
                    .with_operation(acl.operation.code())
                    .with_permission_type(acl.permission.code())
            });
            DescribeAclsResource::default()
                .with_resource_type(acls[0].resource_type.code())
                .with_resource_name(text(&acls[0].resource_name))
                .with_pattern_type(acls[0].pattern.code())
                .with_acls(entries.collect())
        });
        DescribeAclsResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resources(resources.collect())
    }
}

impl Handler for CreateAclsRequest {
    async fn handle(self, context: &Context) -> CreateAclsResponse {
        let allowed = check_enabled(context).and(check_count(self.creations.len()));
        let acls = self.creations.iter().map(|asked| Acl {
            resource_type: ResourceType::from_code(asked.resource_type),
            resource_name: asked.resource_name.to_string(),
            pattern: PatternType::from_code(asked.resource_pattern_type),
            principal: asked.principal.to_string(),
            host: asked.host.to_string(),
            operation: Operation::from_code(asked.operation),
            permission: Permission::from_code(asked.permission_type),
        });
        let created = context.services.controller.decide_each(
            acls.collect(),
            false,
            move |controller, acl| {
                allowed.clone().and_then(|()| controller.create_acl(random_uuid(), &acl))
            },
        );
        let results = created.await.into_iter().map(|result| {
            let (code, message) = outcome(&result);
            AclCreationResult::default().with_error_code(code).with_error_message(message)
        });
        CreateAclsResponse::default().with_results(results.collect())
    }
}

impl Handler for DeleteAclsRequest {
    async fn handle(self, context: &Context) -> DeleteAclsResponse {
        let allowed = check_enabled(context).and(check_count(self.filters.len()));
        let filters = self.filters.iter().map(|asked| allowed.clone().and(filter_of!(asked)));
        let mut changes = 0;
        let delete = move |controller: &mut Controller, filter: Result<AclFilter, ApiError>| {
            let filter = filter?;
            let found: Vec<_> =
                controller.image().acls().filter(|acl| filter.matches(acl)).cloned().collect();
            check_count(changes + found.len())?;
            changes += found.iter().filter(|acl| controller.remove_acl(acl)).count();
            Ok(found)
        };
        let deleted =
            context.services.controller.decide_each(filters.collect(), false, delete).await;
        let results = deleted.into_iter().map(|result| {
            let (code, message) = outcome(&result);
            DeleteAclsFilterResult::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_matching_acls(result.iter().flatten().map(matching).collect())
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }
}

fn matching(acl: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource_type.code())
        .with_resource_name(text(&acl.resource_name))
        .with_pattern_type(acl.pattern.code())
        .with_principal(text(&acl.principal))
        .with_host(text(&acl.host))
        .with_operation(acl.operation.code())
        .with_permission_type(acl.permission.code())
}
