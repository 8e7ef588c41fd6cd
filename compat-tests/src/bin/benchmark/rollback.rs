//! How fast records go back to an old cluster, and how long a rollback takes once it is warm.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use ferry_compat_tests::{Client, Ferry, Playbook};
use ferry_mirror::replay::CONNECTIONS;
use ferry_wire::batch::{BatchBuilder, Compression};
use ferry_wire::{Now, Offset, TopicPartition};
use futures::future::try_join_all;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::Options;
use crate::backlog::{PARTITIONS, old_kafka};
use crate::brokers::Nodes;
use crate::contestants::wait_for_records;
use crate::cutover::{self, lift_fence};
use crate::estate::Estate;
use crate::produce::{event, produce};
use crate::score::{Figure, Score, Target, percentile};

const BATCH_BYTES: usize = 64 << 10;
const DISTINCT_BATCHES: usize = 64;
/// A rollback watches its fence for this long. A cutover's figure leaves that time out too.
const QUIET_FOR: Duration = Duration::from_secs(1);

pub async fn pauses(options: &Options) -> Result<Vec<Score>> {
    let mut scores = Vec::new();
    let (_kafka, mut estate) = cutover::source(options.partitions).await?;
    let groups = options.partitions as usize / 10;
    let cutover =
        Figure::millis(cutover::median_pause(&mut estate, groups, Nodes::One, options).await?);
    for bytes in [options.bytes(), 10 * options.bytes()] {
        let pause = Figure::millis(warm_pause(&mut estate, groups, bytes).await?);
        let work = format!("Rollback after {} MB were mirrored back", bytes / 1_000_000);
        scores.push(Score::new(work, pause, ("a cutover", cutover), Target::AtMost(2.0)));
    }
    Ok(scores)
}

/// The same zstd batches, again and again.
struct Load {
    batches: Vec<Bytes>,
    records_in_each: i64,
}

impl Load {
    fn new() -> Self {
        let mut random = SmallRng::seed_from_u64(0);
        let records_in_each = BATCH_BYTES / event(&mut random).len();
        let batches = (0..DISTINCT_BATCHES).map(|_| {
            let mut batch = BatchBuilder::new(Now::read().wall).compression(Compression::Zstd);
            (0..records_in_each)
                .for_each(|_| _ = batch.push(None, Some(event(&mut random).as_bytes())));
            Bytes::from(batch.finish())
        });
        Self { batches: batches.collect(), records_in_each: records_in_each as i64 }
    }

    /// Writes about `bytes` over as many connections as a replay has. Returns the bytes and records.
    async fn write(
        &self,
        client: &Client,
        partitions: &[TopicPartition],
        bytes: u64,
    ) -> Result<(usize, i64)> {
        let count = bytes as usize / self.batches[0].len() / partitions.len();
        let batches = || self.batches.iter().cycle().take(count);
        let shares = (0..CONNECTIONS).map(async |first| {
            let leader = client.connect().await?;
            for batch in batches() {
                let own = partitions.iter().skip(first).step_by(CONNECTIONS);
                produce(&leader, &Vec::from_iter(own.map(|name| (name, batch.clone())))).await?;
            }
            anyhow::Ok(())
        });
        try_join_all(shares).await?;
        let each = batches().map(Bytes::len).sum::<usize>();
        Ok((each * partitions.len(), (count * partitions.len()) as i64 * self.records_in_each))
    }
}

pub async fn speed(options: &Options) -> Result<Vec<Score>> {
    let (kafka, load) = (old_kafka().start().await?, Load::new());
    let (old, mut size) = (kafka.client(), 0);
    let (mut bare, mut replayed, mut whole) = (Vec::new(), Vec::new(), Vec::new());
    // The first round only warms the JVM up.
    for round in 0..=options.rounds {
        let [direct, topic] = ["direct", "events"].map(|it| format!("{it}-{round}"));
        old.create_topic(&direct, PARTITIONS, &[]).await?;
        let partitions = old.partitions(&[&direct]).await?;
        let began = Instant::now();
        load.write(&old, &partitions, options.bytes()).await?;
        bare.push(began.elapsed());
        old.cluster()?.delete_topics(&[direct]).await?;

        old.create_topic(&topic, PARTITIONS, &[]).await?;
        let (ferry, partitions) = (Ferry::start().await?, old.partitions(&[&topic]).await?);
        let playbook = Playbook::from_yaml(&format!(
            "name: back\nsource: {{bootstrap: '{}'}}\ndestination: {{bootstrap: '{}'}}\ntopics: {{include: {topic}}}\n\
             steps: [create_mirror, discover_topics, stop_mirror]\n",
            kafka.bootstrap(),
            ferry.bootstrap()
        ))?;
        playbook.migrate(&["run"]).await?.success()?;
        let (bytes, records) = load.write(&ferry.client(), &partitions, options.bytes()).await?;
        size = bytes;
        let (began, migrate) = (Instant::now(), playbook.spawn_migrate(&["rollback", "--yes"])?);
        wait_for_records(old.bootstrap(), &partitions, 1).await?;
        let first_write = Instant::now();
        wait_for_records(old.bootstrap(), &partitions, records).await?;
        replayed.push(first_write.elapsed());
        let output = migrate.wait().await?.success()?;
        whole.push(began.elapsed());
        ensure!(output.text().contains("at the same offsets"), "{output}");
        old.cluster()?.delete_topics(&[topic]).await?;
    }
    eprintln!(
        "A bare producer: {bare:.2?}; the replay: {replayed:.2?}; the whole rollback: {whole:.2?}"
    );
    let [bare, replayed, whole] =
        [bare, replayed, whole].map(|mut it| Figure::speed(size, percentile(&mut it[1..], 0.5)));
    Ok(vec![
        Score::new(
            "A rollback's replay",
            replayed,
            ("a bare producer", bare),
            Target::AtLeast(0.8),
        ),
        Score::new("A whole rollback", whole, ("a bare producer", bare), Target::None),
    ])
}

/// Applications have written to every partition, and moved every group, just before it.
async fn warm_pause(estate: &mut Estate, groups: usize, bytes: u64) -> Result<Duration> {
    let ferry = Ferry::start_with(&cutover::SECURED).await?;
    let steps = [
        "create_mirror",
        "discover_topics",
        "fence_source: { quiet_for: 0s }",
        "wait_for_zero_lag: { quiet_for: 0s }",
        "stop_mirror",
        "mirror_back",
    ];
    let playbook = Playbook::new(estate.client.bootstrap(), &ferry.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success()?;
    let mut moved = Estate {
        client: ferry.client(),
        partitions: estate.partitions.clone(),
        records: estate.records,
    };
    moved.records +=
        Load::new().write(&moved.client, &moved.partitions[..PARTITIONS as usize], bytes).await?.1;
    wait_for_records(estate.client.bootstrap(), &estate.partitions, moved.records).await?;
    moved.commit(groups, Offset(2)).await?;
    moved.write_to_all().await?;

    let began = Instant::now();
    let output = playbook.migrate(&["rollback", "--yes"]).await?.success()?;
    let pause = began.elapsed().saturating_sub(QUIET_FOR);
    eprintln!("A rollback after {bytes} bytes: {pause:.2?}");
    ensure!(output.text().contains("at the same offsets"), "{output}");
    estate.records = moved.records;
    lift_fence(estate).await?;
    Ok(pause)
}
