//! A model of a TCP connection over a long distance, for machines that cannot delay packets.

use std::time::Duration;

use anyhow::Result;
use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

const CHUNK_BYTES: usize = 256 * 1024;

/// It has no loss, no slow start and no limit of bandwidth.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LongLink {
    pub round_trip: Duration,
    /// How many bytes a connection may have sent in one direction and not yet seen acknowledged.
    pub window: usize,
}

impl LongLink {
    /// Ends, closing both sides, when either does.
    pub(crate) async fn relay(self, mut near: TcpStream, far: String) -> Result<()> {
        sleep(self.round_trip).await;
        let mut far = TcpStream::connect(far).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        tokio::select! {
            ended = self.carry(from_near, to_far) => ended,
            ended = self.carry(from_far, to_near) => ended,
        }
    }

    async fn carry(self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Result<()> {
        let window = &Semaphore::new(self.window);
        let (send, mut under_way) = mpsc::unbounded_channel::<(Instant, Bytes)>();
        let (acknowledge, mut acknowledgements) = mpsc::unbounded_channel();
        let one_way = self.round_trip / 2;
        let sending = async move {
            loop {
                drop(window.acquire().await?);
                let room = window.available_permits().min(CHUNK_BYTES);
                let mut chunk = BytesMut::with_capacity(room).limit(room);
                match from.read_buf(&mut chunk).await? {
                    0 => return anyhow::Ok(()),
                    length => window.forget_permits(length),
                };
                send.send((Instant::now() + one_way, chunk.into_inner().freeze()))?;
            }
        };
        let delivering = async move {
            while let Some((arrival, chunk)) = under_way.recv().await {
                sleep_until(arrival).await;
                to.write_all(&chunk).await?;
                acknowledge.send((Instant::now() + one_way, chunk.len()))?;
            }
            Ok(())
        };
        let acknowledging = async move {
            while let Some((arrival, length)) = acknowledgements.recv().await {
                sleep_until(arrival).await;
                window.add_permits(length);
            }
            Ok(())
        };
        tokio::try_join!(sending, delivering, acknowledging).map(drop)
    }
}
