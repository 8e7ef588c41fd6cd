//! ApiVersions.

use ferry_metadata::features;
use ferry_wire::{frame, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, ProduceRequest};
use kafka_protocol::protocol::Request;

use super::table::{Api, served_on};
use super::{Context, Handler, Reply, RequestError};

fn advertised(api: &Api) -> ApiVersion {
    // librdkafka turns compression off unless Produce starts at 0, so Kafka 4 says so too.
    let min = if api.key == ProduceRequest::KEY { 0 } else { *api.versions.start() };
    ApiVersion::default()
        .with_api_key(api.key)
        .with_min_version(min)
        .with_max_version(*api.versions.end())
}

/// Tells a newer client, in the oldest format, which versions to try instead.
pub(crate) fn refuse_version(api: &Api, correlation_id: i32) -> Result<Reply, RequestError> {
    let response = ApiVersionsResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_api_keys(vec![advertised(api)]);
    Ok(Reply::Now(frame::encode_response(&response, 0, correlation_id)?.into()))
}

impl Handler for ApiVersionsRequest {
    async fn handle(self, context: &Context) -> ApiVersionsResponse {
        let mut apis: Vec<_> = served_on(context.peer.kind).map(advertised).collect();
        apis.sort_by_key(|api| api.api_key);
        let response = ApiVersionsResponse::default().with_api_keys(apis);
        if context.version < 3 {
            return response;
        }
        let introduction = &context.peer.introduction;
        introduction.note_software(&self.client_software_name, &self.client_software_version);
        let image = context.peer.image(&context.services);
        // Clients that ask with version 3 fail on a feature whose lowest level is 0.
        let supported = features::all()
            .filter(|feature| feature.min > 0 || context.version >= 4)
            .map(|feature| {
                SupportedFeatureKey::default()
                    .with_name(text(feature.name))
                    .with_min_version(feature.min)
                    .with_max_version(feature.max)
            });
        // A client that sees this feature no longer adds partitions to its transactions, which a
        // mirror's source may depend on.
        let is_shown = |name: &str| {
            name != features::TRANSACTION_VERSION || image.forwarding_mirror().is_none()
        };
        let kraft =
            context.services.quorum.voters().is_dynamic().then_some((features::KRAFT.name, 1));
        let finalized = image.features().chain(kraft).filter(|(name, _)| is_shown(name)).map(
            |(name, level)| {
                FinalizedFeatureKey::default()
                    .with_name(text(name))
                    .with_min_version_level(level)
                    .with_max_version_level(level)
            },
        );
        response
            .with_supported_features(supported.collect())
            .with_finalized_features_epoch(image.end_offset().0 - 1)
            .with_finalized_features(finalized.collect())
    }
}
