//! Proxies between a cluster's nodes, so that a test can cut the link between any two.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Port;

/// A frame's length, and its header up to the length of the client id.
const BEFORE_CLIENT_ID: usize = 14;

/// Pairs of a sender and a receiver, by node id.
type Cuts = BTreeSet<(usize, usize)>;

/// A cut link holds its bytes back, as a network does, and delivers them late once it is mended.
#[derive(Debug, Default)]
pub struct Links {
    cuts: watch::Sender<Cuts>,
    ports: Vec<Port>,
    proxies: JoinSet<()>,
}

impl Links {
    /// Returns the address that now leads to `node`'s listener at `target`.
    pub(crate) async fn stand_before(&mut self, node: usize, target: String) -> Result<String> {
        let port = Port::claim()?;
        let (address, cuts) = (port.address(), self.cuts.subscribe());
        let listener = TcpListener::bind(&address).await?;
        self.ports.push(port);
        self.proxies.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((caller, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(relay(caller, node, target.clone(), cuts.clone()));
            }
        });
        Ok(address)
    }

    pub fn cut(&self, one: usize, other: usize) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    /// Holds back `from`'s requests to `to`, and its replies. It still hears all that `to` sends.
    pub fn cut_one_way(&self, from: usize, to: usize) {
        self.cuts.send_modify(|cuts| _ = cuts.insert((from, to)));
    }

    pub fn mend_all(&self) {
        self.cuts.send_modify(Cuts::clear);
    }
}

async fn relay(
    mut caller: TcpStream,
    node: usize,
    target: String,
    cuts: watch::Receiver<Cuts>,
) -> Result<()> {
    let mut callee = TcpStream::connect(target).await?;
    caller.set_nodelay(true)?;
    callee.set_nodelay(true)?;
    let (head, from) = identify(&mut caller).await?;
    cuts.clone().wait_for(|cuts| !cuts.contains(&(from, node))).await?;
    callee.write_all(&head).await?;
    let ((requests, to_caller), (responses, to_callee)) = (caller.split(), callee.split());
    tokio::select! {
        ended = pass(requests, to_callee, (from, node), cuts.clone()) => ended,
        ended = pass(responses, to_caller, (node, from), cuts) => ended,
    }
}

/// A node's client id ends in its node id. Returns that, after the bytes that were read for it.
async fn identify(caller: &mut TcpStream) -> Result<(Vec<u8>, usize)> {
    let mut head = vec![0; BEFORE_CLIENT_ID];
    caller.read_exact(&mut head).await?;
    let length = u16::from_be_bytes([head[BEFORE_CLIENT_ID - 2], head[BEFORE_CLIENT_ID - 1]]);
    head.resize(BEFORE_CLIENT_ID + usize::from(length), 0);
    caller.read_exact(&mut head[BEFORE_CLIENT_ID..]).await?;
    let client_id = String::from_utf8_lossy(&head[BEFORE_CLIENT_ID..]);
    let id = client_id.rsplit('-').next().and_then(|id| id.parse().ok());
    let id = id.with_context(|| format!("{client_id} is not a node"))?;
    Ok((head, id))
}

async fn pass(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    link: (usize, usize),
    mut cuts: watch::Receiver<Cuts>,
) -> Result<()> {
    let mut chunk = vec![0; 64 * 1024];
    loop {
        let length = from.read(&mut chunk).await?;
        cuts.wait_for(|cuts| !cuts.contains(&link)).await?;
        if length == 0 {
            return Ok(());
        }
        to.write_all(&chunk[..length]).await?;
    }
}
