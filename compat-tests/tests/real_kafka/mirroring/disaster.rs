//! Failover and failback between two Ferry clusters, by the commands of the runbook.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Ferry, Isolation, Output, Port, Process, Scratch, binary, eventually};
use ferry_wire::mirror::MirrorState;
use ferry_wire::{Offset, TopicPartition};
use tokio::process::Command;

use super::{BRISK, comes_to_hold};

const RUNBOOK: &str = include_str!("../../../../docs/disaster-recovery.md");

async fn run_section(heading: &str, primary: &Ferry, standby: &Ferry) -> Result<Output> {
    let section = RUNBOOK.split("\n## ").find(|section| section.starts_with(heading));
    let script = section.and_then(|it| it.split("```").nth(1)?.strip_prefix("sh\n"));
    let (folder, tool) = (Scratch::new()?, binary("kafka-cluster-mirrors")?);
    let mut command = Command::new("/bin/sh");
    command
        .args(["-ec", script.with_context(|| format!("the runbook has no step {heading}"))?])
        .env("PATH", tool.parent().context("the tool is in no folder")?)
        .envs([("PRIMARY", primary.bootstrap()), ("STANDBY", standby.bootstrap())])
        .current_dir(folder.path());
    Process::run(command).await?.success()
}

#[tokio::test]
async fn the_primary_dies_returns_and_takes_over_three_times() -> Result<()> {
    let (mut primary, standby) =
        (Ferry::start_with(&BRISK).await?, Ferry::start_with(&BRISK).await?);
    let (a, b, orders) = (primary.client(), standby.client(), TopicPartition::new("orders", 0));
    a.create_topic("orders", 1, &[]).await?;
    let mut expected = Vec::from_iter((0..500).map(|n| format!("history-{n:0500}")));
    a.writer(&[])?.write(&orders, expected.clone()).await?;
    run_section("Protect the primary", &primary, &standby).await?;

    for round in 0..3 {
        let till = a.transactor(&format!("till-{round}")).await?;
        till.begin()?;
        let open = till.write(&orders, ["never committed"]).await?[0];
        a.writer(&[])?.write(&orders, [format!("safe-{round}")]).await?;
        expected.push(format!("safe-{round}"));
        a.commit("billing", &orders, open).await?;
        let cut = standby.caught_up(&a, "orders").await?.destination_offset;
        eventually("the group to be synced", async || {
            ensure!(b.committed("billing", &orders).await? == Some(open));
            Ok(())
        })
        .await?;
        standby.mirrors(&["--pause", "--mirror", "standby"]).await?.success()?;
        standby.mirrored("orders", |it| it.state == MirrorState::Paused).await?;
        a.writer(&[])?.write(&orders, ["tail"; 3]).await?;
        primary.kill().await?;
        drop(till);

        run_section("Fail over", &primary, &standby).await?;
        let resumed = b.read_as_group("billing", &["orders"], "error", usize::MAX).await?;
        assert_eq!(Vec::from_iter(resumed.iter().map(|it| it.offset)), [open + 1]);
        let till = b.transactor("on the standby").await?;
        till.begin()?;
        till.write(&orders, [format!("standby-{round}")]).await?;
        till.commit().await?;
        expected.push(format!("standby-{round}"));
        comes_to_hold(&b, "orders", &expected).await?;

        primary.restart().await?;
        let report = run_section("Copy back", &primary, &standby).await?;
        let cut_here = format!("orders-0: 3 offset(s), {cut} to {}, were cut here", cut + 2);
        assert!(report.stderr.contains(&cut_here), "{report}");
        let copied = primary.caught_up(&b, "orders").await?.bytes_copied;
        let theirs = b.raw_log(&orders).await?;
        let difference = theirs.batches().filter(|batch| batch.base_offset() >= cut);
        assert_eq!(copied, difference.map(|batch| batch.size() as i64).sum::<i64>());
        assert!(a.raw_log(&orders).await? == theirs);

        let report = run_section("Hand back", &primary, &standby).await?;
        // The stop repeats that report, and the start adds none.
        assert_eq!(report.stderr.matches("were cut").count(), 1, "{report}");
        assert_eq!(a.committed("billing", &orders).await?, b.committed("billing", &orders).await?);
        let writer = a.writer(&[("enable.idempotence", "true")])?;
        let written = writer.write(&orders, [format!("primary-{round}")]).await?;
        assert_eq!(written, [theirs.offsets.end]);
        expected.push(format!("primary-{round}"));
        comes_to_hold(&a, "orders", &expected).await?;
        comes_to_hold(&b, "orders", &expected).await?;
    }
    assert_eq!(a.offsets(&orders).await?.start, Offset(0));
    assert!(a.raw_log(&orders).await? == b.raw_log(&orders).await?);
    Ok(())
}

