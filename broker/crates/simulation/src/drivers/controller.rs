//! Commits one decision at a time, and fences silent brokers, like `broker/src/controller.rs` and
//! `broker/src/duties.rs`.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use ferry_metadata::{Controller, Sessions};
use ferry_wire::{ApiError, LeaderEpoch, Offset};
use kafka_protocol::ResponseError;

use super::{Answer, Host, millis};

pub const MIN_ISR: usize = 2;
const SESSION_TIMEOUT: Duration = millis(2000);
const CHECK_INTERVAL: Duration = millis(1000);

#[derive(Default)]
pub struct Desk {
    busy: Cell<bool>,
    sessions: RefCell<Option<(LeaderEpoch, Sessions)>>,
}

impl Host {
    pub(super) fn sessions(&self) -> RefMut<'_, Sessions> {
        let epoch = self.quorum.get().epoch;
        RefMut::map(self.controller.sessions.borrow_mut(), |slot| {
            slot.take_if(|(since, _)| *since != epoch);
            &mut slot.get_or_insert_with(|| (epoch, Sessions::new(SESSION_TIMEOUT, self.now()))).1
        })
    }
}

/// Returns the answer, and the end of the log that it rests on.
pub async fn decide<T>(
    host: &Host,
    decision: impl FnOnce(&mut Controller) -> Result<T, ApiError>,
) -> Answer<(T, Offset)> {
    host.tasks.until(|| (!host.controller.busy.replace(true)).then_some(())).await;
    let decided = decide_in_turn(host, decision).await;
    host.controller.busy.set(false);
    decided
}

async fn decide_in_turn<T>(
    host: &Host,
    decision: impl FnOnce(&mut Controller) -> Result<T, ApiError>,
) -> Answer<(T, Offset)> {
    let (standing, image) = (host.quorum.get(), host.committed());
    if !standing.active {
        return Err(ResponseError::NotController);
    }
    let mut controller = Controller::new(&image);
    if image.features().next().is_none() {
        controller.bootstrap(MIN_ISR);
    }
    let answer = decision(&mut controller).map_err(|error| error.kind)?;
    let (end, records) = (controller.image().end_offset(), controller.into_records());
    if records.is_empty() {
        return Ok((answer, end));
    }
    trace!("{}: decides up to {end}: {records:?}", host.id);
    host.to_append.set(Some(((standing.epoch, image.end_offset()), records)));
    let outcome = || match host.quorum.get() == standing {
        true => (host.committed.borrow().end_offset() >= end).then_some(Ok(())),
        false => Some(Err(ResponseError::NotController)),
    };
    host.tasks.until(outcome).await.map(|()| (answer, end))
}

pub async fn do_duties(host: Rc<Host>) {
    loop {
        host.tasks.until(|| host.quorum.get().active.then_some(())).await;
        let decided = decide(&host, |controller| {
            let silent = host.sessions().expired(controller.image(), host.now());
            silent.into_iter().for_each(|id| controller.fence_broker(id));
            controller.elect_unclean_leaders(false);
            Ok(host.sessions().next_expiry(controller.image()))
        });
        let next_expiry = decided.await.ok().and_then(|(expiry, _)| expiry);
        let pause = next_expiry.map_or(CHECK_INTERVAL, |at| (at - host.now()).min(CHECK_INTERVAL));
        let due = host.now() + pause;
        host.tasks.sleep(pause).await;
        if host.now() > due + SESSION_TIMEOUT / 2 {
            host.controller.sessions.take();
        }
    }
}
