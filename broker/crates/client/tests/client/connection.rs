use std::time::{Duration, Instant};

use bytes::Bytes;
use ferry_client::{ClientConfig, ClientError, Connection};
use ferry_wire::{text, wire_api, wire_struct};
use futures::future::join_all;
use kafka_protocol::messages::{
    DescribeProducersRequest, ListGroupsRequest, ListGroupsResponse, MetadataRequest,
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::join;
use tokio::net::TcpListener;

use crate::mock::{Broker, KAFKA_2_1, KAFKA_4};

wire_struct! {
    struct Echo { bytes: Bytes }
    struct Echoed { bytes: Bytes }
}
wire_api!(12790, Echo => Echoed);

async fn echo(connection: &Connection, bytes: impl Into<Bytes>) -> Result<Bytes, ClientError> {
    Ok(connection.send(&Echo { bytes: bytes.into() }).await?.bytes)
}

async fn serve_echoes(broker: &Broker, count: usize) {
    let mut calls = Vec::new();
    for _ in 0..count {
        calls.push(broker.expect::<Echo>().await);
    }
    for call in calls {
        let bytes = call.request.bytes.clone();
        call.reply(&Echoed { bytes }).await;
    }
}

#[tokio::test]
async fn versions_are_agreed_with_old_and_new_brokers() {
    let old = Broker::start(KAFKA_2_1).await.connect().await;
    assert_eq!(old.version_of::<MetadataRequest>(), Ok(7));
    let missing = old.version_of::<DescribeProducersRequest>().unwrap_err().to_string();
    assert!(missing.starts_with(&format!("{} does not support DescribeProducers", old.address())));
    assert!(old.version_of::<Echo>().unwrap_err().to_string().contains("Ferry broker"));

    let new = Broker::start(KAFKA_4).await.connect().await;
    assert_eq!(new.version_of::<MetadataRequest>(), Ok(13));
    assert_eq!(new.version_up_to::<MetadataRequest>(9), Ok(9));
    assert_eq!(new.version_of::<kafka_protocol::messages::ListOffsetsRequest>(), Ok(10));
}

#[tokio::test]
async fn requests_travel_together_and_each_gets_its_own_reply() {
    let broker = Broker::start(KAFKA_4).await;
    let connection = broker.connect().await;
    let payloads: Vec<Bytes> = (0..20).map(|n| vec![n; usize::from(n) * 50_000].into()).collect();
    let sent = join_all(payloads.iter().map(|bytes| echo(&connection, bytes.clone())));
    let (replies, ()) = join!(sent, serve_echoes(&broker, payloads.len()));
    assert!(replies.into_iter().map(Result::unwrap).eq(payloads));
}

#[tokio::test]
async fn a_cancelled_call_leaves_the_connection_sound() {
    let broker = Broker::start(KAFKA_4).await;
    let connection = broker.connect().await;
    let abandoned = tokio::select! {
        _ = echo(&connection, "first") => panic!("nothing has answered"),
        call = broker.expect::<Echo>() => call,
    };
    abandoned.reply(&Echoed { bytes: "first".into() }).await;
    let (reply, ()) = join!(echo(&connection, "second"), serve_echoes(&broker, 1));
    assert_eq!(reply.unwrap(), "second");
}

#[tokio::test]
async fn silence_fails_every_call_and_closes_the_connection() {
    let broker = Broker::start(KAFKA_4).await;
    let mut config = broker.config();
    config.request_timeout = Duration::from_millis(20);
    let connection = Connection::connect(&broker.address, &config).await.unwrap();
    let (first, second) = join!(echo(&connection, "a"), echo(&connection, "b"));
    let timed_out =
        ClientError::TimedOut { address: broker.address, waited: config.request_timeout };
    assert_eq!([first, second], [Err(timed_out.clone()), Err(timed_out)]);
    assert!(connection.is_closed());
}

#[tokio::test]
async fn a_bad_reply_is_an_error_that_names_the_broker() {
    let replies: [(&[u8], &str); 4] = [
        (b"\x7f\xff\xff\xff", "over the limit"),
        (b"\0\0\0\x04\x7f\0\0\0", "answers another request"),
        (b"\0\0\0\x09\0\0", "closed it"),
        (b"\0\0\0\x06\0\0\0\x01\0\x7f", "malformed"),
    ];
    for (bytes, cause) in replies {
        let broker = Broker::start(KAFKA_4).await;
        let connection = broker.connect().await;
        let (reply, ()) = join!(echo(&connection, "a"), async {
            let call = broker.expect::<Echo>().await;
            call.write(bytes).await;
            call.hang_up().await;
        });
        let error = reply.unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains(&broker.address), "{error}");
    }
}

#[tokio::test]
async fn a_throttle_holds_back_the_next_request() {
    let pause = Duration::from_millis(200);
    for release in [KAFKA_2_1, KAFKA_4] {
        let broker = Broker::start(release).await;
        let connection = broker.connect().await;
        let request = ListGroupsRequest::default();
        let reply = ListGroupsResponse::default().with_throttle_time_ms(pause.as_millis() as i32);
        let before = Instant::now();
        for _ in 0..2 {
            join!(connection.send(&request), broker.answer::<ListGroupsRequest>(&reply)).0.unwrap();
        }
        assert!(before.elapsed() >= pause);
    }
}

#[tokio::test]
async fn a_request_that_its_version_cannot_hold_costs_only_itself() {
    let connection = Broker::start(KAFKA_2_1).await.connect().await;
    let request = ListGroupsRequest::default().with_states_filter(vec![text("Stable")]);
    assert!(matches!(connection.send(&request).await, Err(ClientError::Protocol { .. })));
    assert!(!connection.is_closed());
}

#[tokio::test]
async fn another_kind_of_server_is_recognised() {
    let tls_alert: &[u8] = b"\x15\x03\x03\x00\x02\x02\x50";
    for greeting in [tls_alert, b"HTTP/1.1 400 Bad Request\r\n\r\n"] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let config = ClientConfig::new(&address).unwrap();
        let (connected, _socket) = join!(Connection::connect(&address, &config), async {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.read_u8().await.unwrap();
            socket.write_all(greeting).await.unwrap();
            socket
        });
        let error = connected.unwrap_err();
        assert!(
            error.to_string().contains("PLAINTEXT listener") && !error.is_retriable(),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_second_login_that_is_given_up_closes_the_connection() {
    let broker = Broker::start(KAFKA_4).await;
    let login = r#"org.apache.kafka.common.security.plain.PlainLoginModule required username="a" password="b";"#;
    let settings = [
        ("bootstrap.servers", &*broker.address),
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "PLAIN"),
        ("sasl.jaas.config", login),
    ];
    let settings = settings.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let config = ClientConfig::from_properties(&settings).unwrap();
    let admit_briefly = async {
        broker.answer::<SaslHandshakeRequest>(&Default::default()).await;
        let brief = SaslAuthenticateResponse::default().with_session_lifetime_ms(1);
        let call = broker.expect::<SaslAuthenticateRequest>().await;
        // The session is over by the time that the client hears of it.
        tokio::time::sleep(Duration::from_millis(1)).await;
        call.reply(&brief).await;
    };
    let connecting = Connection::connect(&broker.address, &config);
    let connection = join!(connecting, admit_briefly).0.unwrap();

    let request = MetadataRequest::default();
    tokio::select! {
        reply = connection.send(&request) => panic!("nobody answered, yet: {reply:?}"),
        _ = broker.expect::<SaslHandshakeRequest>() => {}
    }
    assert!(connection.is_closed());
}