#[tokio::test]
async fn a_synchronous_standby_that_was_frozen_and_killed_has_all_that_was_acknowledged()
-> Result<()> {
    let ports = [Port::claim()?, Port::claim()?];
    let [first, second] = ports.each_ref().map(Port::address);
    let mut primary = Ferry::start_with(&[("metrics.listener", &first)]).await?;
    let mut standby = Ferry::start_with(&[("metrics.listener", &second)]).await?;
    let (a, b) = (primary.client(), standby.client());
    let [plain, orders] = ["plain", "orders"].map(|topic| TopicPartition::new(topic, 0));
    a.create_topic("plain", 1, &[]).await?;
    a.create_topic("orders", 1, &[]).await?;
    run_section("Protect the primary", &primary, &standby).await?;
    run_section("Make the standby synchronous", &primary, &standby).await?;
    standby.synchronous().await?;
    assert_eq!(standby.metric("ferry_mirror_synchronous").await?, 2.0);
    assert_eq!(standby.metric("ferry_mirror_synchronous_commits").await?, 1.0);

    let (writer, till) = (a.writer(&[("acks", "all")])?, a.transactor("till").await?);
    let group = a.consumer("in-transactions", &[])?;
    for number in 0..20 {
        writer.write(&plain, [number.to_string()]).await?;
        a.commit("billing", &plain, Offset(number + 1)).await?;
        till.begin()?;
        till.write(&orders, [number.to_string()]).await?;
        till.send_offset(&group, &plain, Offset(number + 1))?;
        till.commit().await?;
    }
    standby.pause().await?;
    let impatient = a.writer(&[("acks", "all"), ("message.timeout.ms", "1000")])?;
    assert!(impatient.write(&plain, ["never acknowledged"]).await.is_err());
    assert!(primary.metric("ferry_awaiting_mirror_records").await? >= 1.0);
    assert_eq!(primary.metric("ferry_awaiting_mirror_partitions").await?, 102.0);
    primary.kill().await?;
    standby.kill().await?;
    standby.restart().await?;

    let report = run_section("Fail over", &primary, &standby).await?;
    assert!(report.stdout.contains("All 2 partition(s) were synchronous"), "{report}");
    let numbers = |count: i64| Vec::from_iter((0..count).map(|number| number.to_string()));
    assert_eq!(b.values("plain", Isolation::ReadCommitted).await?, numbers(20));
    assert_eq!(b.values("orders", Isolation::ReadCommitted).await?, numbers(20));
    assert_eq!(b.committed("billing", &plain).await?, Some(Offset(20)));
    assert_eq!(b.committed("in-transactions", &plain).await?, Some(Offset(20)));

    primary.restart().await?;
    run_section("Copy back", &primary, &standby).await?;
    b.writer(&[])?.write(&plain, ["20"]).await?;
    run_section("Hand back", &primary, &standby).await?;
    standby.synchronous().await?;
    standby.kill().await?;
    run_section("Go on without the standby", &primary, &standby).await?;
    a.writer(&[("acks", "all")])?.write(&plain, ["21"]).await?;
    assert_eq!(a.values("plain", Isolation::ReadCommitted).await?, numbers(22));
    Ok(())
}
