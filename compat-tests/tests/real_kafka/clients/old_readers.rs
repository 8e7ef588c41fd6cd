//! Clients that hand any record to the application, and fail on a batch that has none.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, KAFKA_4_4, Process};
use ferry_wire::TopicPartition;
use tokio::process::Command;

use super::driver::{built, python};

fn start_readers(bootstrap: &str, topic: &str) -> Result<Vec<Process>> {
    let mut kafka_python = python("kafka_python_2_0.py")?;
    kafka_python.env("PYTHONPATH", built("python-old")?);
    let start = |mut command: Command| {
        command.args([bootstrap, topic]);
        Process::spawn(command)
    };
    [kafka_python, Command::new(built("kafka-go")?)].into_iter().map(start).collect()
}

async fn have_read(readers: &mut [Process], values: &[&str]) -> Result<()> {
    let lines = values.iter().enumerate().map(|(offset, value)| format!("{offset} {value}\n"));
    let expected: String = lines.collect();
    for reader in readers {
        ferry_compat_tests::eventually("a reader to reach the end", async || {
            ensure!(reader.stdout().len() >= expected.len() || !reader.is_running()?);
            Ok(())
        })
        .await?;
        assert_eq!(reader.stdout(), expected, "{}", reader.stderr());
    }
    Ok(())
}

#[tokio::test]
async fn old_readers_get_only_what_was_written_from_ferry_and_after_a_handover() -> Result<()> {
    let alone = [
        ("offsets.topic.replication.factor", "1"),
        ("transaction.state.log.replication.factor", "1"),
        ("transaction.state.log.min.isr", "1"),
        ("log.cleaner.dedupe.buffer.size", "8388608"),
    ];
    let (source, mut ferry) = tokio::try_join!(Ferry::start(), Ferry::start_with(&alone))?;
    let (old, new) = (source.client(), ferry.client());
    let [busy, idle] = ["busy", "idle"].map(|topic| TopicPartition::new(topic, 0));
    for partition in [&busy, &idle] {
        old.create_topic(&partition.topic, 1, &[]).await?;
        old.writer(&[("enable.idempotence", "true")])?.write(partition, ["a", "b"]).await?;
    }
    ferry.create_mirror("m", &source.bootstrap(), &[]).await?;
    ferry.mirrors(&["--start", "--mirror", "m", "--topics", ".*"]).await?.success()?;
    let mut readers = start_readers(&ferry.bootstrap(), "busy")?;
    have_read(&mut readers, &["a", "b"]).await?;

    for action in ["--stop", "--delete"] {
        ferry.mirrors(&[action, "--mirror", "m"]).await?.success()?;
    }
    new.writer(&[])?.write(&busy, ["c"]).await?;
    have_read(&mut readers, &["a", "b", "c"]).await?;
    drop(readers);

    let kafka = ferry.hand_over_to(KAFKA_4_4).await?;
    kafka.until("Kafka to serve", async || new.check_whole(1).await).await?;
    have_read(&mut start_readers(new.bootstrap(), "busy")?, &["a", "b", "c"]).await?;
    let mut readers = start_readers(new.bootstrap(), "idle")?;
    have_read(&mut readers, &["a", "b"]).await?;
    new.writer(&[("enable.idempotence", "true")])?.write(&idle, ["c"]).await?;
    have_read(&mut readers, &["a", "b", "c"]).await
}
