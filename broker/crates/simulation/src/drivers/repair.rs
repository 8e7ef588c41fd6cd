//! Reports unfit replicas and mends them, like `broker/src/replicas/health.rs` and `repair`.

use std::rc::Rc;
use std::time::Duration;

use ferry_metadata::IsrChange;
use ferry_metadata::records::{Partition, ReplicaHealth};
use ferry_replication::{LogEnd, LogOutline, Verdict, Witness, judge_ends};
use ferry_wire::NodeId;
use kafka_protocol::ResponseError;

use super::{Answer, Host, Topic, decide, millis, replicas};
use crate::checks::Sight;

const TICK: Duration = millis(250);
/// The only one that the faults damage.
const TOPIC: Topic = Topic::Plain;

fn state(host: &Host) -> Option<Partition> {
    TOPIC.partition(&host.committed()).filter(|it| it.replicas.contains(&host.id)).cloned()
}

fn health(host: &Host) -> ReplicaHealth {
    let log = &host.replica(TOPIC).log;
    if log.is_end_in_doubt || log.hole().is_some() {
        ReplicaHealth::Lost
    } else if host.folder.is_full.get() {
        ReplicaHealth::Offline
    } else {
        ReplicaHealth::Online
    }
}

/// Returns once the controller knows the worst.
pub async fn report_losses(host: &Host) {
    if state(host).is_some_and(|it| it.doubts(host.id)) {
        host.replica(TOPIC).log.is_end_in_doubt = true;
    }
    while state(host).is_some_and(|it| it.health_of(host.id) < health(host)) {
        report(host).await;
        host.tasks.sleep(TICK / 5).await;
    }
}

pub fn start(host: &Rc<Host>) {
    if !host.outside.topics.contains(&TOPIC) {
        return;
    }
    let (reporter, mender) = (host.clone(), host.clone());
    host.tasks.spawn(async move {
        loop {
            reporter.tasks.sleep(TICK).await;
            if state(&reporter).is_some_and(|it| it.health_of(reporter.id) != health(&reporter)) {
                report(&reporter).await;
            }
        }
    });
    host.tasks.spawn(async move {
        loop {
            mender.tasks.sleep(TICK).await;
            let Some(state) = TOPIC.partition(&mender.image()).cloned() else { continue };
            if !mender.replica(TOPIC).log.is_end_in_doubt {
                fill_hole(&mender, &state).await;
            } else if state.leader == mender.id {
                compare_ends(&mender, &state).await;
            }
        }
    });
}

async fn report(host: &Host) {
    let (id, epoch) = (host.id, host.broker_epoch.get());
    let directory = health(host).directory(host.folder.id.get());
    let assign = move |peer: Rc<Host>| async move {
        let decided = decide(&peer, |controller| {
            controller.broker_in_epoch(id, epoch)?;
            controller.assign_replica(id, (TOPIC.id(), 0), directory)
        });
        decided.await.map(drop)
    };
    let _tried_again_if_need_be = host.call_controller(assign).await;
}

fn others(host: &Host, state: &Partition) -> Vec<NodeId> {
    state.replicas.iter().copied().filter(|id| *id != host.id).collect()
}

async fn compare_ends(host: &Rc<Host>, state: &Partition) {
    let mut ends = Vec::new();
    for id in others(host, state) {
        let end = host.call(id, |peer| async move { Ok(LogEnd::of(&peer.replica(TOPIC).log)) });
        ends.push((id, end.await.ok()));
    }
    let own = LogEnd::of(&host.replica(TOPIC).log);
    match judge_ends(own, &ends, true) {
        Verdict::Wait => {}
        Verdict::Lead => {
            host.replica(TOPIC).log.is_end_in_doubt = false;
            replicas::apply(host);
        }
        Verdict::HandOverTo(successor) => {
            let (id, change) = (host.id, IsrChange::handing_over(state, successor));
            let hand_over = move |peer: Rc<Host>| {
                let change = change.clone();
                async move { decide(&peer, |it| it.alter_partition(id, &change)).await.map(drop) }
            };
            let _tried_again_if_need_be = host.call_controller(hand_over).await;
        }
    }
}

async fn fill_hole(host: &Host, state: &Partition) {
    for donor in others(host, state) {
        let Some(hole) = host.replica(TOPIC).log.hole() else { return };
        let witness = Witness::of(&host.replica(TOPIC).log, hole.end);
        let wanted = hole.clone();
        let read = move |peer: Rc<Host>| {
            let log = &peer.replica(TOPIC).log;
            let has_it = witness.is_in(log) && log.offsets().start < wanted.end;
            let batch = log.readable_from(wanted.start.max(log.start)).ok().and_then(<[_]>::first);
            let answer: Answer<_> =
                batch.filter(|_| has_it).cloned().ok_or(ResponseError::CorruptMessage);
            async move { answer }
        };
        if let Ok(entry) = host.call(donor, read).await
            && host.replica(TOPIC).log.hole() == Some(hole)
        {
            host.replica(TOPIC).log.fill_hole(entry);
            host.outside.sights.note(Sight::HoleFilled);
        }
    }
}
