//! The two read calls of ZooKeeper's protocol, without TLS or SASL. Nothing here can write.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::failure::{Failure, Result};

const TIMEOUT: Duration = Duration::from_secs(10);
/// ZooKeeper's own limit is 1 MiB unless raised.
const MAX_REPLY_BYTES: u32 = 64 << 20;
const GET_DATA: i32 = 4;
const GET_CHILDREN: i32 = 8;
const NO_NODE: i32 = -101;
const NO_AUTH: i32 = -102;

pub struct Session {
    stream: TcpStream,
    server: String,
    root: String,
}

impl Session {
    /// `address` is as in `zookeeper.connect`.
    pub async fn open(address: &str) -> Result<Self> {
        let (servers, root) = address.split_at(address.find('/').unwrap_or(address.len()));
        let mut failure = Failure::unfinished("ZooKeeper has no address");
        for server in servers.split(',') {
            match within_time(greet(server)).await {
                Ok(stream) => return Ok(Self { stream, server: server.into(), root: root.into() }),
                Err(error) => failure = cannot_read(server, &error),
            }
        }
        Err(failure)
    }

    /// Empty if there is no such node.
    pub async fn data(&mut self, path: &str) -> Result<Vec<u8>> {
        let Some(reply) = self.call(GET_DATA, path).await? else { return Ok(Vec::new()) };
        Ok(buffer(&mut &reply[..]).ok_or_else(|| self.garbled())?.to_vec())
    }

    /// Empty if there is no such node.
    pub async fn children(&mut self, path: &str) -> Result<Vec<String>> {
        let Some(reply) = self.call(GET_CHILDREN, path).await? else { return Ok(Vec::new()) };
        let rest = &mut &reply[..];
        let names = int(rest).and_then(|count| {
            (0..count).map(|_| Some(String::from_utf8_lossy(buffer(rest)?).into_owned())).collect()
        });
        names.ok_or_else(|| self.garbled())
    }

    async fn call(&mut self, operation: i32, path: &str) -> Result<Option<Vec<u8>>> {
        let path = format!("{}{path}", self.root);
        // The call's number, what it asks, the path, and "set no watch".
        let mut request = [1, operation, path.len() as i32].map(i32::to_be_bytes).concat();
        request.extend(path.bytes().chain([0]));
        let reply = within_time(exchange(&mut self.stream, &request)).await;
        let reply = reply.map_err(|error| cannot_read(&self.server, &error).passing(true))?;
        // After the call's number and the transaction's id.
        let mut rest = reply.get(12..).unwrap_or_default();
        match int(&mut rest).ok_or_else(|| self.garbled())? {
            0 => Ok(Some(rest.to_vec())),
            NO_NODE => Ok(None),
            NO_AUTH => Err(Failure::found(format!("ZooKeeper does not let everyone read {path}"))
                .remedy("migrate cannot log in to ZooKeeper. Grant `world:anyone:r` for the run.")),
            code => Err(Failure::unfinished(format!("ZooKeeper refuses {path} with error {code}"))),
        }
    }

    fn garbled(&self) -> Failure {
        cannot_read(&self.server, &not_zookeeper())
    }
}

async fn greet(server: &str) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(server).await?;
    stream.set_nodelay(true)?;
    // Version, last transaction seen, time-out, session id and a password of 16 bytes.
    let fields = [0, 0, 0, 3 * TIMEOUT.as_millis() as i32, 0, 0, 16, 0, 0, 0, 0];
    // The last byte refuses a server that is cut off from its quorum.
    exchange(&mut stream, &[fields.map(i32::to_be_bytes).as_flattened(), &[0]].concat()).await?;
    Ok(stream)
}

async fn exchange(stream: &mut TcpStream, request: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(&[&(request.len() as u32).to_be_bytes(), request].concat()).await?;
    let length = stream.read_u32().await?;
    if length > MAX_REPLY_BYTES {
        return Err(not_zookeeper());
    }
    let mut reply = vec![0; length as usize];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}

async fn within_time<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(TIMEOUT, work).await?
}

fn int(rest: &mut &[u8]) -> Option<i32> {
    Some(i32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?))
}

fn buffer<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(int(rest)?).unwrap_or(0);
    rest.split_off(..length)
}

fn not_zookeeper() -> io::Error {
    io::Error::other("its answer is not ZooKeeper's")
}

fn cannot_read(server: &str, error: &io::Error) -> Failure {
    Failure::unfinished(format!("cannot read ZooKeeper at {server}: {error}"))
        .remedy("Check `source.zookeeper`. It must be a client port without TLS.")
}
