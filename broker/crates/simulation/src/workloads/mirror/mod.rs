//! Mirrors a source that keeps changing, while an operator pauses, promotes, restarts and fails back.

mod checks;
mod operator;

use ferry_wire::Offset;
use ferry_wire::mirror::{DesiredState, MirrorState, SteerAction};

use self::checks::Checks;
use self::operator::Operator;
use super::{Calm, topics};
use crate::client::insist;
use crate::cluster::Cluster;
use crate::log_files::{self, BatchId};
use crate::sights::Sight;
use crate::source::{Source, SourceServer, TOPIC};

const PARTITION: &str = "mirrored-0";

pub async fn set_up(cluster: &'static Cluster) -> &'static SourceServer {
    let source = SourceServer::start();
    let mut operator = Operator::new(cluster, source);
    insist("the mirror exists", async || operator.create().await).await;
    source
}

pub async fn run(cluster: &'static Cluster, source: &'static SourceServer, calm: &Calm) {
    let checks = Checks::install(cluster, source);
    let change_source = async {
        // Some runs leave the rarer changes out, so that their copies get far.
        let variety = rand::random_range(85..=100);
        while calm.is_awaited_after(300).await {
            change_source(cluster, source, rand::random_range(0..variety));
            checks.check_changed_logs();
        }
    };
    let produce = async {
        let mut client = cluster.client();
        while calm.is_awaited_after(500).await {
            checks.write(&mut client).await;
        }
    };
    let operate = async {
        let mut operator = Operator::new(cluster, source);
        while calm.is_awaited_after(600).await {
            operator.act(checks).await;
        }
        operator.unsettled_until
    };
    let ((), (), unsettled_until) = tokio::join!(change_source, produce, operate);
    checks.end_crashes();
    cluster.boot_all().await;
    tokio::time::sleep_until(unsettled_until).await;
    finish(cluster, source, checks).await;
}

fn change_source(cluster: &Cluster, server: &'static SourceServer, draw: u32) {
    match draw {
        0..70 => {
            server.boot();
            server.change("a write", |source| {
                source.write();
                if rand::random_bool(0.7) {
                    source.commit();
                }
            });
        }
        70..76 => server.change("an election", |source| source.elect(false)),
        76..86 => server.change("an unclean election", |source| source.elect(true)),
        86..90 => server.change("a trim", Source::trim),
        90..94 => server.kill(),
        _ if !server.state().is_old => {
            Sight::SourceCompacted.note();
            server.change("a compaction", Source::compact);
        }
        // Without topic ids, a copy can tell a new topic only while it has a batch that the old one had.
        _ if cluster.hosts.iter().all(|host| {
            log_files::read(*host, PARTITION)
                .last()
                .is_some_and(|last| server.state().holds(last.id))
        }) =>
        {
            Sight::SourceRecreated.note();
            server.change("the topic is made anew", Source::recreate);
        }
        _ => {}
    }
}

/// Does what the failure messages say until the copy is complete, and then promotes it.
async fn finish(cluster: &'static Cluster, server: &'static SourceServer, checks: &Checks) {
    server.boot();
    server.change("the last write", |source| {
        source.write();
        source.commit();
    });
    let (mut operator, end, mut recoveries) =
        (Operator::new(cluster, server), server.state().end, 0);
    let is_complete = async || {
        let Some(seen) = operator.describe().await else {
            operator.start(checks, true).await;
            return None;
        };
        match (seen.desired, seen.partition.state) {
            (DesiredState::Stopped, _) if seen.partition.needs_operator => {
                operator.steer(SteerAction::Recover).await
            }
            (DesiredState::Stopped, _) => operator.start(checks, true).await,
            (DesiredState::Paused, _) => operator.steer(SteerAction::Resume).await,
            _ if seen.partition.needs_operator => {
                recoveries += 1;
                if recoveries % 3 == 0 {
                    operator.stop().await
                } else {
                    operator.steer(SteerAction::Recover).await
                }
            }
            (_, MirrorState::Mirroring)
                if seen.partition.lag() == Some(0) && seen.partition.source_offset == end =>
            {
                return Some(seen.leader);
            }
            _ => {}
        }
        None
    };
    checks.assert_is_copy(insist("the lag is zero", is_complete).await);

    let is_stopped = async || {
        operator.stop().await;
        operator.describe().await.filter(|seen| seen.partition.state == MirrorState::Stopped)
    };
    let stopped = insist("the mirror has stopped", is_stopped).await;
    assert_eq!(stopped.partition.cut_offset, end, "the stop has recorded another cut");
    let mut client = cluster.client();
    insist("a write is acknowledged", async || checks.write(&mut client).await).await;

    // One leader may have copied a stretch before the source compacted it, and the next one after.
    let is_lasting = |id: &BatchId| !server.state().compacted.contains(id);
    let start = server.state().trimmed_to;
    topics::compare_replicas(cluster, TOPIC, start, is_lasting).await;
    topics::compare_replicas(cluster, "__mirror_state", Offset(0), |_| true).await;
    checks.check_changed_logs();
}
