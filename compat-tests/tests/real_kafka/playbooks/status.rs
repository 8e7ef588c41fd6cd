//! `migrate status` and `verify_retired` where a cluster has several brokers.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Ferry, FerryCluster, Playbook, eventually};
use ferry_wire::TopicPartition;
use serde_json::{Value, json};

#[tokio::test]
async fn a_moved_wave_is_critical_while_its_broker_is_down_and_well_once_it_is_back() -> Result<()>
{
    let (source, mut ferry) = tokio::try_join!(Ferry::start(), FerryCluster::start())?;
    let (old, new, place) = (source.client(), ferry.client(), TopicPartition::new("t", 0));
    old.create_topic("t", 1, &[]).await?;
    old.writer(&[])?.write(&place, ["old"]).await?;
    let wave = "wave: {name: w, steps: [wait_for_zero_lag: {quiet_for: 0s}, stop_mirror]}";
    let steps = ["create_mirror", "discover_topics", wave];
    let playbook = Playbook::new(&source.bootstrap(), &ferry.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success()?;
    new.writer(&[])?.write(&place, ["new"]).await?;

    let status =
        playbook.spawn_migrate(&["status", "--json", "--watch", "--serve", "127.0.0.1:0"])?;
    let shows = async |health: &str, moved: u64, problem: &str| {
        eventually(health, async || {
            let text = status.stdout();
            let line = text.lines().rfind(|it| it.contains("wave_status")).context("no line")?;
            let wave: Value = serde_json::from_str(line)?;
            let seen = json!([wave["health"], wave["clients_moved"], wave["clients_not_moved"]]);
            ensure!(seen == json!([health, moved, 0]) && line.contains(problem), "{line}");
            Ok(())
        })
        .await
    };
    shows("ok", 1, "").await?;
    let holder = ferry.nodes.iter_mut().find(|it| it.log_dir_of(&place).is_ok());
    let holder = holder.context("no node has the partition")?;
    holder.stop().await?;
    shows("critical", 0, "no leader for t-0").await?;
    holder.restart().await?;
    shows("ok", 1, "").await
}

#[tokio::test]
async fn one_log_does_not_speak_for_three_brokers() -> Result<()> {
    let (source, ferry) = tokio::try_join!(FerryCluster::start(), Ferry::start())?;
    source.client().create_topic("t", 1, &[]).await?;
    let retire = "verify_retired: {source_logs: [one.log, one.log, one.log]}";
    let steps = ["create_mirror", "discover_topics", "stop_mirror", retire];
    let playbook = Playbook::new(&source.bootstrap(), &ferry.bootstrap(), &steps)?;
    let refusal = playbook.migrate(&["run"]).await?.exited(2)?.stderr;
    ensure!(refusal.contains("the source has 3 brokers"), "{refusal}");
    Ok(())
}
