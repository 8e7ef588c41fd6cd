//! Fetch: its versions, limits, long polls and sessions.

use ferry_wire::topic_name;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::support::*;

/// Each partition in the response, with its values.
fn contents(response: &FetchResponse) -> Vec<(i32, Vec<String>)> {
    let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
    partitions.map(|one| (one.partition_index, values(one.records.as_ref().unwrap()))).collect()
}

#[tokio::test]
async fn every_version_gives_small_and_large_batches_and_errors() {
    let node = TestNode::start().await;
    node.create_topic("t", 3, &[]).await;
    let large = "x".repeat(900_000);
    node.write("t", 0, &["a", "b"]).await;
    for _ in 0..8 {
        node.write("t", 1, &[&large]).await;
    }
    for version in node.versions::<FetchRequest>().await {
        let mut request =
            fetch_request("t", &[(0, 1), (1, 0), (2, 1), (3, 0)]).with_isolation_level(1);
        request.topics[0].topic_id = node.topic_id("t").await;
        let response = node.send(&request, version).await;
        let partitions = &response.responses[0].partitions;
        let errors: Vec<_> = partitions.iter().map(|one| one.error_code).collect();
        assert_eq!(
            errors,
            [0, 0, OffsetOutOfRange.code(), UnknownTopicOrPartition.code()],
            "v{version}"
        );
        assert_eq!((partitions[0].high_watermark, partitions[0].last_stable_offset), (2, 2));
        assert_eq!(partitions[0].aborted_transactions, Some(vec![]));
        assert!(
            contents(&response)[..2]
                == [(0, vec!["a".into(), "b".into()]), (1, vec![large.clone(); 8])]
        );
    }
}

#[tokio::test]
async fn an_unknown_topic_id_is_named() {
    let node = TestNode::start().await;
    let mut request = fetch_request("", &[(0, 0)]).with_max_wait_ms(i32::MAX).with_min_bytes(1);
    request.topics[0].topic_id = uuid::Uuid::from_u128(404);
    assert_eq!(
        node.send(&request, 13).await.responses[0].partitions[0].error_code,
        UnknownTopicId.code()
    );
}

#[tokio::test]
async fn a_long_poll_ends_when_data_arrives_or_the_topic_goes() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    let reader = Client::connect(&node.address).await;
    let poll =
        |offset| fetch_request("t", &[(0, offset)]).with_max_wait_ms(i32::MAX).with_min_bytes(1);

    let (first, second) = (poll(0), poll(1));
    let (response, _) = tokio::join!(reader.send(&first, 12), node.write("t", 0, &["a"]));
    assert_eq!(contents(&response), [(0, vec!["a".into()])]);
    assert_eq!(contents(&reader.send(&poll(1).with_max_wait_ms(1), 12).await), [(0, vec![])]);

    let names = ["t".to_owned()];
    let (response, deleted) =
        tokio::join!(reader.send(&second, 12), node.cluster.delete_topics(&names));
    deleted.unwrap();
    let error = response.responses[0].partitions[0].error_code;
    assert!(
        [NotLeaderOrFollower.code(), UnknownTopicOrPartition.code()].contains(&error),
        "{error}"
    );
}

#[tokio::test]
async fn a_session_reports_only_changes_and_takes_turns() {
    let node = TestNode::start().await;
    node.create_topic("t", 2, &[]).await;
    let opened = node.send(&fetch_request("t", &[(0, 0), (1, 0)]).with_session_epoch(0), 12).await;
    assert_eq!(contents(&opened).len(), 2);
    let next = |epoch, request: FetchRequest| {
        request.with_session_id(opened.session_id).with_session_epoch(epoch)
    };
    assert_eq!(contents(&node.send(&next(1, FetchRequest::default()), 12).await), []);

    // One byte leaves room for the first batch alone, which always comes whole.
    node.write("t", 0, &["a"]).await;
    node.write("t", 0, &["b"]).await;
    node.write("t", 1, &["c"]).await;
    let response = node.send(&next(2, FetchRequest::default().with_max_bytes(1)), 12).await;
    assert_eq!(contents(&response), [(0, vec!["a".into()]), (1, vec![])]);
    let response = node.send(&next(3, fetch_request("t", &[(0, 1)]).with_max_bytes(1)), 12).await;
    assert_eq!(contents(&response), [(1, vec!["c".into()])]);

    let forgotten = ForgottenTopic::default().with_topic(topic_name("t")).with_partitions(vec![1]);
    let response = node
        .send(&next(4, FetchRequest::default().with_forgotten_topics_data(vec![forgotten])), 12)
        .await;
    assert_eq!(contents(&response), [(0, vec!["b".into()])]);

    assert_eq!(
        node.send(&next(4, FetchRequest::default()), 12).await.error_code,
        InvalidFetchSessionEpoch.code()
    );
    node.send(&next(-1, FetchRequest::default()), 12).await;
    assert_eq!(
        node.send(&next(5, FetchRequest::default()), 12).await.error_code,
        FetchSessionIdNotFound.code()
    );
}

#[tokio::test]
async fn a_reader_that_ran_past_an_epochs_end_is_told_where_it_diverged() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    node.write("t", 0, &["a"]).await;
    let node = node.restart().await;
    node.write("t", 0, &["b", "c"]).await;
    let mut request = fetch_request("t", &[(0, 2)]);
    request.topics[0].partitions[0].last_fetched_epoch = 0;
    let response = node.send(&request, 12).await;
    let diverging = &response.responses[0].partitions[0].diverging_epoch;
    assert_eq!(
        (diverging.epoch, diverging.end_offset, contents(&response)),
        (0, 1, vec![(0, vec![])])
    );
}

#[tokio::test]
async fn a_session_that_is_checked_ahead_gets_each_sound_batch_and_not_the_damaged_one() {
    let node = TestNode::with(&[("log.scrubber.enable", "false")]).await;
    node.create_topic("t", 1, &[]).await;
    let written = ["a", "b", "c", "d", "e"].map(|letter| letter.repeat(100_000));
    for value in &written {
        node.write("t", 0, &[value]).await;
    }
    // No record is new after a start.
    let node = node.restart().await;
    let segment = node.data.path().join("t-0/00000000000000000000.log");
    let file = std::fs::File::options().write(true).open(segment).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"?", 350_000).unwrap();

    let mut session = 0;
    for (epoch, value) in (0..4).zip(written) {
        let mut request = fetch_request("t", &[(0, epoch.into())]);
        request.topics[0].partitions[0].partition_max_bytes = 150_000;
        let response =
            node.send(&request.with_session_id(session).with_session_epoch(epoch), 12).await;
        session = response.session_id;
        let answer = &response.responses[0].partitions[0];
        let got = values(&answer.records.clone().unwrap_or_default());
        if epoch < 3 {
            assert!(got == [value], "batch {epoch} is not as it was written");
        } else {
            assert!(got.is_empty() && answer.error_code != 0, "the damaged batch was served");
        }
    }
}
