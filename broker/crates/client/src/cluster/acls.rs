//! Reading and changing ACLs. Every call is safe to repeat.

use std::collections::BTreeSet;

use ferry_wire::security::{Acl, AclFilter, Operation, PatternType, Permission, ResourceType};
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest, DescribeAclsResponse,
};

use super::Cluster;
use super::fan_out::check_each;
use crate::ClientError;

/// A ZooKeeper-era broker writes each one before it answers.
const ACLS_PER_REQUEST: usize = 500;

impl Cluster {
    /// A cluster with no authorizer refuses with `SecurityDisabled`, which is not an empty set.
    pub async fn describe_acls(&self, filter: &AclFilter) -> Result<BTreeSet<Acl>, ClientError> {
        read_acls(self.send(&describe_request(filter)).await?)
    }

    /// Returns every ACL, or `None` if the cluster has no authorizer.
    pub async fn acls_if_any(&self) -> Result<Option<BTreeSet<Acl>>, ClientError> {
        match self.describe_acls(&AclFilter::ALL).await {
            Ok(acls) => Ok(Some(acls)),
            Err(ClientError::Unsupported { .. }) => Ok(None),
            Err(error) if error.kind() == Some(ResponseError::SecurityDisabled) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns the ACLs that one broker decides by.
    pub async fn acls_known_to(&self, address: &str) -> Result<BTreeSet<Acl>, ClientError> {
        let request = describe_request(&AclFilter::ALL);
        let ask = || async { self.connection(address).await?.send(&request).await };
        read_acls(self.retrying(ask).await?)
    }

    /// Other brokers learn of them a moment later. After an error, some may exist.
    pub async fn create_acls(&self, acls: &[Acl]) -> Result<(), ClientError> {
        for acls in acls.chunks(ACLS_PER_REQUEST) {
            let request =
                CreateAclsRequest::default().with_creations(acls.iter().map(creation).collect());
            self.retrying(|| async {
                let connection = self.any_connection().await?;
                let results = connection.send(&request).await?.results;
                check_each(connection.address(), acls, &results, |acl, result| {
                    ClientError::check(acl, result.error_code, result.error_message.as_ref())
                })
            })
            .await?;
        }
        Ok(())
    }

    /// Deletes exactly these; one that does not exist is no error. After an error, some may be gone.
    pub async fn delete_acls(&self, acls: &[Acl]) -> Result<(), ClientError> {
        for acls in acls.chunks(ACLS_PER_REQUEST) {
            let request =
                DeleteAclsRequest::default().with_filters(acls.iter().map(deletion).collect());
            self.retrying(|| async {
                let connection = self.any_connection().await?;
                let results = connection.send(&request).await?.filter_results;
                check_each(connection.address(), acls, &results, |acl, result| {
                    ClientError::check(acl, result.error_code, result.error_message.as_ref())?;
                    result.matching_acls.iter().try_for_each(|matched| {
                        ClientError::check(acl, matched.error_code, matched.error_message.as_ref())
                    })
                })
            })
            .await?;
        }
        Ok(())
    }
}

fn describe_request(filter: &AclFilter) -> DescribeAclsRequest {
    DescribeAclsRequest::default()
        .with_resource_type_filter(filter.resource_type.code())
        .with_resource_name_filter(filter.resource_name.as_ref().map(text))
        .with_pattern_type_filter(filter.pattern.code())
        .with_principal_filter(filter.principal.as_ref().map(text))
        .with_host_filter(filter.host.as_ref().map(text))
        .with_operation(filter.operation.code())
        .with_permission_type(filter.permission.code())
}

fn read_acls(reply: DescribeAclsResponse) -> Result<BTreeSet<Acl>, ClientError> {
    ClientError::check("the ACLs", reply.error_code, reply.error_message.as_ref())?;
    let acls = reply.resources.iter().flat_map(|resource| {
        resource.acls.iter().map(|entry| Acl {
            resource_type: ResourceType::from_code(resource.resource_type),
            resource_name: resource.resource_name.to_string(),
            pattern: PatternType::from_code(resource.pattern_type),
            principal: entry.principal.to_string(),
            host: entry.host.to_string(),
            operation: Operation::from_code(entry.operation),
            permission: Permission::from_code(entry.permission_type),
        })
    });
    Ok(acls.collect())
}

fn creation(acl: &Acl) -> AclCreation {
    AclCreation::default()
        .with_resource_type(acl.resource_type.code())
        .with_resource_name(text(&acl.resource_name))
        .with_resource_pattern_type(acl.pattern.code())
        .with_principal(text(&acl.principal))
        .with_host(text(&acl.host))
        .with_operation(acl.operation.code())
        .with_permission_type(acl.permission.code())
}

fn deletion(acl: &Acl) -> DeleteAclsFilter {
    DeleteAclsFilter::default()
        .with_resource_type_filter(acl.resource_type.code())
        .with_resource_name_filter(Some(text(&acl.resource_name)))
        .with_pattern_type_filter(acl.pattern.code())
        .with_principal_filter(Some(text(&acl.principal)))
        .with_host_filter(Some(text(&acl.host)))
        .with_operation(acl.operation.code())
        .with_permission_type(acl.permission.code())
}
