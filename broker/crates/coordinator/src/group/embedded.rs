//! The subscriptions and assignments that classic consumers wrap in opaque bytes.

use bytes::Bytes;
use ferry_wire::WireError;
use ferry_wire::fields::{Reader, Writer};

/// The protocol type of groups whose bytes have these formats.
pub(super) const CONSUMER: &str = "consumer";
const NEWEST_VERSION: i16 = 3;

pub(super) type NamedPartitions = Vec<(String, Vec<i32>)>;

#[derive(Debug)]
pub(super) struct Subscription {
    pub version: i16,
    pub topics: Vec<String>,
    pub owned: NamedPartitions,
    pub rack: Option<String>,
}

impl Subscription {
    /// Versions only ever add fields at the end, so a newer one reads as the newest known.
    pub fn decode(bytes: &[u8]) -> Result<Self, WireError> {
        let mut input = Reader::new(bytes, false);
        let version = input.get::<i16>()?.clamp(0, NEWEST_VERSION);
        let topics = input.get()?;
        input.nullable_bytes()?;
        let owned = if version >= 1 { read_partitions(&mut input)? } else { Vec::new() };
        let _generation = input.get_if(version >= 2, -1i32)?;
        Ok(Self { version, topics, owned, rack: input.get_if(version >= 3, None)? })
    }

    /// Reads no further than it must, so that a client's quirks in later fields do not matter.
    pub fn decode_topics(bytes: &[u8]) -> Result<Vec<String>, WireError> {
        let mut input = Reader::new(bytes, false);
        input.get::<i16>()?;
        input.get()
    }
}

/// The topics in what a member sent to join. It is empty if the member is no consumer.
pub fn subscribed_topics(protocol_type: &str, metadata: &[u8]) -> Vec<String> {
    let topics = Subscription::decode_topics(metadata).ok();
    topics.filter(|_| protocol_type == CONSUMER).unwrap_or_default()
}

#[derive(Debug, Default)]
pub(super) struct Assignment {
    pub partitions: NamedPartitions,
    /// It is set when a custom assignor sent data of its own along.
    pub has_user_data: bool,
}

impl Assignment {
    pub fn decode(bytes: &[u8]) -> Result<Self, WireError> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let mut input = Reader::new(bytes, false);
        input.get::<i16>()?;
        let partitions = read_partitions(&mut input)?;
        let has_user_data = input.nullable_bytes()?.is_some_and(|data| !data.is_empty());
        Ok(Self { partitions, has_user_data })
    }

    pub fn encode(version: i16, partitions: &NamedPartitions) -> Bytes {
        Writer::new(false)
            .put(&version)
            .array(partitions, |out, (topic, partitions)| {
                out.put(topic).put(partitions);
            })
            .nullable_bytes(None)
            .take()
    }
}

fn read_partitions(input: &mut Reader<'_>) -> Result<NamedPartitions, WireError> {
    input.array(|input| Ok((input.get()?, input.get()?)))
}
