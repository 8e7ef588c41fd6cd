//! What brokers ask of the controller for themselves, and the calls that change the set of them.

use ferry_env::clock;
use ferry_metadata::Heartbeat;
use ferry_metadata::records::{Broker, BrokerFeature, Endpoint};
use ferry_raft::KRAFT_VERSION;
use ferry_wire::{ApiError, NodeId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{
    AllocateProducerIdsRequest, AllocateProducerIdsResponse, BrokerHeartbeatRequest,
    BrokerHeartbeatResponse, BrokerRegistrationRequest, BrokerRegistrationResponse,
    UnregisterBrokerRequest, UnregisterBrokerResponse, UpdateFeaturesRequest,
    UpdateFeaturesResponse,
};

use super::voters::set_kraft_version;
use crate::api::{Context, Handler, Services, outcome};

impl Handler for BrokerRegistrationRequest {
    async fn handle(self, context: &Context) -> BrokerRegistrationResponse {
        let id = self.broker_id.0;
        match register(&context.services, self).await {
            Ok(epoch) => BrokerRegistrationResponse::default().with_broker_epoch(epoch),
            Err(error) => {
                if error.kind != ResponseError::NotController {
                    tracing::warn!("refused to register broker {id}: {}", error.message);
                }
                BrokerRegistrationResponse::default().with_error_code(error.code())
            }
        }
    }
}

async fn register(
    services: &Services,
    request: BrokerRegistrationRequest,
) -> Result<i64, ApiError> {
    if request.cluster_id.as_str() != services.cluster_id() {
        let message = format!(
            "It belongs to cluster {:?}, and this is {}.",
            request.cluster_id,
            services.cluster_id()
        );
        return Err(ApiError::new(ResponseError::InconsistentClusterId, message));
    }
    let id = NodeId(request.broker_id.0).known().filter(|_| !request.is_migrating_zk_broker);
    let id = id.ok_or_else(|| {
        ApiError::new(
            ResponseError::InvalidRegistration,
            "Only a KRaft broker with an id can register.",
        )
    })?;
    let endpoints = request.listeners.iter().map(|listener| Endpoint {
        listener: listener.name.to_string(),
        host: listener.host.to_string(),
        port: listener.port,
        security_protocol: listener.security_protocol,
    });
    let features = request.features.iter().map(|feature| BrokerFeature {
        name: feature.name.to_string(),
        min: feature.min_supported_version,
        max: feature.max_supported_version,
    });
    let broker = Broker {
        id,
        incarnation: request.incarnation_id,
        endpoints: endpoints.collect(),
        features: features.collect(),
        rack: request.rack.as_deref().map(String::from),
        log_dirs: request.log_dirs,
        ..Broker::default()
    };
    if services.quorum.voters().is_dynamic() && !broker.supports(KRAFT_VERSION, 1) {
        let message =
            format!("It lacks {KRAFT_VERSION} 1, and could not follow the quorum's voters.");
        return Err(ApiError::new(ResponseError::UnsupportedVersion, message));
    }
    let clean_epoch = Some(request.previous_broker_epoch).filter(|epoch| *epoch >= 0);
    let sessions = services.controller.sessions()?;
    let registered = services.controller.commit(move |controller| {
        let is_alive = sessions.lock().is_alive(id, clock::instant());
        controller.register_broker(broker, clean_epoch, is_alive)
    });
    registered.await
}

impl Handler for BrokerHeartbeatRequest {
    async fn handle(self, context: &Context) -> BrokerHeartbeatResponse {
        let beat = Heartbeat {
            broker: NodeId(self.broker_id.0),
            epoch: self.broker_epoch,
            metadata_offset: self.current_metadata_offset,
            want_fence: self.want_fence,
            want_shut_down: self.want_shut_down,
        };
        let services = &context.services;
        let answered = async {
            let sessions = services.controller.sessions()?;
            // The heartbeat is noted on arrival too: a long queue of decisions is no fault of the
            // broker's.
            if services
                .quorum
                .committed()
                .broker(beat.broker)
                .is_some_and(|broker| broker.epoch == beat.epoch)
            {
                sessions.lock().heard_from(beat.broker, clock::instant());
            }
            let decided = services.controller.commit(move |controller| {
                let reply = controller.heartbeat(&beat)?;
                sessions.lock().heard_from(beat.broker, clock::instant());
                controller.fail_directories(beat.broker, &self.offline_log_dirs);
                Ok(reply)
            });
            decided.await
        };
        match answered.await {
            Err(error) => BrokerHeartbeatResponse::default().with_error_code(error.code()),
            Ok(reply) => BrokerHeartbeatResponse::default()
                .with_is_caught_up(reply.is_caught_up)
                .with_is_fenced(reply.is_fenced)
                .with_should_shut_down(reply.should_shut_down),
        }
    }
}

impl Handler for AllocateProducerIdsRequest {
    async fn handle(self, context: &Context) -> AllocateProducerIdsResponse {
        let allocated = context.services.controller.commit(move |controller| {
            let broker = controller.broker_in_epoch(NodeId(self.broker_id.0), self.broker_epoch)?;
            controller.allocate_producer_ids(broker.id)
        });
        match allocated.await {
            Err(error) => AllocateProducerIdsResponse::default().with_error_code(error.code()),
            Ok(block) => AllocateProducerIdsResponse::default()
                .with_producer_id_start(block.start.into())
                .with_producer_id_len((block.end - block.start) as i32),
        }
    }
}

impl Handler for UnregisterBrokerRequest {
    async fn handle(self, context: &Context) -> UnregisterBrokerResponse {
        let removed = context
            .services
            .controller
            .decide(move |controller| controller.unregister_broker(NodeId(self.broker_id.0)));
        let (code, message) = outcome(&removed.await);
        UnregisterBrokerResponse::default().with_error_code(code).with_error_message(message)
    }
}

impl Handler for UpdateFeaturesRequest {
    async fn handle(self, context: &Context) -> UpdateFeaturesResponse {
        let updates =
            self.feature_updates.iter().map(|one| (one.feature.to_string(), one.max_version_level));
        let (of_quorum, others): (Vec<_>, Vec<_>) =
            updates.partition(|(name, _)| name == KRAFT_VERSION);
        let update = |validate_only| {
            let (services, of_quorum, others) =
                (&context.services, of_quorum.clone(), others.clone());
            async move {
                for (_, level) in of_quorum {
                    set_kraft_version(services, level, validate_only).await?;
                }
                let decided = services.controller.decide(move |controller| {
                    others
                        .iter()
                        .try_for_each(|(name, level)| controller.raise_feature(name, *level))?;
                    if validate_only {
                        controller.discard_records();
                    }
                    Ok(())
                });
                decided.await
            }
        };
        // The two kinds commit one after the other, so both are checked first.
        let updated = async {
            update(true).await?;
            if self.validate_only { Ok(()) } else { update(false).await }
        };
        let (code, message) = outcome(&updated.await);
        let results = self.feature_updates.iter().filter(|_| code == 0 && context.version < 2);
        let results = results.map(|one| {
            UpdatableFeatureResult::default()
                .with_feature(one.feature.clone())
                .with_error_message(None)
        });
        UpdateFeaturesResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_results(results.collect())
    }
}
