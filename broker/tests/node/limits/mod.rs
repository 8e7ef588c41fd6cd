//! What idle, stalled and greedy connections can take from others.

mod descriptors;
mod memory;

use ferry_wire::frame::encode_request;
use kafka_protocol::protocol::Request;
use tokio::io::{AsyncWrite, AsyncWriteExt};

async fn send<R: Request>(stream: &mut (impl AsyncWrite + Unpin), request: &R, version: i16) {
    stream.write_all(&encode_request(request, version, 1, "test").unwrap()).await.unwrap();
    stream.flush().await.unwrap();
}
