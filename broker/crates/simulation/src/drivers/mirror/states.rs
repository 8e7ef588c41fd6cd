//! Keeps the mirror's state in a replicated partition, like `broker/src/mirror/states.rs` and the
//! coordinators' runtime.

use std::rc::Rc;

use bytes::Bytes;
use ferry_coordinator::{Decision, Record, Shard};
use ferry_mirror::{StateKey, StateShard, StoredState};
use ferry_wire::batch::{BatchBuilder, DECOMPRESSION_CEILING};
use kafka_protocol::ResponseError;

use crate::drivers::{Answer, Host, REQUEST_TIMEOUT, Topic};
use crate::machine::Log;

const TOPIC: Topic = Topic::MirrorStates;

pub async fn read(host: &Host) -> Answer<Option<StoredState>> {
    ask_home(host, |shard| Decision::new(shard.read(&StateKey::default()).cloned())).await
}

/// Returns whether the write was taken.
pub async fn write(host: &Host, state: StoredState) -> Answer<bool> {
    let writes = [(StateKey::default(), state)];
    ask_home(host, move |shard| shard.write(&writes).map(|taken| taken[0])).await
}

async fn ask_home<T: Clone + 'static>(
    host: &Host,
    decision: impl Fn(&StateShard) -> Decision<StateShard, T> + Clone + 'static,
) -> Answer<T> {
    let home = TOPIC.partition(&host.image()).and_then(|partition| partition.leader.known());
    let home = home.ok_or(ResponseError::CoordinatorNotAvailable)?;
    host.call(home, move |peer| decide(peer, decision.clone())).await
}

async fn decide<T>(
    host: Rc<Host>,
    decision: impl FnOnce(&StateShard) -> Decision<StateShard, T>,
) -> Answer<T> {
    let (answer, wrote, epoch, end) = {
        let (mut replica, mut slot) = (host.replica(TOPIC), host.mirrors.shard.borrow_mut());
        let (leader, log) = replica.leading()?;
        let epoch = leader.partition().leader_epoch;
        slot.take_if(|(loaded_in, _)| *loaded_in != epoch);
        let (_, shard) = slot.get_or_insert_with(|| (epoch, load(log)));
        let decided = decision(shard);
        let wrote = !decided.records.is_empty();
        if wrote && !leader.has_enough_replicas() {
            return Err(ResponseError::NotEnoughReplicas);
        }
        decided.replay_into(shard).unwrap();
        for Record { key, value } in &decided.records {
            let mut batch = BatchBuilder::new(host.tasks.now().wall);
            log.append_as_leader(batch.push(Some(key), value.as_deref()).finish(), epoch);
        }
        (decided.answer, wrote, epoch, log.end)
    };
    host.commit(TOPIC);
    let fate = host.tasks.within(REQUEST_TIMEOUT, || host.fate(TOPIC, epoch, end));
    fate.await.unwrap_or(Err(ResponseError::RequestTimedOut))?;
    if wrote {
        host.replica(TOPIC).log.sync();
    }
    Ok(answer)
}

/// There is one key, so the last record is all that compaction would leave.
fn load(log: &Log) -> StateShard {
    let mut shard = StateShard::default();
    if let Some(last) = log.entries.last() {
        for record in &last.batch().records(DECOMPRESSION_CEILING).unwrap() {
            let record = record.unwrap();
            let [key, value] = [record.key, record.value].map(|it| it.map(Bytes::copy_from_slice));
            shard.replay(&Record { key: key.unwrap(), value }, None).unwrap();
        }
    }
    shard
}
