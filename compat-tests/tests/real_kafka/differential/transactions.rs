//! Transactions, in the protocol of older clients and in that of KIP-890.

use anyhow::Result;
use ferry_wire::{Now, ProducerEpoch, text, topic_name};
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;

use super::groups::committed;
use super::probe::{Probe, at, list_offsets, one, produce};

fn settled(code: i16) -> bool {
    ![CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator, ConcurrentTransactions]
        .iter()
        .any(|error| error.code() == code)
}

pub async fn run(probe: &mut Probe) -> Result<()> {
    probe.topic("x", &[]).await?;
    probe.coordinator(1, "tx").await?;
    let id = TransactionalId(text("tx"));
    let init = InitProducerIdRequest::default()
        .with_transactional_id(Some(id.clone()))
        .with_transaction_timeout_ms(600_000);
    let initialised = |answer: &InitProducerIdResponse| settled(answer.error_code);
    let producer = probe.ask_until("init", (&init, 4), initialised).await?.producer_id;
    probe
        .ask("init with a long time-out", &init.clone().with_transaction_timeout_ms(i32::MAX), 4)
        .await?;
    probe
        .ask(
            "init with an empty id",
            &init.clone().with_transactional_id(Some(TransactionalId::default())),
            4,
        )
        .await?;
    probe.ask("init again", &init, 4).await?;

    let write = |epoch, sequence| {
        let batch = at(Now::read().wall.0).producer(
            ferry_wire::ProducerId(producer.0),
            ProducerEpoch(epoch),
            sequence,
        );
        produce("x", one(batch.transactional())).with_transactional_id(Some(id.clone()))
    };
    let add = |epoch, topic| {
        AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(id.clone())
            .with_v3_and_below_producer_id(producer)
            .with_v3_and_below_producer_epoch(epoch)
            .with_v3_and_below_topics(vec![
                AddPartitionsToTxnTopic::default()
                    .with_name(topic_name(topic))
                    .with_partitions(vec![0]),
            ])
    };
    let end = |epoch, commit| {
        EndTxnRequest::default()
            .with_transactional_id(id.clone())
            .with_producer_id(producer)
            .with_producer_epoch(epoch)
            .with_committed(commit)
    };
    let ended = |answer: &EndTxnResponse| settled(answer.error_code);
    let describe = DescribeTransactionsRequest::default().with_transactional_ids(vec![id.clone()]);
    let complete = |answer: &DescribeTransactionsResponse| {
        answer.transaction_states[0].transaction_state.starts_with("Complete")
    };
    let stable = list_offsets("x", 0, -1).with_isolation_level(1);

    probe.ask("end what never began", &end(1, true), 3).await?;
    for version in [9, 11] {
        let answer = probe.connection.send_at(&write(1, 0), version).await?;
        probe.note(
            &format!("write v{version} before adding the partition"),
            &answer.responses[0].partition_responses[0].error_code,
        );
    }
    probe.ask("add in an old epoch", &add(0, "x"), 3).await?;
    probe.ask("add in an old epoch, before PRODUCER_FENCED existed", &add(0, "x"), 1).await?;
    probe.ask("add a missing topic", &add(1, "missing"), 3).await?;
    probe.ask("add", &add(1, "x"), 3).await?;
    probe.ask("write in the transaction", &write(1, 0), 9).await?;
    probe.ask("the stable offset while open", &stable, 7).await?;
    probe.ask("describe it while open", &describe, 0).await?;
    let topic = TopicRequest::default().with_name(topic_name("x")).with_partition_indexes(vec![0]);
    probe
        .ask(
            "describe its producers",
            &DescribeProducersRequest::default().with_topics(vec![topic]),
            0,
        )
        .await?;

    let group = GroupId(text("in-transaction"));
    let add_offsets = AddOffsetsToTxnRequest::default()
        .with_transactional_id(id.clone())
        .with_group_id(group.clone());
    probe
        .ask("add offsets", &add_offsets.with_producer_id(producer).with_producer_epoch(1), 3)
        .await?;
    let offsets = TxnOffsetCommitRequestTopic::default()
        .with_name(topic_name("x"))
        .with_partitions(vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(1)]);
    let commit =
        TxnOffsetCommitRequest::default().with_transactional_id(id.clone()).with_group_id(group);
    probe
        .ask(
            "commit offsets",
            &commit.with_producer_id(producer).with_producer_epoch(1).with_topics(vec![offsets]),
            3,
        )
        .await?;
    let stable_offsets = committed("in-transaction", "x").with_require_stable(true);
    probe.ask("stable offsets while open", &stable_offsets, 7).await?;

    probe.ask("commit it", &end(1, true), 3).await?;
    probe.ask_until("describe it once committed", (&describe, 0), complete).await?;
    probe.ask("commit it again", &end(1, true), 3).await?;
    probe.ask("abort it after all", &end(1, false), 3).await?;
    probe.ask("the stable offset once committed", &stable, 7).await?;
    probe.ask("stable offsets once committed", &stable_offsets, 7).await?;

    probe.ask("write with no add, as in KIP-890", &write(1, 1), 12).await?;
    probe.ask_until("abort, as in KIP-890", (&end(1, false), 5), ended).await?;
    probe.ask_until("describe it once aborted", (&describe, 0), complete).await?;
    probe.ask("abort again in the epoch before", &end(1, false), 5).await?;
    let late = probe.connection.send_at(&write(1, 2), 12).await?;
    probe.note("a late write", &late.responses[0].partition_responses[0].error_code);
    probe
        .ask_until("list the transactions", (&ListTransactionsRequest::default(), 1), |answer| {
            settled(answer.error_code)
        })
        .await
        .map(drop)
}
