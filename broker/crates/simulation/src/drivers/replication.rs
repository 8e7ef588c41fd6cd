//! Fetches, answers fetches and keeps the ISRs, like `broker/src/replication` and `api/fetch`.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use ferry_log::{EpochEnd, LogOffsets};
use ferry_replication::{
    FetchPosition, FollowerFetch, LogOutline, Repair, check_epoch, repair_divergence,
    repair_out_of_range, repair_overlap,
};
use ferry_wire::{LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;
use rand::Rng;

use super::{Answer, Host, Topic, decide, millis};
use crate::checks::Sight;
use crate::machine::{Entry, Log};

const FETCH_WAIT: Duration = millis(600);
const BACKOFF: Duration = millis(120);
const ISR_CHECK_INTERVAL: Duration = millis(750);

#[derive(Clone, Copy)]
struct Fetch {
    topic: Topic,
    follower: NodeId,
    broker_epoch: i64,
    log_start: Offset,
    position: FetchPosition,
    max_batches: usize,
}

#[derive(Clone)]
enum Fetched {
    Diverging(EpochEnd),
    /// The leader has no batch from the fetched offset to this one, its end.
    Gap(Offset),
    Records(Vec<Entry>, LogOffsets),
}

pub fn start(host: &Rc<Host>) {
    host.tasks.spawn(maintain_isrs(host.clone()));
    for &topic in host.outside.topics {
        host.tasks.spawn(follow(host.clone(), topic));
    }
}

async fn follow(host: Rc<Host>, topic: Topic) {
    loop {
        let following = host.tasks.until(|| host.replica(topic).following).await;
        if fetch_once(&host, topic, following).await.is_err() {
            let has_moved = || (host.replica(topic).following != Some(following)).then_some(());
            host.tasks.within(BACKOFF, has_moved).await;
        }
    }
}

async fn fetch_once(host: &Host, topic: Topic, following: (NodeId, LeaderEpoch)) -> Answer<()> {
    let ((leader, epoch), has_moved) =
        (following, || host.replica(topic).following != Some(following));
    let (log_start, position) = {
        let log = &host.replica(topic).log;
        let (offset, last_epoch) = (log.end, log.latest_epoch());
        (
            log.start,
            FetchPosition {
                leader_epoch: Some(epoch),
                offset,
                last_epoch,
                is_doubted: true,
                held_end: None,
            },
        )
    };
    let max_batches = 1 << host.random.borrow_mut().random_range(0..4);
    let broker_epoch = host.broker_epoch.get();
    let fetch = Fetch { topic, follower: host.id, broker_epoch, log_start, position, max_batches };
    let fetched = host.call_unless(leader, move |peer| serve(peer, fetch), has_moved).await;
    let bounds = match fetched {
        Err(ResponseError::OffsetOutOfRange) => {
            host.call(leader, move |peer| async move { bounds(&peer, topic, epoch) }).await?
        }
        Err(error) => return Err(error),
        Ok(_) => Range::default(),
    };
    host.hand_off().await;
    if has_moved() {
        return Ok(());
    }
    let log = &mut host.replica(topic).log;
    let repair = match fetched {
        Ok(Fetched::Records(entries, offsets)) => {
            let overlap = |first: &Entry| repair_overlap(first.mark.base, offsets.start, log.end);
            if let Some(repair) = entries.first().and_then(overlap) {
                carry_out(host, log, repair);
            }
            log.is_end_in_doubt = false;
            if host.folder.is_full.get() && !entries.is_empty() {
                return Err(ResponseError::KafkaStorageError);
            }
            for entry in entries {
                assert!(log.append(entry), "a leader's batch does not fit its follower's log");
            }
            log.set_high_watermark(offsets.high_watermark);
            log.advance_start(offsets.start);
            return Ok(());
        }
        Ok(Fetched::Gap(end)) => {
            log.skip_to(end);
            return Ok(());
        }
        Ok(Fetched::Diverging(theirs)) => {
            let own = log.end_of_epoch(theirs.epoch).map(|own| own.end_offset);
            repair_divergence(theirs.end_offset, own, log.end)
        }
        Err(error) => repair_out_of_range(bounds, log.end).ok_or(error)?,
    };
    carry_out(host, log, repair);
    Ok(())
}

fn carry_out(host: &Host, log: &mut Log, repair: Repair) {
    trace!("{}: repairs a log that ends at {}: {repair:?}", host.id, log.end);
    match repair {
        Repair::TruncateTo(offset) => {
            host.outside.sights.note(Sight::FollowerTruncation);
            log.truncate_to(offset);
        }
        Repair::RestartAt(offset) => {
            host.outside.sights.note(Sight::FollowerRestart);
            log.restart_at(offset);
        }
    }
}

fn bounds(host: &Host, topic: Topic, epoch: LeaderEpoch) -> Answer<Range<Offset>> {
    let mut replica = host.replica(topic);
    let (leader, log) = replica.leading()?;
    check_epoch(Some(epoch), leader.partition().leader_epoch).map(|()| log.start..log.end)
}

async fn serve(host: Rc<Host>, fetch: Fetch) -> Answer<Fetched> {
    let Fetch { topic, position, max_batches, .. } = fetch;
    let look = || -> Answer<Fetched> {
        let mut replica = host.replica(topic);
        let is_mirrored = replica.is_mirrored();
        let (leader, log) = replica.leading()?;
        let is_doubted = leader.doubts(fetch.follower, fetch.log_start..position.offset);
        let checks_gaps = leader.checks_gaps_of(fetch.follower, is_mirrored);
        let held_end = checks_gaps.then(|| log.end_of_batches_before(position.offset));
        let position = FetchPosition { is_doubted, held_end, ..position };
        let diverging = position.divergence(log, leader.partition().leader_epoch)?;
        let gap_end = log.past_trailing_gap(position.offset);
        if diverging.is_none() && gap_end > position.offset {
            return Ok(Fetched::Gap(gap_end));
        }
        if let Some(diverging) = diverging {
            return Ok(Fetched::Diverging(diverging));
        }
        let entries = log.readable_from(position.offset)?.iter().take(max_batches).cloned();
        Ok(Fetched::Records(entries.collect(), log.offsets()))
    };
    let first_look = look()?;
    if !matches!(first_look, Fetched::Diverging(_)) {
        report(&host, fetch)?;
    }
    if let Fetched::Records(entries, offsets) = first_look {
        let has_news = || {
            let mut replica = host.replica(topic);
            let Ok((leader, log)) = replica.leading() else { return true };
            log.end != offsets.end || Some(leader.partition().leader_epoch) != position.leader_epoch
        };
        host.tasks.within(FETCH_WAIT, || (!entries.is_empty() || has_news()).then_some(())).await;
    }
    look()
}

fn report(host: &Host, fetch: Fetch) -> Answer<()> {
    let Fetch { topic, follower, position, .. } = fetch;
    let broker_epoch = Some(fetch.broker_epoch);
    let is_active = host.image().is_active(follower, broker_epoch);
    {
        let mut replica = host.replica(topic);
        let (leader, log) = replica.leading()?;
        let offset = position.offset;
        let fetch = FollowerFetch { follower, broker_epoch, is_active, offset };
        leader.fetched(fetch, log.end, host.now())?;
        if leader.has_joiner(log.high_watermark, host.now()) {
            host.joiner_waits.set(true);
        }
    }
    host.commit(topic);
    Ok(())
}

async fn maintain_isrs(host: Rc<Host>) {
    loop {
        host.tasks.within(ISR_CHECK_INTERVAL, || host.joiner_waits.take().then_some(())).await;
        host.hand_off().await;
        for &topic in host.outside.topics {
            host.commit(topic);
            if change_isr(&host, topic).await.is_some() {
                host.tasks.sleep(BACKOFF).await;
            }
        }
    }
}

/// `None` if there was nothing to ask for.
async fn change_isr(host: &Host, topic: Topic) -> Option<()> {
    let change = {
        let mut replica = host.replica(topic);
        let (leader, log) = replica.leading().ok()?;
        leader.propose(log.high_watermark, log.end, host.now())?
    };
    let (id, epoch, sent) = (host.id, host.broker_epoch.get(), change.clone());
    let altered = host.call_controller(move |peer| {
        let change = sent.clone();
        async move {
            let decided = decide(&peer, |controller| {
                controller.broker_in_epoch(id, epoch)?;
                controller.alter_partition(id, &change)
            });
            decided.await.map(drop)
        }
    });
    let error = altered.await.err();
    if let (Some(error), Ok((leader, _))) = (error, host.replica(topic).leading()) {
        leader.failed(&change, Some(error).filter(|it| *it != ResponseError::NetworkException));
    }
    Some(())
}
