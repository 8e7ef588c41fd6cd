//! DescribeClientQuotas and AlterClientQuotas.

use ferry_metadata::Controller;
use ferry_wire::security::QuotaEntity;
use ferry_wire::{ApiError, text};
use kafka_protocol::messages::alter_client_quotas_request::EntryData as Alteration;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse,
};

use crate::api::access::quota_result;
use crate::api::{Context, Handler, duplicates, invalid, outcome};

const EXACT_NAME: i8 = 0;
const DEFAULT_NAME: i8 = 1;
const ANY_NAME: i8 = 2;

fn check_filter(components: &[ComponentData]) -> Result<(), ApiError> {
    QuotaEntity::from_parts(components.iter().map(|it| (&*it.entity_type, None)))?;
    components.iter().try_for_each(|it| match (it.match_type, &it._match) {
        (EXACT_NAME, Some(_)) | (DEFAULT_NAME | ANY_NAME, None) => Ok(()),
        _ => Err(invalid("A filter gives a name if it matches exactly, and only then.")),
    })
}

fn takes(request: &DescribeClientQuotasRequest, entity: &QuotaEntity) -> bool {
    let has = |wanted: &ComponentData| {
        entity.parts().any(|(kind, name)| {
            wanted.entity_type == *kind
                && (wanted.match_type == ANY_NAME || wanted._match.as_deref() == name)
        })
    };
    request.components.iter().all(has)
        && (!request.strict || entity.parts().count() == request.components.len())
}

impl Handler for DescribeClientQuotasRequest {
    async fn handle(self, context: &Context) -> DescribeClientQuotasResponse {
        let (checked, image) = (check_filter(&self.components), context.services.metadata.image());
        let (code, message) = outcome(&checked);
        let entries =
            image.quotas().filter(|(entity, _)| takes(&self, entity)).map(|(entity, quotas)| {
                let parts = entity.parts().map(|(kind, name)| {
                    EntityData::default()
                        .with_entity_type(text(kind))
                        .with_entity_name(name.map(text))
                });
                let values = quotas.iter().map(|(key, value)| {
                    ValueData::default().with_key(text(key)).with_value(*value)
                });
                EntryData::default().with_entity(parts.collect()).with_values(values.collect())
            });
        DescribeClientQuotasResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_entries(checked.is_ok().then(|| entries.collect()))
    }
}

impl Handler for AlterClientQuotasRequest {
    async fn handle(self, context: &Context) -> AlterClientQuotasResponse {
        let results = context.services.controller.decide_each(
            self.entries.clone(),
            self.validate_only,
            alter,
        );
        let results = self.entries.iter().zip(results.await);
        AlterClientQuotasResponse::default()
            .with_entries(results.map(|(asked, result)| quota_result(asked, &result)).collect())
    }
}

fn alter(controller: &mut Controller, asked: Alteration) -> Result<(), ApiError> {
    let parts = asked.entity.iter().map(|it| (&*it.entity_type, it.entity_name.as_deref()));
    let entity = QuotaEntity::from_parts(parts)?;
    if !duplicates(asked.ops.iter().map(|op| &op.key)).is_empty() {
        return Err(invalid("The request names a quota more than once."));
    }
    let mut changes = asked.ops.iter();
    changes
        .try_for_each(|op| controller.set_quota(&entity, &op.key, (!op.remove).then_some(op.value)))
}
