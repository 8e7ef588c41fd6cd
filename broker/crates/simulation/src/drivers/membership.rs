//! Registers, sends heartbeats and takes leave, like `broker/src/membership.rs` and
//! `broker/src/api/controller/brokers.rs`.

use std::rc::Rc;
use std::time::Duration;

use ferry_metadata::records::{Broker, BrokerFeature};
use ferry_metadata::{Heartbeat, HeartbeatReply, features};
use kafka_protocol::ResponseError;

use super::{Answer, Host, decide, millis};

const HEARTBEAT_INTERVAL: Duration = millis(600);
const SHORT_PAUSE: Duration = millis(150);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Recovering,
    Serving,
    Leaving,
    Left,
}

/// Returns the broker's epoch.
pub async fn register(host: &Rc<Host>) -> i64 {
    host.tasks.until(|| host.quorum.get().caught_up.then_some(())).await;
    let feature = |supported: &features::Feature| BrokerFeature {
        name: supported.name.into(),
        min: supported.min,
        max: supported.max,
    };
    let broker = Broker {
        id: host.id,
        incarnation: host.incarnation,
        features: features::SUPPORTED.iter().map(feature).collect(),
        log_dirs: vec![host.folder.id.get()],
        ..Broker::default()
    };
    let clean_epoch = host.folder.clean_epoch.get().or(host.folder.boot_epoch.get());
    loop {
        let (broker, folder) = (broker.clone(), host.folder.clone());
        let registered = host.call_controller(move |peer| {
            let (broker, folder) = (broker.clone(), folder.clone());
            async move {
                let decided = decide(&peer, |controller| {
                    // The connections of a process do not outlast the start of the next.
                    if folder.user.get() != broker.incarnation {
                        return Ok(-1);
                    }
                    let is_alive = peer.sessions().is_alive(broker.id, peer.now());
                    controller.register_broker(broker, clean_epoch, is_alive)
                });
                decided.await
            }
        });
        if let Ok((epoch, _)) = registered.await {
            host.broker_epoch.set(epoch);
            host.tasks.spawn(send_heartbeats(host.clone()));
            return epoch;
        }
        host.tasks.sleep(SHORT_PAUSE).await;
    }
}

async fn send_heartbeats(host: Rc<Host>) {
    loop {
        let phase = host.phase.get();
        let beat = Heartbeat {
            broker: host.id,
            epoch: host.broker_epoch.get(),
            metadata_offset: host.image().end_offset().0 - 1,
            want_fence: phase == Phase::Recovering,
            want_shut_down: phase == Phase::Leaving,
        };
        let pause = match host.call_controller(move |peer| hear(peer, beat)).await {
            Err(ResponseError::StaleBrokerEpoch) => panic!("broker {} was told to stop", host.id),
            Ok(reply) if reply.should_shut_down => return host.phase.set(Phase::Left),
            Ok(reply) if phase == Phase::Serving && !reply.is_fenced => HEARTBEAT_INTERVAL,
            _ => SHORT_PAUSE,
        };
        host.tasks.within(pause, || (host.phase.get() != phase).then_some(())).await;
    }
}

async fn hear(host: Rc<Host>, beat: Heartbeat) -> Answer<HeartbeatReply> {
    let is_known = host.committed().broker(beat.broker).is_some_and(|it| it.epoch == beat.epoch);
    if is_known && host.quorum.get().active {
        host.sessions().heard_from(beat.broker, host.now());
    }
    Ok(decide(&host, |controller| controller.heartbeat(&beat)).await?.0)
}
