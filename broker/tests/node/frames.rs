//! What a connection does with bytes that are not a good request, and its limits.

use std::time::Duration;

use ferry_wire::frame::{decode_response, encode_request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, ProduceRequest};
use rand::{Rng, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::support::*;

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as i32).to_be_bytes(), body].concat()
}

fn request(key: i16, version: i16, body: &[u8]) -> Vec<u8> {
    framed(
        &[&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 7, 0xff, 0xff], body].concat(),
    )
}

async fn send(address: &str, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    // The broker may close before it has read everything.
    let _ = stream.write_all(bytes).await;
    stream
}

/// The next response, or `None` if the broker closed the connection.
async fn answer(stream: &mut TcpStream, patience: Duration) -> Option<bytes::Bytes> {
    let mut frame = vec![0; timeout(patience, stream.read_i32()).await.unwrap().ok()? as usize];
    stream.read_exact(&mut frame).await.unwrap();
    Some(frame.into())
}

#[tokio::test]
async fn a_bad_frame_costs_only_its_connection() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    let cases = [
        ("a negative length", vec![0xff; 4]),
        ("an oversized length", 104_857_601i32.to_be_bytes().to_vec()),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
        ("an empty frame", framed(b"")),
        ("one byte", framed(b"\0")),
        ("an unknown API", request(9999, 0, b"")),
        ("Produce v2", request(0, 2, &[0; 10])),
        ("two billion topics", request(3, 1, b"\x7f\xff\xff\xff")),
        ("four billion topics", request(3, 9, b"\0\xff\xff\xff\xff\x0f")),
        ("a missing body", request(1, 4, b"")),
    ];
    for (offset, (name, bytes)) in (0..).zip(cases) {
        assert_eq!(answer(&mut send(&node.address, &bytes).await, PATIENCE).await, None, "{name}");
        assert_eq!(node.write("t", 0, &["still served"]).await, offset, "{name}");
    }
}

#[tokio::test]
async fn lengths_with_nothing_behind_them_hold_up_nobody() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    let mut silent = Vec::new();
    for _ in 0..10 {
        silent.push(send(&node.address, &100_000_000i32.to_be_bytes()).await);
    }
    assert_eq!(node.write("t", 0, &[&"x".repeat(500_000)]).await, 0);
}

#[tokio::test]
async fn noise_in_any_api_leaves_the_node_serving() {
    let node = TestNode::start().await;
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    for api in node.send(&ApiVersionsRequest::default(), 0).await.api_keys {
        for version in api.min_version..=api.max_version {
            // Small numbers make lengths that fit, so that some of the noise reaches a handler.
            let body: Vec<u8> =
                (0..96).map(|_| [0, 0, 0, 1, 1, 2, 0xff][random.random_range(0..7)]).collect();
            let mut stream = send(&node.address, &request(api.api_key, version, &body)).await;
            stream.shutdown().await.unwrap();
        }
    }
    node.create_topic("t", 1, &[]).await;
    assert_eq!(node.write("t", 0, &["a"]).await, 0);
    assert_eq!(node.restart().await.read("t", 0, 0).await, ["a"]);
}

#[tokio::test]
async fn a_newer_client_is_told_which_versions_to_try() {
    let node = TestNode::start().await;
    let frame =
        answer(&mut send(&node.address, &request(18, 99, b"?")).await, PATIENCE).await.unwrap();
    let (correlation_id, response) = decode_response::<ApiVersionsRequest>(frame, 0).unwrap();
    assert_eq!(
        (correlation_id, response.error_code),
        (7, ResponseError::UnsupportedVersion.code())
    );
    assert_eq!((response.api_keys[0].api_key, response.api_keys[0].max_version), (18, 4));
}

#[tokio::test]
async fn pipelined_writes_keep_their_order_and_acks_0_gets_no_answer() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    let write = |id: i32, topic, acks| {
        encode_request(&produce_request(topic, 0, batch(&["v"])).with_acks(acks), 9, id, "test")
            .unwrap()
    };
    let requests: Vec<_> = (0..60).map(|id| write(id, "t", [0, 1, -1][id as usize % 3])).collect();
    let mut stream = send(&node.address, &requests.concat()).await;
    for id in (0..60).filter(|id| id % 3 != 0) {
        let (answered, response) =
            decode_response::<ProduceRequest>(answer(&mut stream, PATIENCE).await.unwrap(), 9)
                .unwrap();
        assert_eq!(
            (answered, response.responses[0].partition_responses[0].base_offset),
            (id, id.into())
        );
    }
    // Closing is the only way to tell such a producer to refresh its metadata.
    stream.write_all(&write(60, "missing", 0)).await.unwrap();
    assert_eq!(answer(&mut stream, PATIENCE).await, None);
}

#[tokio::test]
async fn idle_connections_are_closed() {
    let data = tempfile::tempdir().unwrap();
    let config = ferry_broker::BrokerConfig::standalone(&data, [("connections.max.idle.ms", "50")]);
    let broker = ferry_broker::Broker::start(config.unwrap()).await.unwrap();
    assert_eq!(answer(&mut send(broker.bootstrap_servers(), b"").await, PATIENCE).await, None);
}

#[tokio::test]
async fn connections_past_the_limit_are_refused_until_one_closes() {
    let node = TestNode::with(&[("max.connections.per.ip", "2")]).await;
    let served = async || {
        let mut stream = send(&node.address, &request(18, 0, b"")).await;
        answer(&mut stream, PATIENCE).await.map(|_| stream)
    };
    let second = served().await.unwrap();
    assert!(served().await.is_none());
    drop(second);
    eventually("the seat is free again", served).await;
}

#[tokio::test]
async fn an_address_may_have_a_limit_of_its_own_and_zero_keeps_even_a_broker_out() {
    let limits =
        [("max.connections.per.ip", "0"), ("max.connections.per.ip.overrides", "127.0.0.1:9")];
    let node = TestNode::with(&limits).await;
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 2], 0).into()).unwrap();
    let mut stranger = socket.connect(node.address.parse().unwrap()).await.unwrap();
    assert_eq!(answer(&mut stranger, PATIENCE).await, None);
    assert!(answer(&mut send(&node.address, &request(18, 0, b"")).await, PATIENCE).await.is_some());
}
