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
fn a_producer_that_began_again_on_an_old_source_has_no_batch_taken_for_a_repeat() {
    let mut f = Fixture::new(LogConfig::default());
    for (offset, sequence) in [(0, 0), (2, 2), (4, 0)] {
        let batch = from_producer(1, 0, sequence).base_offset(Offset(offset)).leader_epoch(EPOCH);
        f.log.append_as_follower(&filled(batch, 2), NOW).unwrap();
    }
    let next = f.produce(&filled(from_producer(1, 0, 2), 2)).unwrap();
    assert_eq!((next.base_offset, next.first_stored), (Offset(6), None));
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

#[test]
fn a_stops_leap_of_the_epoch_forgets_producers_on_every_replica() {
    let stopped = PartitionState { leader_epoch: EPOCH.after_stop(), is_mirrored: false };
    let mirrored = |is_open: bool| {
        let mut f = Fixture::with_tiny_segments(LogConfig::default());
        f.produce(&filled(from_producer(6, 4, 0), 1)).unwrap();
        for id in [7, 8] {
            f.produce(&filled(from_producer(id, 4, 0).transactional(), 1)).unwrap();
        }
        for abort in [7, 8].map(|id| marker(id, 4, false)) {
            let epoch = if is_open { stopped.leader_epoch } else { EPOCH };
            f.log.append_as_leader(&abort, epoch, Origin::Coordinator, NOW).unwrap();
            // A snapshot between two of the stop's markers must not save the second's producer.
            f.close_and_reopen();
        }
        f
    };
    let reopenings: [fn(&mut Fixture); 3] =
        [|_| (), Fixture::crash_and_reopen, Fixture::close_and_reopen];
    for (is_open, reopen) in [false, true].into_iter().flat_map(|it| reopenings.map(|f| (it, f))) {
        let mut leader = mirrored(is_open);
        reopen(&mut leader);
        leader.log.set_partition_state(stopped).unwrap();
        assert_eq!((leader.log.producers(), leader.log.offsets().end), (vec![], Offset(5)));
        let new = filled(from_producer(7, 0, 0), 1);
        let write = |f: &mut Fixture| {
            let appended = f.log.append_as_leader(&new, stopped.leader_epoch, Origin::Client, NOW);
            appended.unwrap().base_offset
        };
        assert_eq!(write(&mut leader), Offset(5));

        // A mirror of this log hears of the stop only from the batches.
        let mut mirror = Fixture::new(LogConfig::default());
        mirror.log.append_as_mirror(&leader.bytes(), NOW).unwrap();
        for mut f in [leader, mirror] {
            reopen(&mut f);
            assert_eq!(Vec::from_iter(f.log.producers().iter().map(|it| it.id.0)), [7]);
            assert_eq!(write(&mut f), Offset(5), "a retry is still known");
            f.commit_all();
            let read = f.log.reader().read(Offset(2), 1000, Isolation::Committed, true).unwrap();
            assert!(read.aborted.iter().any(|it| it.last_offset == Offset(4)));
            assert_eq!(read.offsets.last_stable, Offset(6));
        }
    }
}

#[test]
fn a_stop_is_not_undone_by_the_snapshot_of_a_late_or_an_emptied_replica() {
    let stopped = PartitionState { leader_epoch: EPOCH.after_stop(), is_mirrored: false };
    let [mut emptied, mut late] = [(); 2].map(|()| Fixture::new(LogConfig::default()));
    emptied.produce(&filled(from_producer(7, 4, 0), 1)).unwrap();
    late.log.set_partition_state(stopped).unwrap();
    late.log.append_as_follower(&emptied.bytes(), NOW).unwrap();
    late.close_and_reopen();
    assert_eq!(late.log.producers(), []);

    emptied.commit_all();
    emptied.log.advance_log_start(Offset(1)).unwrap();
    emptied.log.enforce_retention(NOW).unwrap();
    emptied.close_and_reopen();
    emptied.log.set_partition_state(PartitionState { is_mirrored: true, ..stopped }).unwrap();
    assert_eq!(emptied.log.producers().len(), 1);
    emptied.log.set_partition_state(stopped).unwrap();
    emptied.crash_and_reopen();
    assert_eq!(emptied.log.producers(), []);
}
