//! A mirror logs in with AWS_MSK_IAM, to a door that checks signatures as AWS describes them.

use std::collections::BTreeMap;
use std::fmt::Write;

use bytes::Bytes;
use ferry_wire::frame::{RequestPrefix, decode_request, encode_response};
use ferry_wire::text;
use kafka_protocol::ResponseError::SaslAuthenticationFailed;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::Request;
use ring::{digest, hmac};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::process::Process;
use crate::support::{eventually, fetch_request, values};

const SECRET: &str = "hunter2";

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").unwrap();
        text
    })
}

fn is_signed(payload: &[u8]) -> bool {
    let fields: BTreeMap<String, String> = serde_json::from_slice(payload).unwrap();
    let sha256 = |text: &str| hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref());
    let names = "Action X-Amz-Algorithm X-Amz-Credential X-Amz-Date X-Amz-Expires \
                 X-Amz-Security-Token X-Amz-SignedHeaders";
    let escaped = |name: &str| fields[&name.to_lowercase()].replace('/', "%2F").replace(':', "%3A");
    let query =
        Vec::from_iter(names.split(' ').map(|it| format!("{it}={}", escaped(it)))).join("&");
    let request = format!("GET\n/\n{query}\nhost:127.0.0.1\n\nhost\n{}", sha256(""));
    let time = &fields["x-amz-date"];
    let scope = format!("{}/eu-west-1/kafka-cluster/aws4_request", &time[..8]);
    let signed = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(&request));
    let mac = |key: Vec<u8>, part: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
    };
    let signature = scope.split('/').chain([&*signed]).fold(format!("AWS4{SECRET}").into(), mac);
    assert_eq!([&fields["version"], &fields["action"]], ["2020_10_22", "kafka-cluster:Connect"]);
    fields["x-amz-credential"] == format!("KEY/{scope}")
        && fields["x-amz-signature"] == hex(&signature)
}

async fn read_frame(socket: &mut TcpStream) -> std::io::Result<Bytes> {
    let mut frame = vec![0; socket.read_u32().await? as usize];
    socket.read_exact(&mut frame).await.map(|_| frame.into())
}

/// Answers the login itself, and passes all else on to the node.
async fn guard(mut client: TcpStream, node: String) -> std::io::Result<()> {
    let mut node = TcpStream::connect(node).await?;
    loop {
        let frame = read_frame(&mut client).await?;
        let RequestPrefix { api_key, version, correlation_id } =
            RequestPrefix::peek(&frame).unwrap();
        if api_key == SaslHandshakeRequest::KEY {
            let reply = SaslHandshakeResponse::default().with_mechanisms(vec![text("AWS_MSK_IAM")]);
            client.write_all(&encode_response(&reply, version, correlation_id).unwrap()).await?;
        } else if api_key == SaslAuthenticateRequest::KEY {
            let (_, login) = decode_request::<SaslAuthenticateRequest>(frame, version).unwrap();
            let code =
                if is_signed(&login.auth_bytes) { 0 } else { SaslAuthenticationFailed.code() };
            let answer = Bytes::from(r#"{"version":"2020_10_22","request-id":"1"}"#);
            let reply =
                SaslAuthenticateResponse::default().with_auth_bytes(answer).with_error_code(code);
            client.write_all(&encode_response(&reply, version, correlation_id).unwrap()).await?;
            if code == 0 {
                copy_bidirectional(&mut client, &mut node).await?;
            }
            return Ok(());
        } else {
            assert_eq!(api_key, kafka_protocol::messages::ApiVersionsRequest::KEY);
            node.write_u32(frame.len() as u32).await?;
            node.write_all(&frame).await?;
            let reply = read_frame(&mut node).await?;
            client.write_u32(reply.len() as u32).await?;
            client.write_all(&reply).await?;
        }
    }
}

/// Stands for AWS's token service. It gives the key that the door takes, for the role `mirror` alone.
async fn serve_roles(service: TcpListener) {
    while let Ok((mut client, _)) = service.accept().await {
        let mut request = Vec::new();
        while !String::from_utf8_lossy(&request).contains("RoleSessionName") {
            assert!(client.read_buf(&mut request).await.unwrap() > 0);
        }
        let (status, body) = if String::from_utf8_lossy(&request).contains("role%2Fmirror") {
            let key = format!(
                "<AccessKeyId>KEY</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
                 <SessionToken>token</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
            );
            let result =
                format!("<AssumeRoleResult><Credentials>{key}</Credentials></AssumeRoleResult>");
            (200, format!("<AssumeRoleResponse>{result}</AssumeRoleResponse>"))
        } else {
            (403, "<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>".into())
        };
        let head =
            format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}", body.len());
        client.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
    }
}

