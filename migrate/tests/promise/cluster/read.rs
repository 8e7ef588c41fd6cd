//! Reads all that a cluster holds.

use ferry_client::{ClientError, Cluster, ConfigResource, ConfigSource, Isolation, OffsetSpec};
use ferry_wire::batch::{DECOMPRESSION_CEILING, batches};
use ferry_wire::security::AclFilter;
use ferry_wire::{Offset, TopicPartition};

use crate::contents::{Contents, Key, record_text};

type Result<T> = std::result::Result<T, ClientError>;

/// An override with its default's value is as good as none.
/// These are the keys that the test sets, or that a rollback gives to a new topic.
const DEFAULTS: [(&str, &str); 8] = [
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("max.message.bytes", "1048588"),
    ("message.timestamp.type", "CreateTime"),
    ("min.compaction.lag.ms", "0"),
    ("retention.bytes", "-1"),
    ("retention.ms", "604800000"),
    ("segment.bytes", "1073741824"),
];

pub async fn read(client: &Cluster, has_authorizer: bool) -> Result<Contents> {
    let (mut contents, metadata) = (Contents::default(), client.metadata().await?);
    for topic in metadata.topics.keys().filter(|topic| !topic.starts_with("__")) {
        contents.set(Key::Topic(topic.clone()), "");
        let places = metadata.partitions_of(topic);
        for (place, start) in client.list_offsets(&places, OffsetSpec::Earliest).await.all()? {
            contents.set(Key::Partition(place.clone()), start);
            records(client, &place, start, &mut contents).await?;
        }
        let configs =
            client.describe_configs(&[ConfigResource::Topic(topic.clone())]).await.all()?;
        for (key, entry) in configs.into_values().flatten() {
            let is_default = DEFAULTS.contains(&(&key, entry.value.as_deref().unwrap_or_default()));
            if entry.source == ConfigSource::Topic && !is_default && !key.starts_with("mirror.") {
                contents.put(Key::Config(topic.clone(), key), entry.value);
            }
        }
    }
    let groups = Vec::from_iter(client.list_groups().await?);
    for (group, offsets) in client.committed_offsets(&groups).await.all()? {
        for (place, committed) in offsets {
            contents.set(Key::Position(group.clone(), place), committed.offset);
        }
    }
    if has_authorizer {
        for acl in client.describe_acls(&AclFilter::ALL).await? {
            contents.set(Key::Acl(acl), "");
        }
    }
    for (entity, quotas) in client.describe_quotas().await? {
        for (key, limit) in quotas {
            contents.set(Key::Quota(entity.clone(), key), limit);
        }
    }
    for user in client.describe_scram_users().await?.into_keys() {
        contents.set(Key::User(user), "");
    }
    Ok(contents)
}

async fn records(
    client: &Cluster,
    place: &TopicPartition,
    start: Offset,
    contents: &mut Contents,
) -> Result<()> {
    let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or(b"null")).to_string();
    let mut next = start;
    loop {
        let fetched = client.fetch(place, next, 1 << 20, Isolation::ReadUncommitted).await?;
        if next >= fetched.high_watermark {
            return Ok(());
        }
        assert!(!fetched.records.is_empty(), "{place} has nothing at {next}");
        for batch in batches(&fetched.records).map(std::result::Result::unwrap) {
            let records = batch.records(DECOMPRESSION_CEILING).unwrap();
            let records = records.iter().map(std::result::Result::unwrap);
            for record in records.filter(|record| record.offset >= start) {
                let value = record_text(&text(record.key), &text(record.value), record.timestamp);
                contents.set(Key::Record(place.clone(), record.offset.0), value);
            }
            next = batch.next_offset();
        }
    }
}
