//! A link of a fixed speed for each client, however many connections that opens.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};

const CHUNK_BYTES: usize = 64 * 1024;
/// A request's client id follows its API key, version and correlation id.
const CLIENT_ID: usize = 8;

/// Clients are told apart by their `client.id`. Only replies are slowed.
#[derive(Debug, Clone)]
pub struct NarrowLinks {
    bytes_per_second: u64,
    /// When each client's link has carried all that it has been given.
    free_at: Arc<Mutex<HashMap<Vec<u8>, Instant>>>,
}

impl NarrowLinks {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, free_at: Arc::default() }
    }

    /// Ends, closing both sides, when either does.
    pub(crate) async fn relay(self, mut near: TcpStream, far: String) -> Result<()> {
        let mut far = TcpStream::connect(far).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let length = near.read_u32().await?;
        let mut first = vec![0; length as usize];
        near.read_exact(&mut first).await?;
        far.write_all(&[&length.to_be_bytes()[..], &first].concat()).await?;
        let client = client_id(&first).context("a request has no client id")?;

        let ((mut from_near, mut to_near), (mut from_far, mut to_far)) =
            (near.split(), far.split());
        let replies = async {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let length @ 1.. = from_far.read(&mut chunk).await? {
                sleep_until(self.book(client, length)).await;
                to_near.write_all(&chunk[..length]).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = replies => ended,
            ended = tokio::io::copy(&mut from_near, &mut to_far) => Ok(ended.map(drop)?),
        }
    }

    /// Returns when so many more bytes will have arrived.
    fn book(&self, client: &[u8], bytes: usize) -> Instant {
        let mut all = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
        let free_at = all.entry(client.to_vec()).or_insert_with(Instant::now);
        let time = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        *free_at = Instant::now().max(*free_at) + time;
        *free_at
    }
}

fn client_id(request: &[u8]) -> Option<&[u8]> {
    let (length, rest) = request.get(CLIENT_ID..)?.split_first_chunk()?;
    rest.get(..u16::from_be_bytes(*length).into())
}
