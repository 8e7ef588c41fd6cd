//! Peers that stop in the middle of a request or of a reply.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ferry_client::CommittedOffset;
use ferry_wire::frame::decode_response;
use ferry_wire::{Offset, TopicPartition, text, topic_name};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{FetchRequest, GroupId, OffsetFetchRequest};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::{TlsConnector, rustls};

use super::send;
use crate::log_offsets::delete_records;
use crate::process::Process;
use crate::support::*;

const MIB: usize = 1 << 20;
const READERS: usize = 30;
const METRICS: &str = "metrics.listener=127.0.0.1:0";

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// The kernel takes little of what this does not read.
async fn narrow_connection(address: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(128 * 1024).unwrap();
    socket.connect(address.parse().unwrap()).await.unwrap()
}

async fn read_rest(stream: &mut (impl AsyncRead + Unpin), length: i32) -> std::io::Result<Bytes> {
    let mut frame = vec![0; length as usize];
    stream.read_exact(&mut frame).await.map(|_| frame.into())
}

fn fetch_all(topic: &str, partitions: i32) -> FetchRequest {
    let mut request = fetch_request(topic, &Vec::from_iter((0..partitions).map(|it| (it, 0))));
    request.topics[0].partitions.iter_mut().for_each(|it| it.partition_max_bytes = 50 << 20);
    request.with_max_bytes(50 << 20)
}

#[tokio::test]
async fn stalled_fetches_hold_no_records_in_memory_at_any_version_or_under_tls() {
    let (data, port) = (tempfile::tempdir().unwrap(), reserve_port());
    let secure = port.local_addr().unwrap().to_string();
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let settings = [
        &*format!("listeners=PLAINTEXT://127.0.0.1:0,SSL://{secure}"),
        &format!("ssl.keystore.key={}{}", own.signing_key.serialize_pem(), own.cert.pem()),
    ];
    let mut roots = rustls::RootCertStore::empty();
    roots.add(own.cert.der().clone()).unwrap();
    #[allow(deprecated, reason = "it is the provider that the broker has")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let tls = tls.unwrap().with_root_certificates(roots).with_no_client_auth();
    let tls = TlsConnector::from(Arc::new(tls));
    let broker = Process::start(data.path(), "", &settings).await;
    let client = &broker.client;

    // Slices too small for `sendfile` take another way out.
    for (topic, partitions, batches, size) in
        [("large", 1, 50, 1_000_000), ("small", 600, 1, 16_000)]
    {
        client.create_topic(topic, partitions, &[]).await;
        let mut written = Vec::new();
        for place in 0..partitions * batches {
            written.push(format!("{place:08}").repeat(size / 8));
            client.write(topic, place / batches, &[written.last().unwrap()]).await;
        }
        for (version, is_secure) in [(8, false), (10, false), (12, false), (8, true), (12, true)] {
            let (before, mut stalled) = (broker.memory().await, Vec::new());
            for _ in 0..READERS {
                let mut stream: Box<dyn Stream> = if is_secure {
                    let (name, stream) = ("127.0.0.1".try_into(), narrow_connection(&secure).await);
                    Box::new(tls.connect(name.unwrap(), stream).await.unwrap())
                } else {
                    Box::new(narrow_connection(&client.address).await)
                };
                send(&mut stream, &fetch_all(topic, partitions), version).await;
                stalled.push((stream.read_i32().await.unwrap(), stream));
            }
            let grown = broker.memory().await.saturating_sub(before);
            let case = format!("{topic} slices, version {version}, TLS {is_secure}");
            eprintln!("MEASURED {case}: {before} + {grown}");
            assert!(grown < 64, "{case}: {grown} MiB more");

            let (length, stream) = &mut stalled[0];
            let frame = read_rest(stream, *length).await.unwrap();
            let (_, response) = decode_response::<FetchRequest>(frame, version).unwrap();
            let found = response.responses[0].partitions.iter();
            let read = Vec::from_iter(found.flat_map(|it| values(it.records.as_ref().unwrap())));
            assert!(read == written, "{case}");
        }
    }
}

