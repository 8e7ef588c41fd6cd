//! The frame, message and field decoders. An input is a byte for the API, a byte for the version,
//! and a frame, which is read both as a request and as a response.

use bytes::Bytes;
use ferry_wire::fields::{Field, Reader, Writer};
use ferry_wire::forwarding::{ForwardMirrorRequest, PromoteMirrorRequest};
use ferry_wire::frame::{
    RequestPrefix, decode_request, decode_response, encode_request, encode_response,
};
use ferry_wire::mirror::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

struct Api {
    decode: fn(&Bytes, u8),
    frames: fn() -> Vec<(u8, Bytes)>,
}

macro_rules! apis {
    ($($request:ty),* $(,)?) => {
        &[$(Api { decode: decode::<$request>, frames: frames::<$request> }),*]
    };
}

const APIS: &[Api] = apis![
    AddPartitionsToTxnRequest,
    ApiVersionsRequest,
    ConsumerGroupHeartbeatRequest,
    CreateTopicsRequest,
    DeleteRecordsRequest,
    DescribeConfigsRequest,
    DescribeGroupsRequest,
    DescribeTopicPartitionsRequest,
    FetchRequest,
    FindCoordinatorRequest,
    IncrementalAlterConfigsRequest,
    InitProducerIdRequest,
    JoinGroupRequest,
    ListOffsetsRequest,
    MetadataRequest,
    OffsetCommitRequest,
    OffsetFetchRequest,
    OffsetForLeaderEpochRequest,
    ProduceRequest,
    SyncGroupRequest,
    TxnOffsetCommitRequest,
    WriteTxnMarkersRequest,
    CreateMirrorRequest,
    DescribeMirrorsRequest,
    RestartMirrorRequest,
    StartMirrorRequest,
    StopMirrorRequest,
    ForwardMirrorRequest,
    PromoteMirrorRequest,
];

pub fn run(data: &[u8]) {
    let [api, version, frame @ ..] = data else { return };
    let _ = RequestPrefix::peek(frame);
    (APIS[usize::from(*api) % APIS.len()].decode)(&Bytes::copy_from_slice(frame), *version);
    for flexible in [false, true] {
        round_trip::<Vec<Option<String>>>(frame, flexible);
        round_trip::<Option<Vec<Vec<Option<Bytes>>>>>(frame, flexible);
        let _ = Reader::new(frame, flexible).tags(|_, field| field.get::<Vec<i64>>().map(drop));
    }
}

fn decode<R: Request>(frame: &Bytes, version: u8) {
    let versions = R::VERSIONS.max - R::VERSIONS.min + 1;
    let version = R::VERSIONS.min + i16::from(version) % versions;
    let _ = decode_request::<R>(frame.clone(), version);
    let _ = decode_response::<R>(frame.clone(), version);
}

fn round_trip<T: Field + PartialEq>(bytes: &[u8], flexible: bool) {
    if let Ok(value) = Reader::new(bytes, flexible).get::<T>() {
        let written = Writer::new(flexible).put(&value).take();
        assert!(Reader::new(&written, flexible).get::<T>() == Ok(value));
    }
}

fn frames<R: Request<Response: Default> + Default>() -> Vec<(u8, Bytes)> {
    let mut frames = Vec::new();
    for (index, version) in (0..).zip(R::VERSIONS.min..=R::VERSIONS.max) {
        let request = encode_request(&R::default(), version, 1, "fuzz");
        let response = encode_response(&R::Response::default(), version, 1);
        frames.extend([request, response].into_iter().flatten().map(|frame| (index, frame)));
    }
    frames
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (index, api) in (0..).zip(APIS) {
        // Without the length, and with room for the elements that a mutation may declare.
        let seed =
            |(version, frame): (u8, Bytes)| [&[index, version], &frame[4..], &[1; 40]].concat();
        seeds.extend((api.frames)().into_iter().map(seed));
    }
    seeds
}
