//! A Flink job with an exactly-once sink, which is moved by a savepoint.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use ferry_compat_tests::{
    Client, Ferry, Java, Jvm, KAFKA_2_1, Kafka, Process, Scratch, Version, binary,
};
use tokio::process::Command;
use tokio::time::sleep;

use super::migrate_at_rest;
use super::text::Text;
use crate::no_stop::Cutover;

/// This image has Flink 1.20.
const WITH_FLINK: Version = Version(3, 4, 0);
const JVM_OPTIONS: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx512m \
    --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/java.lang=ALL-UNNAMED";

struct Job {
    jvm: Jvm,
    folder: Scratch,
    _restored: Option<Savepoint>,
}

struct Savepoint {
    path: String,
    _folder: Scratch,
}

impl Job {
    async fn start(client: &Client, from: Option<Savepoint>) -> Result<Self> {
        let folder = Scratch::new()?;
        let java = Java::new(WITH_FLINK, "CountInFlink.java").jvm_options(JVM_OPTIONS);
        let java = java.args([client.bootstrap(), &folder.path().to_string_lossy()]);
        let jvm = java.args(from.iter().map(|it| &it.path)).spawn().await?;
        Ok(Self { jvm, folder, _restored: from })
    }

    async fn count(&self, client: &Client, text: &mut Text) -> Result<()> {
        text.write(client, 100).await?;
        text.check_counts(&self.jvm, client).await
    }

    async fn stop(self) -> Result<Option<Savepoint>> {
        self.folder.write("stop", "")?;
        let path = self.jvm.wait().await?.success()?.stdout.trim().to_owned();
        Ok(Some(Savepoint { path, _folder: self.folder }))
    }
}

#[tokio::test]
async fn a_savepoint_from_kafka_2_1_is_restored_after_a_stop() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::start(KAFKA_2_1), Ferry::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    let mut text = Text::create(&old).await?;
    let job = Job::start(&old, None).await?;
    for _ in 0..3 {
        job.count(&old, &mut text).await?;
    }
    check_that_init_keeps_it_whole(&old, &new).await?;

    // Under writes the savepoint holds a transaction, which the restored job commits once more.
    let savepoint = under_writes(&old, &mut text, job.stop()).await?;
    migrate_at_rest(&old, &new).await?;
    drop(kafka);
    Job::start(&new, savepoint).await?.count(&new, &mut text).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_is_restored_through_ferry_and_counts_on_through_a_switch() -> Result<()> {
    let (kafka, ferry) = tokio::try_join!(Kafka::start(KAFKA_2_1), Ferry::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    let mut text = Text::create(&old).await?;
    let job = Job::start(&old, None).await?;
    job.count(&old, &mut text).await?;

    let cutover = Cutover::forward(old.bootstrap(), new.bootstrap()).await?;
    let savepoint = under_writes(&new, &mut text, job.stop()).await?;
    let job = Job::start(&new, savepoint).await?;
    job.count(&new, &mut text).await?;
    under_writes(&new, &mut text, cutover.switch()).await?;
    kafka.kill().await?;
    job.count(&new, &mut text).await
}

async fn under_writes<T>(
    client: &Client,
    text: &mut Text,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let is_over = Cell::new(false);
    text.write(client, 20).await?;
    let write = async {
        while !is_over.get() {
            text.write(client, 20).await?;
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    let work = async { work.await.inspect(|_| is_over.set(true)) };
    Ok(tokio::try_join!(write, work)?.1)
}

async fn check_that_init_keeps_it_whole(old: &Client, new: &Client) -> Result<()> {
    let folder = Scratch::new()?;
    let mut init = Command::new(binary("migrate")?);
    init.current_dir(folder.path()).args(["init", "--waves", "2"]);
    init.args(["--source", old.bootstrap(), "--destination", new.bootstrap()]);
    Process::run(init).await?.success()?;
    let playbook = std::fs::read_to_string(folder.file("migration.yaml"))?;
    ensure!(playbook.matches("- wave:").count() <= 1, "{playbook}");
    Ok(())
}
