//! What a stop leaves in a log, and what replicas and clients make of it.

use ferry_wire::batch::{BatchBuilder, Control, mirror_pid_reset};
use ferry_wire::{LeaderEpoch, Now, ProducerEpoch, ProducerId, Timestamp};

use super::old_source::{Log, OldSource};
use super::*;

fn of_producer_7(offset: i64, value: &str) -> bytes::Bytes {
    let batch = BatchBuilder::new(Now::read().wall).base_offset(Offset(offset));
    finish(
        batch.leader_epoch(LeaderEpoch(0)).producer(ProducerId(7), ProducerEpoch(0), 0),
        &[value],
    )
}

#[tokio::test]
async fn a_follower_that_takes_over_writes_at_the_cut_and_knows_no_mirrored_producer() {
    // The source's cleaner has removed the batches from 1 to 4.
    let log = Log { end: 5, ..Log::of([of_producer_7(0, "theirs").into()]) };
    let (source, mut cluster) = tokio::join!(OldSource::start(log), TestCluster::start(&BRISK));
    let mirror = cluster.client(0).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 5).await;
    cluster.wait_for("t", 0, |now| now.isr.len() == 3).await;
    mirror.stop("t").await;
    mirror.cluster.delete_mirror("m").await.unwrap();

    let first = cluster.leader_of("t", 0).await;
    cluster.stop_node(first).await;
    let leader = cluster.client(cluster.leader_of("t", 0).await).await;
    let write = async || {
        let answer = leader.produce("t", 0, of_producer_7(0, "ours")).await;
        (answer.error_code == 0).then_some(answer.base_offset)
    };
    assert_eq!(eventually("the new leader takes a write", write).await, 5);
}

#[tokio::test]
async fn a_stored_reset_is_kept_from_clients_that_would_take_it_for_data() {
    let reset = |offset| {
        let mut bytes = mirror_pid_reset(Timestamp(1));
        let header = Batch::parse(&bytes).unwrap().placed_at(Offset(offset), LeaderEpoch(0));
        bytes[..header.len()].copy_from_slice(&header);
        bytes
    };
    let emptied = BatchBuilder::replacing(&Batch::parse(&of_producer_7(2, "gone")).unwrap());
    let (a, b) = (of_producer_7(0, "a").into(), of_producer_7(3, "b").into());
    let log = Log::of([a, reset(1), emptied.finish(), b, reset(4)]);
    let (source, mirror) = tokio::join!(OldSource::start(log), destination());
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 5).await;

    let served = async |version, session_epoch, offset, max_bytes| {
        let request = fetch_request("t", &[(0, offset)]).with_session_epoch(session_epoch);
        let mut response = mirror.send(&request.with_max_bytes(max_bytes), version).await;
        let records = response.responses.remove(0).partitions.remove(0).records.unwrap();
        let each = batches(&records).map(Result::unwrap);
        Vec::from_iter(each.map(|batch| (batch.base_offset().0, batch.control())))
    };
    for version in [4, 10] {
        assert_eq!(served(version, -1, 0, 1000).await, [(0, None), (3, None)]);
        assert_eq!(served(version, -1, 1, 1).await, [(3, None)], "no limit holds it up");
        assert_eq!(served(version, -1, 4, 1000).await, []);
    }
    for (version, session_epoch) in [(10, 0), (11, -1)] {
        let last = served(version, session_epoch, 4, 1000).await;
        assert_eq!(last, [(4, Some(Control::MirrorPidReset))]);
    }
}
