//! Clients use a cluster that has a synchronous mirror. The operator fails over, makes the old
//! primary a synchronous mirror of the new one, and fails over again. Either cluster may be the
//! first primary, so the faults strike both roles.
//!
//! All that was acknowledged or read must outlive each failover, unless the operator has let the
//! primary go on alone and the mirror does not claim to have caught up since.

mod ledger;
mod operator;

use std::cell::Cell;

use ferry_env::clock;
use ferry_wire::batch::BatchBuilder;
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use self::ledger::{Ledger, TOPIC};
use self::operator::Pair;
use super::{Calm, groups, topics, transactions};
use crate::client::insist;
use crate::cluster::Cluster;
use crate::machine::process::Host;
use crate::machine::{network, up_to_millis};
use crate::sights::Sight;

/// A mirror lowers a committed offset that lies past its log, so the groups' log begins with these.
const FIRST_RECORDS: usize = 1000;

pub async fn set_up(cluster: &'static Cluster) -> Pair {
    let single = Cluster::found_source().await;
    let (primary, standby) = if rand::random() { (cluster, single) } else { (single, cluster) };
    transactions::set_up(primary).await;
    transactions::find_coordinators(standby).await;
    topics::create(primary, TOPIC, 1).await;
    let mut first = BatchBuilder::new(clock::wall());
    (0..FIRST_RECORDS).for_each(|_| _ = first.push(None, Some(b"")));
    let (first, mut client) = (first.finish(), primary.client());
    insist("a write is acknowledged", async || {
        client.produce(groups::TOPIC, first.clone()).await.ok()
    })
    .await;
    let pair = Pair { primary, standby };
    pair.protect().await;
    pair
}

pub async fn run(pair: Pair, calm: &Calm) {
    let ledger = Ledger::default();
    fail_over(pair, &ledger, calm).await;
    let pair = Pair { primary: pair.standby, standby: pair.primary };
    pair.standby.boot_all().await;
    pair.protect().await;
    Sight::Failback.note();
    fail_over(pair, &ledger, calm).await;
}

async fn fail_over(pair @ Pair { primary, standby }: Pair, ledger: &Ledger, calm: &Calm) {
    let (end, disaster, detached_at) = (Calm::default(), Calm::default(), Cell::new(None));
    let lifetime = up_to_millis(if calm.has_come() { 2_000 } else { 14_000 });
    let is_forced = rand::random_bool(0.3);
    let operate = async {
        let detach = async {
            if rand::random_bool(0.3) {
                sleep(lifetime.mul_f64(rand::random())).await;
                detached_at.set(Some(pair.detach().await));
            }
        };
        tokio::join!(sleep(lifetime), detach);
        if !is_forced && primary.hosts.len() > 1 {
            // Until then, the faults would start its nodes again.
            calm.0.cancelled().await;
            sleep(up_to_millis(1000)).await;
        }
        disaster.0.cancel();
        if is_forced {
            // The stop frees the primary, which promises nothing from then on.
            ledger.stop_promising();
        } else {
            lose_primary(pair).await;
        }
        if !calm.has_come() {
            Sight::FailoverUnderFaults.note();
        }
        let outcome = pair.stop().await;
        end.0.cancel();
        outcome
    };
    let (outcome, (), ()) =
        tokio::join!(operate, ledger.use_cluster(primary, &end), harm_single_node(pair, &disaster));
    calm.0.cancelled().await;
    network::mend_all();
    standby.boot_all().await;
    let is_promised = match (detached_at.get(), outcome.synchronous_since) {
        (None, since) => {
            since.map(|_| true).expect("a mirror stays synchronous unless it is detached")
        }
        (Some(detached_at), since) => since.is_some_and(|since| since > detached_at),
    };
    assert!(
        is_promised || !outcome.had_source_waited || outcome.synchronous_since.is_none(),
        "a source that was detached says that it has waited all along"
    );
    if detached_at.get().is_some() {
        if is_promised { Sight::SynchronousAfterDetach } else { Sight::LossAdmitted }.note();
    }
    ledger.check(standby, is_promised, &outcome.cuts).await;
}

/// The mirror freezes, then both clusters die, and only the mirror comes back.
async fn lose_primary(Pair { primary, standby }: Pair) {
    let pause = up_to_millis(*[1, 30, 2000].choose(&mut rand::rng()).unwrap());
    let frozen = standby.hosts.iter().filter_map(|host| standby.process(*host));
    frozen.for_each(|process| process.freeze_for(pause));
    sleep(pause).await;
    primary.boot_all().await;
    primary.hosts.iter().for_each(|host| primary.kill(*host));
    if rand::random() {
        let serving = standby.hosts.iter().filter(|host| standby.is_serving(**host));
        serving.for_each(|host| standby.kill(*host));
    }
}

/// The other faults strike only the cluster of three nodes.
async fn harm_single_node(Pair { primary, standby }: Pair, disaster: &Calm) {
    let (single, other) =
        if primary.hosts.len() == 1 { (primary, standby) } else { (standby, primary) };
    while disaster.is_awaited_after(3000).await {
        let peer = *other.hosts.choose(&mut rand::rng()).unwrap();
        match rand::random_range(0..6) {
            0 if single.is_serving(Host::SOURCE) => {
                single.kill(Host::SOURCE);
                single.boot(Host::SOURCE).await;
            }
            1 => _ = single.process(Host::SOURCE).inspect(|it| it.freeze_for(up_to_millis(1500))),
            2 => network::cut(peer, Host::SOURCE),
            3 => network::reset(Host::SOURCE, 0.5),
            _ => {}
        }
    }
}
