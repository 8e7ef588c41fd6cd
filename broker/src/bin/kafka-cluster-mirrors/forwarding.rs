//! `--forward`, `--unforward` and `--promote`.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;
use ferry_client::Cluster;
use ferry_wire::forwarding::{
    DescribeForwardingRequest, FenceMethod, ForwardMirrorRequest, ForwardedClient,
    PromoteMirrorRequest, UnforwardMirrorRequest,
};
use ferry_wire::mirror::{ChangedTopic, ForwardingState, MirrorDescription};
use tokio::time::{Instant, sleep};

use crate::stop::await_stopped;
use crate::{summary, warn};

/// What stands in the way for longer than this takes an operator.
const PATIENCE: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// The source is watched this long for direct clients before a switch.
const QUIET_MS: i32 = 2_000;

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum Fence {
    Acls,
    SizeLimit,
    None,
}

pub(crate) async fn forward(
    cluster: &Cluster,
    mirror: &str,
    topics: Option<&str>,
) -> Result<String> {
    let request = ForwardMirrorRequest {
        mirror: mirror.into(),
        topics: topics.map(Into::into),
        later_include: topics.unwrap_or(".*").into(),
        later_exclude: String::new(),
        elections: Default::default(),
    };
    let forwarded = insist("the forwarding cannot begin yet", async || {
        let reply = cluster.forward_mirror(&request).await?;
        Ok((reply.topics, reply.obstacles))
    });
    Ok(summary(&forwarded.await?, "Forwarding", "Already forwarded"))
}

pub(crate) async fn unforward(
    cluster: &Cluster,
    mirror: &str,
    topics: Option<&str>,
    force: bool,
) -> Result<String> {
    let (mirror, topics) = (mirror.into(), topics.map(Into::into));
    let reply = cluster.unforward_mirror(&UnforwardMirrorRequest { mirror, topics, force }).await?;
    if !reply.obstacles.is_empty() {
        bail!(
            "the forwarding stays on. Restart its clients against the source, or add --force to \
             cut them off.\n  {}",
            reply.obstacles.join("\n  ")
        );
    }
    Ok(summary(&reply.topics, "No longer forwarded, and read-only", "Not forwarded"))
}

pub(crate) async fn promote(
    cluster: &Cluster,
    mirror: &str,
    topics: Option<&str>,
    fence: Option<Fence>,
) -> Result<String> {
    let request = PromoteMirrorRequest {
        elections: Default::default(),
        mirror: mirror.into(),
        topics: topics.map(Into::into),
        fence: match fence {
            Some(Fence::Acls) => FenceMethod::Acls,
            Some(Fence::SizeLimit) => FenceMethod::SizeLimit,
            Some(Fence::None) => FenceMethod::None,
            None => FenceMethod::Unknown,
        },
        quiet_ms: QUIET_MS,
    };
    let switched =
        insist("no switch was seen to be decided; --describe shows the state", async || {
            let reply = cluster.promote_mirror(&request).await?;
            Ok((reply.topics, reply.obstacles))
        });
    let switched = switched.await?;
    await_stopped(cluster, mirror, &switched).await?;
    if request.fence == FenceMethod::None {
        warn(&["nothing stops a later write to the source, and none will be copied".into()]);
    }
    Ok(summary(&switched, "Promoted and writable", "Already writable"))
}

/// Repeats a call until it meets no obstacle.
async fn insist(
    failure: &str,
    call: impl AsyncFn() -> Result<(Vec<ChangedTopic>, Vec<String>)>,
) -> Result<Vec<ChangedTopic>> {
    let (deadline, mut last) = (Instant::now() + PATIENCE, None);
    loop {
        match call().await? {
            (topics, obstacles) if obstacles.is_empty() => return Ok(topics),
            (_, obstacles) if Instant::now() > deadline => {
                bail!("{failure}.\n  {}", obstacles.join("\n  "))
            }
            (_, obstacles) => {
                if last.as_ref() != Some(&obstacles[0]) {
                    eprintln!("waiting: {}", last.insert(obstacles[0].clone()));
                }
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

/// The clients that depend on the forwarding. A description goes on without them.
pub(crate) async fn clients(
    cluster: &Cluster,
    mirrors: &[MirrorDescription],
) -> Vec<ForwardedClient> {
    let forwards = |mirror: &&MirrorDescription| {
        mirror.topics.iter().any(|topic| topic.forwarding == ForwardingState::Forwarded)
    };
    let Some(mirror) = mirrors.iter().find(forwards) else { return Vec::new() };
    let (mirror, with_clients) = (mirror.name.clone(), true);
    let request = DescribeForwardingRequest { mirror, with_clients, ..Default::default() };
    let described = cluster.describe_forwarding(&request).await;
    described.map(|reply| reply.clients).unwrap_or_else(|error| {
        warn(&[format!("the forwarded clients cannot be listed: {error}")]);
        Vec::new()
    })
}
