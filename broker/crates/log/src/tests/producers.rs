use std::time::Duration;

use ferry_wire::ApiError;
use ferry_wire::batch::{end_txn_marker, mirror_pid_reset};
use kafka_protocol::ResponseError::{self, *};

use super::*;

fn refusal(outcome: Result<Appended>) -> ResponseError {
    ApiError::from(outcome.unwrap_err()).kind
}

#[test]
fn a_retry_of_any_of_the_last_five_batches_is_stored_once_across_restarts() {
    let mut f = Fixture::new(LogConfig::default());
    let batch = |number: i32| filled(from_producer(1, 0, number * 2), 2);
    (0..6).for_each(|number| assert_eq!(f.produce(&batch(number)).unwrap().first_stored, None));
    for restart in [|_: &mut Fixture| (), Fixture::crash_and_reopen, Fixture::close_and_reopen] {
        restart(&mut f);
        for number in 1..6 {
            let base_offset = Offset(i64::from(number) * 2);
            let first_try =
                Appended { base_offset, last_offset: base_offset + 1, first_stored: Some(NOW) };
            assert_eq!(f.produce(&batch(number)).unwrap(), first_try);
        }
        assert_eq!(refusal(f.produce(&batch(0))), OutOfOrderSequenceNumber);
        assert_eq!(f.log.offsets().end, Offset(12));
    }
}

#[test]
fn sequences_and_epochs_are_checked_as_kafka_checks_them() {
    let mut f = Fixture::new(LogConfig::default());
    let mut send = |epoch, sequence| f.produce(&filled(from_producer(1, epoch, sequence), 2));
    send(3, i32::MAX - 1).expect("an unknown producer starts anywhere");
    assert_eq!(refusal(send(3, 1)), OutOfOrderSequenceNumber);
    send(3, 0).expect("sequences wrap");
    assert_eq!(refusal(send(2, 2)), InvalidProducerEpoch);
    assert_eq!(refusal(send(4, 2)), OutOfOrderSequenceNumber);
    assert_eq!(send(4, 0).unwrap().first_stored, None);
}

#[test]
fn markers_fence_old_producers_and_old_coordinators() {
    let mut f = Fixture::new(LogConfig::default());
    let marker = |epoch, coordinator| {
        end_txn_marker(ProducerId(1), ProducerEpoch(epoch), false, coordinator, NOW)
    };
    f.produce(&filled(from_producer(1, 0, 0).transactional(), 1)).unwrap();
    assert_eq!(refusal(f.produce(&filled(from_producer(1, 0, 1), 1))), InvalidTxnState);
    f.write(&marker(1, 5)).unwrap();
    assert_eq!(refusal(f.write(&marker(1, 4))), TransactionCoordinatorFenced);
    assert_eq!(refusal(f.write(&marker(0, 5))), InvalidProducerEpoch);
    assert_eq!(refusal(f.produce(&filled(from_producer(1, 0, 1), 1))), InvalidProducerEpoch);
    assert_eq!(refusal(f.produce(&filled(from_producer(1, 1, 1), 1))), OutOfOrderSequenceNumber);
    f.produce(&filled(from_producer(1, 1, 0), 1)).unwrap();
}

#[test]
fn a_transaction_holds_the_last_stable_offset_until_its_marker_is_replicated() {
    let mut f = Fixture::new(LogConfig::default());
    f.fill(1);
    f.produce(&filled(from_producer(1, 0, 0).transactional(), 2)).unwrap();
    f.commit_all();
    f.write(&marker(1, 0, true)).unwrap();
    assert_eq!((f.log.offsets().last_stable, f.log.open_transactions()), (Offset(1), vec![]));
    f.commit_all();
    assert_eq!(f.log.offsets().last_stable, Offset(4));
}

#[test]
fn idle_producers_expire_unless_in_a_transaction() {
    let mut f = Fixture::new(LogConfig::default());
    f.produce(&filled(from_producer(1, 0, 0).transactional(), 1)).unwrap();
    f.produce(&filled(from_producer(9, 0, 0), 1)).unwrap();
    let hour = Duration::from_secs(3600);
    f.log.expire_producers(NOW + hour / 2, hour);
    assert_eq!(f.log.producers().len(), 2);
    f.log.expire_producers(NOW + hour, hour);
    f.close_and_reopen();
    assert_eq!(f.log.producers().iter().map(|p| p.id.0).collect::<Vec<_>>(), [1]);
    assert_eq!(f.log.max_producer_id(), Some(ProducerId(9)));
}

#[test]
fn a_pid_reset_forgets_producers_but_not_aborts_in_every_mode() {
    let mut leader = Fixture::new(LogConfig::default());
    leader.produce(&filled(from_producer(7, 4, 0).transactional(), 1)).unwrap();
    leader.write(&marker(7, 4, false)).unwrap();
    leader.write(&mirror_pid_reset(NOW)).unwrap();
    let [mut follower, mut mirror, mut crashed, mut closed] =
        [(); 4].map(|()| Fixture::new(LogConfig::default()));
    follower.log.append_as_follower(&leader.bytes(), NOW).unwrap();
    for f in [&mut mirror, &mut crashed, &mut closed] {
        f.log.append_as_mirror(&leader.bytes(), NOW).unwrap();
    }
    crashed.crash_and_reopen();
    closed.close_and_reopen();
    for mut f in [leader, follower, mirror, crashed, closed] {
        assert_eq!((f.log.producers(), f.log.max_producer_id()), (vec![], Some(ProducerId(7))));
        assert_eq!(f.produce(&filled(from_producer(7, 0, 0), 1)).unwrap().base_offset, Offset(3));
        f.commit_all();
        let read = f.log.reader().read(Offset(0), 1000, Isolation::Committed, true).unwrap();
        assert_eq!(read.aborted.iter().map(|a| a.last_offset.0).collect::<Vec<_>>(), [1]);
    }
}
