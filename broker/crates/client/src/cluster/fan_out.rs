//! Asks about many things at once: finds each one's broker, asks, and retries only what failed.

use std::collections::{BTreeMap, btree_map};
use std::fmt::Display;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use futures::{FutureExt, StreamExt, stream};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use crate::{ClientConfig, ClientError, Connection};

/// A new topic reaches every broker well within this. One that is still unknown does not exist.
const UNKNOWN_TOPIC_GRACE: Duration = Duration::from_secs(3);

/// How many requests of one call are in flight to one broker.
const REQUESTS_PER_BROKER: usize = 16;

/// An answer or an error for each thing that was asked about; none is ever left out.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use = "any of the answers may be an error"]
pub struct Answers<K, V>(pub(super) BTreeMap<K, Result<V, ClientError>>);

impl<K: Ord, V> Answers<K, V> {
    /// Every answer, or the first error. Iterate instead to carry on past errors.
    pub fn all(self) -> Result<BTreeMap<K, V>, ClientError> {
        self.0.into_iter().map(|(key, answer)| Ok((key, answer?))).collect()
    }
}

impl<K, V> IntoIterator for Answers<K, V> {
    type Item = (K, Result<V, ClientError>);
    type IntoIter = btree_map::IntoIter<K, Result<V, ClientError>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// What one reply says of each key, unless the request failed as a whole.
pub(super) type Replies<K, V> = Result<Vec<(K, Result<V, ClientError>)>, ClientError>;

type Ask<'a, K, V> =
    Box<dyn Fn(Connection, Vec<K>) -> BoxFuture<'a, Replies<K, V>> + Send + Sync + 'a>;

/// Something that one particular broker answers for.
pub(super) trait Routed: Ord + Clone + Display + Send + Sync + 'static {
    /// Finds each key's address. Cached ones will do unless `fresh` is set.
    fn locate<'a>(
        cluster: &'a Cluster,
        keys: &'a [Self],
        fresh: bool,
    ) -> BoxFuture<'a, Replies<Self, String>>;
}

impl Cluster {
    /// `batch_size` says how many keys fit in one request to a broker.
    pub(super) fn fan_out<'a, K, V, F>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
        batch_size: fn(&Connection) -> usize,
        ask: impl Fn(Connection, Vec<K>) -> F + Send + Sync + 'a,
    ) -> BoxFuture<'a, Answers<K, V>>
    where
        K: Routed,
        V: Send + 'a,
        F: Future<Output = Replies<K, V>> + Send + 'a,
    {
        let ask = move |connection, keys| ask(connection, keys).boxed();
        self.fan_out_boxed(Vec::from_iter(keys), batch_size, Box::new(ask))
    }

    /// Takes `ask` in a box, so that it is compiled once for all calls with the same types.
    fn fan_out_boxed<'a, K: Routed, V: Send + 'a>(
        &'a self,
        mut open: Vec<K>,
        batch_size: fn(&Connection) -> usize,
        ask: Ask<'a, K, V>,
    ) -> BoxFuture<'a, Answers<K, V>> {
        open.sort_unstable();
        open.dedup();
        async move {
            let mut retry = Retry::new(&self.config);
            let mut answers = BTreeMap::new();
            while !open.is_empty() {
                let fresh = !answers.is_empty();
                let located = retry.within(K::locate(self, &open, fresh)).await;
                let located = located.unwrap_or_else(|| Err(self.timed_out(None)));
                let mut round = Vec::new();
                let mut by_broker = BTreeMap::<String, Vec<K>>::new();
                for (key, address) in match_up("the cluster", std::mem::take(&mut open), located) {
                    match address {
                        Ok(address) => by_broker.entry(address).or_default().push(key),
                        Err(error) => round.push((key, Err(error))),
                    }
                }
                let mut asked = Vec::new();
                for (address, keys) in by_broker {
                    asked.push(self.ask_broker(address, keys, batch_size, &ask, &retry));
                }
                round.extend(join_all(asked).await.into_iter().flatten());
                for (key, answer) in round {
                    if answer.as_ref().is_err_and(|error| retry.is_worthwhile(error)) {
                        open.push(key.clone());
                    }
                    // The cause of the retries says more than the deadline that cut the last short.
                    let cut_short = matches!(answer, Err(ClientError::TimedOut { .. }));
                    if !(cut_short && answers.contains_key(&key)) {
                        answers.insert(key, answer);
                    }
                }
                if !open.is_empty() && !retry.pause().await {
                    break;
                }
            }
            Answers(answers)
        }
        .boxed()
    }

    pub(super) async fn ask_broker<K: Routed, V, F: Future<Output = Replies<K, V>>>(
        &self,
        address: String,
        keys: Vec<K>,
        batch_size: fn(&Connection) -> usize,
        ask: &impl Fn(Connection, Vec<K>) -> F,
        retry: &Retry,
    ) -> Vec<(K, Result<V, ClientError>)> {
        let address = &address;
        let timed_out = || self.timed_out(Some(address));
        let connection = match retry.within(self.connection(address)).await.ok_or_else(timed_out) {
            Ok(Ok(connection)) => connection,
            Ok(Err(error)) | Err(error) => return match_up(address, keys, Err(error)),
        };
        let mut requests = Vec::new();
        for batch in keys.chunks(batch_size(&connection)) {
            let connection = connection.clone();
            requests.push(async move {
                let replies = retry.within(ask(connection, batch.to_vec())).await;
                match_up(address, batch.to_vec(), replies.unwrap_or_else(|| Err(timed_out())))
            });
        }
        let mut replies = stream::iter(requests).buffer_unordered(REQUESTS_PER_BROKER);
        let mut answers = Vec::with_capacity(keys.len());
        while let Some(batch) = replies.next().await {
            answers.extend(batch);
        }
        answers
    }
}