#[tokio::test]
async fn a_mirror_signs_with_the_brokers_credentials_if_the_broker_allows_it() {
    let (door, (_port, inner)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), reserve_port());
    let outer = door.local_addr().unwrap().to_string();
    let listeners = format!("PLAINTEXT://127.0.0.1:0,IAM://{inner}");
    let source = TestNode::with(&[
        ("listeners", &listeners),
        ("advertised.listeners", &format!("PLAINTEXT://127.0.0.1:0,IAM://{outer}")),
        (
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,IAM:PLAINTEXT,CONTROLLER:PLAINTEXT",
        ),
    ])
    .await;
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a"]).await;
    tokio::spawn(async move {
        while let Ok((client, _)) = door.accept().await {
            tokio::spawn(guard(client, inner.clone()));
        }
    });
    let (service, folder) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), tempfile::tempdir().unwrap());
    let (roles, profiles) = (service.local_addr().unwrap(), folder.path().join("credentials"));
    tokio::spawn(serve_roles(service));
    let keys =
        format!("aws_access_key_id=KEY\naws_secret_access_key={SECRET}\naws_session_token=token");
    std::fs::write(&profiles, format!("[named]\n{keys}")).unwrap();
    let mut settings = properties(&[
        ("bootstrap.servers", &outer),
        ("topics.include", "t"),
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "AWS_MSK_IAM"),
        (
            "sasl.client.callback.handler.class",
            "software.amazon.msk.auth.iam.IAMClientCallbackHandler",
        ),
    ]);
    let allowed = "mirror.allowed.urls=aws:credentials";
    for (secret, setting, options, refusal) in [
        (SECRET, "num.partitions=1", "", Some("mirror.allowed.urls")),
        ("wrong", allowed, "", Some("AWS identity")),
        (SECRET, allowed, "", None),
        (SECRET, allowed, r#"awsRoleARN="a""#, Some("no option awsRoleARN")),
        ("wrong", allowed, r#"awsProfileName="named""#, None),
        ("wrong", allowed, r#"awsRoleArn="arn:aws:iam::1:role/mirror""#, None),
        (SECRET, allowed, r#"awsRoleArn="arn:aws:iam::1:role/other""#, Some("AccessDenied")),
    ] {
        let line = format!("software.amazon.msk.auth.iam.IAMLoginModule required {options};");
        settings.insert("sasl.jaas.config".into(), line);
        let variables = format!(
            "export AWS_EC2_METADATA_DISABLED=true AWS_REGION=eu-west-1 AWS_ACCESS_KEY_ID=KEY \
             AWS_SECRET_ACCESS_KEY={secret} AWS_SESSION_TOKEN=token AWS_ENDPOINT_URL=http://{roles} \
             AWS_SHARED_CREDENTIALS_FILE={}",
            profiles.display()
        );
        let data = tempfile::tempdir().unwrap();
        let ferry = Process::start(data.path(), &variables, &[setting]).await;
        let created = ferry.client.cluster.create_mirror("m", &settings).await;
        if let Some(words) = refusal {
            let error = created.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
            continue;
        }
        created.unwrap();
        eventually("the record is copied", async || {
            let fetched = ferry.client.send(&fetch_request("t", &[(0, 0)]), 12).await;
            (values(fetched.responses[0].partitions[0].records.as_ref()?) == ["a"]).then_some(())
        })
        .await;
    }
}
