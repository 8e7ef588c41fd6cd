//! Kafka 4.4's `DumpLogSegments` reads every kind of file in Ferry's data folder.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Ferry, Isolation, Java, Playbook, files_ending};
use ferry_wire::{Offset, TopicPartition};

use crate::lived_in::{BULK, EVENTS, Group, LivedIn, PAYMENTS, TOPICS};

#[tokio::test]
async fn kafka_reads_our_segments_indexes_snapshots_offsets_and_metadata() -> Result<()> {
    let source = LivedIn::start().await?;
    let mut ferry = Ferry::start().await?;
    let steps = ["create_mirror", "discover_topics", "wait_for_zero_lag", "stop_mirror"];
    let playbook = Playbook::new(&source.kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    playbook.migrate(&["run"]).await?.success()?;
    drop(source);

    // What Ferry writes for its own clients must be readable too.
    let client = ferry.client();
    let events = TopicPartition::new(EVENTS, 0);
    client.writer(&[("enable.idempotence", "true")])?.write(&events, ["native"]).await?;
    let own_producer = client.raw_log(&events).await?.batches().last().unwrap().producer_id();
    Group::Librdkafka.resume(&client).await?;
    client.commit("auditor", &events, Offset(123)).await?;
    let records = client.read(TOPICS, Isolation::ReadUncommitted).await?.len();
    let folders = Folders::of(&ferry, &client).await?;
    ferry.stop().await?;

    check_segments(&folders, records).await?;
    check_indexes(&folders).await?;

    let aborted = dump(&folders.files(PAYMENTS, ".txnindex")?, &[]).await?;
    assert_eq!(count(&aborted, "producerId:"), 8, "{aborted}");
    let producers = dump(&folders.files("", ".snapshot")?, &[]).await?;
    assert!(producers.contains(&format!("producerId: {own_producer} ")), "{producers}");

    check_offsets_topic(&ferry).await?;
    check_metadata_log(&ferry).await
}

/// The folders of the migrated partitions.
struct Folders(Vec<(TopicPartition, PathBuf)>);

impl Folders {
    async fn of(ferry: &Ferry, client: &Client) -> Result<Self> {
        let with_folder = |partition: TopicPartition| {
            let folder = ferry.data_dir().join(partition.to_string());
            (partition, folder)
        };
        Ok(Self(client.partitions(TOPICS).await?.into_iter().map(with_folder).collect()))
    }

    fn files(&self, topic_prefix: &str, suffix: &str) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for (_, folder) in self.0.iter().filter(|(p, _)| p.topic.starts_with(topic_prefix)) {
            files.extend(files_ending(folder, suffix)?);
        }
        Ok(files)
    }
}

async fn check_segments(folders: &Folders, consumable: usize) -> Result<()> {
    assert!(folders.files(BULK, ".log")?.len() > 4, "no segment has rolled");
    let text = dump(&folders.files("", ".log")?, &["--deep-iteration"]).await?;
    assert_eq!(count(&text, "isvalid: true"), count(&text, "baseOffset:"));
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        assert!(text.contains(&format!("compresscodec: {codec} ")), "no batch has {codec}");
    }
    let (commits, aborts) = (count(&text, "Marker: COMMIT"), count(&text, "Marker: ABORT"));
    assert_eq!((commits, aborts, count(&text, "controlType: UNKNOWN")), (8, 8, 0));
    // One batch begins 25 records before its log's start.
    assert_eq!(count(&text, "| offset:"), consumable + 25 + commits + aborts);
    Ok(())
}

async fn check_indexes(folders: &Folders) -> Result<()> {
    // An empty segment may lack its indexes until `handover` adds them.
    let mut segments = folders.files("", ".log")?;
    segments.retain(|file| file.metadata().is_ok_and(|it| it.len() > 0));
    for suffix in [".index", ".timeindex"] {
        let files = folders.files("", suffix)?;
        for segment in &segments {
            assert!(files.contains(&segment.with_extension(&suffix[1..])), "{segment:?} {suffix}");
        }
        let sane = dump(&files, &["--index-sanity-check"]).await?;
        // A segment of under 4 KiB needs no entry.
        let (passed, empty) = (count(&sane, "passed sanity check"), count(&sane, " is empty."));
        assert!(passed > empty && passed + empty == files.len(), "{sane}");
        // Here the tool looks up each entry in its segment.
        let entries = dump(&files, &[]).await?;
        assert!(count(&entries, "offset: ") > files.len(), "{entries}");
    }
    Ok(())
}

async fn check_offsets_topic(ferry: &Ferry) -> Result<()> {
    let mut segments = Vec::new();
    for folder in files_ending(&ferry.data_dir(), "")? {
        if folder.to_string_lossy().contains("__consumer_offsets-") {
            segments.extend(files_ending(&folder, ".log")?);
        }
    }
    let text = dump(&segments, &["--offsets-decoder"]).await?;
    let has_line = |parts: &[&str]| text.lines().any(|l| parts.iter().all(|part| l.contains(part)));
    assert!(
        has_line(&[r#""group":"auditor""#, r#""topic":"events""#, r#""offset":123"#]),
        "{text}"
    );
    for group in Group::ALL {
        assert!(has_line(&[&format!(r#""group":"{}""#, group.id()), r#""offset":"#]), "{text}");
    }
    assert!(has_line(&[r#""group":"librdkafka""#, r#""protocolType":"consumer""#]), "{text}");
    Ok(())
}

async fn check_metadata_log(ferry: &Ferry) -> Result<()> {
    let segments = files_ending(&ferry.data_dir().join("__cluster_metadata-0"), ".log")?;
    let text = dump(&segments, &["--cluster-metadata-decoder"]).await?;
    assert!(text.contains(r#""name":"metadata.version","featureLevel":27"#), "{text}");
    for kind in ["REGISTER_BROKER", "PARTITION", "CONFIG", "PRODUCER_IDS", "NO_OP"] {
        assert!(text.contains(&format!(r#""type":"{kind}_RECORD""#)), "no {kind} in {text}");
    }
    for topic in TOPICS {
        let record = format!(r#""type":"TOPIC_RECORD","version":0,"data":{{"name":"{topic}""#);
        assert!(text.contains(&record), "no {topic} in {text}");
    }
    Ok(())
}

/// The tool exits 0 whatever it finds, so this looks for its complaints.
pub async fn dump(files: &[PathBuf], flags: &[&str]) -> Result<String> {
    ensure!(!files.is_empty(), "there is no file to dump");
    let files: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
    let tool = Java::tool("DumpLogSegments").args(["--files", &files.join(",")]).args(flags);
    let output = tool.run().await?.success()?;
    let complaints =
        ["isvalid: false", "invalid bytes", "Error", "Unknown", "Mismatch", "Ignoring"];
    let is_complaint = |line: &&str| complaints.iter().any(|complaint| line.contains(complaint));
    // Compaction leaves gaps, on which the tool remarks.
    let is_gap = |line: &&str| line.contains("Non-consecutive") || line.contains("is followed by");
    let mut found: Vec<_> = output.stdout.lines().filter(is_complaint).collect();
    found.extend(output.stderr.lines().filter(|line| !is_gap(line)));
    ensure!(found.is_empty(), "DumpLogSegments {flags:?} complains:\n{}", found.join("\n"));
    Ok(output.stdout)
}

fn count(text: &str, part: &str) -> usize {
    text.matches(part).count()
}