/// Gives each key exactly one outcome: a key that the reply leaves out gets an error.
pub(super) fn match_up<K: Ord + Display, V>(
    address: &str,
    keys: Vec<K>,
    replies: Replies<K, V>,
) -> Vec<(K, Result<V, ClientError>)> {
    let mut replies = replies.map(BTreeMap::from_iter);
    let answer = |key: K| {
        let answer = match &mut replies {
            Ok(replies) => replies.remove(&key).unwrap_or_else(|| Err(left_out(address, &key))),
            Err(error) => Err(error.clone()),
        };
        (key, answer)
    };
    keys.into_iter().map(answer).collect()
}

pub(super) fn left_out(address: &str, subject: impl Display) -> ClientError {
    let cause = format!("its reply leaves out {subject}; check this client's permissions");
    ClientError::protocol(address, cause)
}

/// Checks results that come in the request's order. A change that has none is not known to be made.
pub(super) fn check_each<S: Display, R>(
    address: &str,
    subjects: &[S],
    results: &[R],
    check: impl Fn(&S, &R) -> Result<(), ClientError>,
) -> Result<(), ClientError> {
    subjects.iter().zip(results).try_for_each(|(subject, result)| check(subject, result))?;
    subjects.get(results.len()).map_or(Ok(()), |subject| Err(left_out(address, subject)))
}

/// One call's deadline and back-off.
pub(super) struct Retry {
    started: Instant,
    limit: Duration,
    backoff: Duration,
    max_backoff: Duration,
    /// When a broker first called a topic unknown, since the last failure of another kind.
    unknown_since: Mutex<Option<Instant>>,
}

impl Retry {
    pub fn new(config: &ClientConfig) -> Self {
        Self {
            started: Instant::now(),
            limit: config.api_timeout,
            backoff: config.retry_backoff.max(Duration::from_millis(1)),
            max_backoff: config.max_retry_backoff.max(config.retry_backoff),
            unknown_since: Mutex::new(None),
        }
    }

    fn time_left(&self) -> Duration {
        self.limit.saturating_sub(self.started.elapsed())
    }

    /// Returns `None` if the deadline comes first.
    pub async fn within<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        timeout(self.time_left(), work).await.ok()
    }

    pub fn is_worthwhile(&self, error: &ClientError) -> bool {
        let mut unknown_since = self.unknown_since.lock();
        if error.kind() == Some(ResponseError::UnknownTopicOrPartition) {
            return unknown_since.get_or_insert_with(Instant::now).elapsed() < UNKNOWN_TOPIC_GRACE;
        }
        // A broker that comes back knows no topic at first.
        if error.is_retriable() {
            *unknown_since = None;
        }
        error.is_retriable()
    }

    /// Waits before the next attempt. Returns false if there is no time for one.
    pub async fn pause(&mut self) -> bool {
        if self.time_left() <= self.backoff {
            return false;
        }
        sleep(self.backoff).await;
        self.backoff = self.backoff.saturating_mul(2).min(self.max_backoff).max(self.backoff);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_broker_that_was_away_for_long_gets_time_to_learn_its_topics() {
        let retry = Retry::new(&ClientConfig::new("localhost:9092").unwrap());
        let says = |kind| retry.is_worthwhile(&ClientError::refused("t", kind));
        for _ in 0..2 {
            assert!(says(ResponseError::BrokerNotAvailable));
            sleep(UNKNOWN_TOPIC_GRACE).await;
            assert!(says(ResponseError::UnknownTopicOrPartition));
            sleep(UNKNOWN_TOPIC_GRACE).await;
            assert!(!says(ResponseError::UnknownTopicOrPartition));
        }
    }
}