#[tokio::test]
async fn large_replies_share_the_budget_and_those_who_read_get_theirs() {
    let data = tempfile::tempdir().unwrap();
    let settings = [METRICS, "queued.max.request.bytes=67108864", "offsets.topic.num.partitions=1"];
    let broker = Process::start(data.path(), "", &settings).await;
    let client = &broker.client;
    client.create_topic("t", 1, &[]).await;
    let offset =
        CommittedOffset { offset: Offset(1), metadata: "x".repeat(4000), ..Default::default() };
    let offsets = BTreeMap::from([(TopicPartition::new("t", 0), offset)]);
    client.cluster.commit_offsets("g", &offsets).await.unwrap();
    let topic = OffsetFetchRequestTopic::default().with_name(topic_name("t"));
    let topics = vec![topic.with_partition_indexes(vec![0; 3000])];
    let request =
        OffsetFetchRequest::default().with_group_id(GroupId(text("g"))).with_topics(Some(topics));

    // Each would pin several replies of 12 MB.
    let mut stalled = Vec::new();
    for _ in 0..12 {
        let mut stream = narrow_connection(&client.address).await;
        for _ in 0..10 {
            send(&mut stream, &request, 7).await;
        }
        stalled.push(stream);
    }
    let mut most = 0;
    eventually("the budget makes stalled readers go", async || {
        most = most.max(broker.metric("ferry_network_memory_bytes").await);
        (broker.metric("ferry_stalled_connections_total").await > 0).then_some(())
    })
    .await;
    assert!((32 * MIB..=(64 + 12) * MIB).contains(&most), "{most}");
    assert_eq!(client.send(&request, 7).await.topics[0].partitions.len(), 3000);
    client.write("t", 0, &[&"x".repeat(900_000)]).await;
    drop(stalled);
    eventually("all is given back", async || {
        (broker.metric("ferry_network_memory_bytes").await == 0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn senders_that_stall_give_their_memory_up() {
    let data = tempfile::tempdir().unwrap();
    let broker =
        Process::start(data.path(), "", &[METRICS, "queued.max.request.bytes=8388608"]).await;
    broker.client.create_topic("t", 1, &[]).await;
    let mut stalled = Vec::new();
    for _ in 0..10 {
        let mut stream = TcpStream::connect(&broker.client.address).await.unwrap();
        stream.write_i32(100_000_000).await.unwrap();
        stream.write_all(&[0; 70_000]).await.unwrap();
        stalled.push(stream);
    }
    eventually("the budget has been used up", async || {
        let waiters = broker.metric("ferry_network_memory_waiters").await;
        (waiters + broker.metric("ferry_stalled_connections_total").await > 0).then_some(())
    })
    .await;
    // The client gives up after 30 s, which is as long as a stall may last when nobody waits.
    broker.client.write("t", 0, &[&"x".repeat(900_000)]).await;
    assert!(broker.metric("ferry_stalled_connections_total").await > 0);
}

#[tokio::test]
async fn a_stalled_reader_does_not_keep_a_deleted_segment() {
    let settings = [
        ("connections.max.idle.ms", "5000"),
        ("log.initial.task.delay.ms", "0"),
        ("log.retention.check.interval.ms", "50"),
    ];
    let node = TestNode::with(&settings).await;
    node.create_topic("t", 1, &[]).await;
    for _ in 0..20 {
        node.write("t", 0, &[&"x".repeat(1_000_000)]).await;
    }
    let mut stream = narrow_connection(&node.address).await;
    send(&mut stream, &fetch_all("t", 1), 12).await;
    let length = stream.read_i32().await.unwrap();
    assert_eq!(delete_records(&node, "t", 20, 0).await, (0, 20));
    eventually("the space is free", async || {
        let files = std::fs::read_dir(node.data.path().join("t-0")).unwrap();
        let sizes = files.map(|file| Some(file.ok()?.metadata().ok()?.len()));
        (sizes.sum::<Option<u64>>()? < MIB as u64).then_some(())
    })
    .await;
    assert!(read_rest(&mut stream, length).await.is_err());
}
