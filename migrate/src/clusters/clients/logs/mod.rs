//! The clients in a Kafka broker's request log or authorizer log.

mod authorizer;
mod follow;
mod request;
#[cfg(test)]
mod tests;
mod versions;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use ferry_client::Metadata;
use ferry_wire::clients::{ClientIdentity, UseKind};
use ferry_wire::format_uuid;
use flate2::read::MultiGzDecoder;

use crate::failure::{Failure, Result};
use crate::judge::clients::describe::name;
use crate::judge::clients::{Caller, Cause, Client, Detail, Gap, Logged, Placement};
use crate::playbook::Side;
use crate::words::{bytes, count, number, some_of};

pub use follow::RequestLog;

/// A line holds a whole reply, as the metadata of a large cluster.
const MAX_LINE_BYTES: u64 = 64 << 20;
const MAX_CLIENTS: usize = 200_000;
const MAX_USES: usize = 2_000_000;
const MAX_NAME_BYTES: usize = 1024;

/// Which log a line is from. An authorizer does not know client ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Logger {
    Request,
    Authorizer,
}

/// What one line says.
#[derive(Debug, Default, PartialEq)]
struct LogLine {
    identity: ClientIdentity,
    uses: Vec<(UseKind, String)>,
    /// A request of a version that Kafka 4 has removed.
    removed: Option<String>,
    is_broker: bool,
    /// Anyone sends such a request, so it does not make its sender a client.
    is_incidental: bool,
    /// The logger writes it even if it is not set to DEBUG.
    is_exception: bool,
    /// A fetch in a session has its connection, and whether it opens the session.
    session: Option<(String, bool)>,
}

/// The fetches of one connection. Only one that opens a session names all its topics.
#[derive(Default)]
struct FetchSession {
    is_named: bool,
    last_line: String,
}

#[derive(Default)]
struct Trace {
    lines: u64,
    last_line: Option<String>,
    uses: BTreeSet<(UseKind, String)>,
    removed: BTreeSet<String>,
    is_broker: bool,
    /// It has the fetch session of each connection.
    sessions: HashMap<String, FetchSession>,
}

#[derive(Default)]
pub struct BrokerLogs {
    traces: BTreeMap<(Logger, ClientIdentity), Trace>,
    uses: usize,
    /// For each kind of log that was given, it says whether the logger was set to DEBUG.
    origins: BTreeMap<Logger, bool>,
    /// This many lines of a request log could not be read.
    broken_lines: u64,
    /// The time of the latest line that a request log has only at DEBUG, whoever it is about.
    latest_request: Option<String>,
}

impl BrokerLogs {
    /// Streams each file, and keeps only a summary for each client.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut logs = Self::default();
        for path in paths {
            let read = open(path).and_then(|input| logs.add(BufReader::new(input)));
            let understood = read.map_err(|error| {
                Failure::bad_input(format!("cannot read the log {}: {error}", path.display()))
                    .remedy("Give each file of a broker's request log or authorizer log, whole.")
            })?;
            if understood == 0 {
                let path = path.display();
                let message =
                    format!("{path} has no line of Kafka's request log or authorizer log");
                return Err(Failure::bad_input(message).remedy(
                    "Set the logger kafka.request.logger or kafka.authorizer.logger to DEBUG, and \
                     give the file that it writes. A gzipped file's name must end in .gz.",
                ));
            }
        }
        Ok(logs)
    }

    /// Returns how many lines it understood.
    fn add(&mut self, mut input: impl BufRead) -> io::Result<u64> {
        let mut line = Vec::new();
        let mut understood = 0;
        // A name may hold a line break, which the text format does not escape.
        let mut begun = String::new();
        while input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            if (begun.len() + line.len()) as u64 >= MAX_LINE_BYTES {
                return Err(io::Error::other(format!(
                    "a line is longer than {}",
                    bytes(MAX_LINE_BYTES)
                )));
            }
            let text = String::from_utf8_lossy(&line);
            if text.contains(request::START) {
                self.broken_lines += u64::from(!std::mem::take(&mut begun).is_empty());
            }
            let is_in_text = !begun.is_empty() || request::begins_as_text(&text);
            begun += &text;
            if !is_in_text || request::ends_as_text(&text) {
                let is_read = self.add_line(begun.trim_end());
                understood += u64::from(is_read);
                // The broker may be in the middle of writing the last line.
                let is_broken = !is_read && begun.contains(request::START) && begun.ends_with('\n');
                self.broken_lines += u64::from(is_broken);
                begun.clear();
            }
            if self.traces.len() > MAX_CLIENTS || self.uses > MAX_USES {
                return Err(io::Error::other(format!(
                    "the logs have more than {} clients or {} uses of topics and groups; give fewer files at a time",
                    number(MAX_CLIENTS),
                    number(MAX_USES)
                )));
            }
            line.clear();
        }
        Ok(understood)
    }

    fn add_line(&mut self, line: &str) -> bool {
        let (origin, entry) = match line.split_once(request::START) {
            Some((_, message)) => (Logger::Request, request::read(message)),
            None => (Logger::Authorizer, authorizer::read(line)),
        };
        let Some(mut entry) = entry else { return false };
        *self.origins.entry(origin).or_default() |= !entry.is_exception;
        if origin == Logger::Request
            && !entry.is_exception
            && time_of(line) > self.latest_request.as_deref()
        {
            self.latest_request = time_of(line).map(str::to_owned);
        }
        if entry.is_incidental {
            return true;
        }
        let ClientIdentity { client_id, host, principal, software_name, software_version } =
            &mut entry.identity;
        let names = entry.uses.iter_mut().map(|it| &mut it.1);
        for name in names.chain([client_id, host, principal, software_name, software_version]) {
            name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
            name.shrink_to_fit();
        }
        let trace = self.traces.entry((origin, entry.identity)).or_default();
        trace.lines += 1;
        trace.is_broker |= entry.is_broker;
        trace.removed.extend(entry.removed);
        if let Some(time) = time_of(line).filter(|it| Some(*it) > trace.last_line.as_deref()) {
            trace.last_line = Some(time.to_owned());
        }
        if let Some((mut connection, opens)) = entry.session.filter(|_| !entry.is_broker) {
            connection.truncate(connection.floor_char_boundary(MAX_NAME_BYTES));
            self.uses += usize::from(!trace.sessions.contains_key(&connection));
            let session = trace.sessions.entry(connection).or_default();
            session.is_named |= opens;
            if let Some(time) = time_of(line).filter(|it| **it > *session.last_line) {
                time.clone_into(&mut session.last_line);
            }
        }
        for it in entry.uses.into_iter().filter(|_| !entry.is_broker) {
            self.uses += usize::from(trace.uses.insert(it));
        }
        true
    }

    /// The clients, and what the logs cannot tell. `shown` are those that the APIs have shown, and
    /// `metadata` names the topics that requests give by id.
    pub fn list(
        &self,
        placement: Placement<'_>,
        shown: &[Client],
        metadata: Option<&Metadata>,
    ) -> (Vec<Client>, Vec<Gap>) {
        let topics = metadata.iter().flat_map(|it| &it.topics);
        let names: HashMap<_, _> = topics
            .filter_map(|(name, it)| Some((request::by_id(&format_uuid(it.id?.0)), name)))
            .collect();
        let mut members = HashSet::new();
        let mut group_topics = HashMap::<_, Vec<_>>::new();
        for client in shown.iter().filter(|it| it.cluster == Side::Source) {
            if let Detail::Group { members: of_group, .. } = &client.detail {
                members.extend(of_group.iter().map(|it| (&it.client_id, &it.host)));
                group_topics.entry(&client.name).or_default().extend(&client.topics);
            }
        }
        let mut clients = Vec::new();
        let mut unnamed = BTreeSet::new();
        let mut readers = Vec::new();
        for ((origin, identity), trace) in &self.traces {
            // Kafka before 2.4 logs no software.
            let software =
                Some(&*identity.software_name).filter(|it| !it.is_empty()).unwrap_or("ferry");
            if trace.is_broker || placement.is_own(Side::Source, &identity.client_id, software) {
                continue;
            }
            let used = |kind| {
                let of_kind = trace.uses.iter().filter(move |it| it.0 == kind);
                of_kind
                    .map(|it| names.get(&it.1).copied().unwrap_or(&it.1))
                    .collect::<BTreeSet<_>>()
            };
            let [reads, writes, refused] =
                [UseKind::Fetch, UseKind::Produce, UseKind::RefusedProduce].map(used);
            let mut all: BTreeSet<_> =
                reads.iter().chain(&writes).chain(&refused).copied().collect();
            unnamed.extend(all.extract_if(.., |topic| request::is_id(topic)));
            if all.is_empty() {
                all.extend(
                    used(UseKind::Group)
                        .into_iter()
                        .filter_map(|it| group_topics.get(it))
                        .flatten(),
                );
            }
            let unnamed_reads = trace.sessions.values().filter(|it| !it.is_named);
            let last_unnamed_read = unnamed_reads.map(|it| &it.last_line).max();
            if last_unnamed_read.is_some() {
                readers.push(format!("{} at {}", name(&identity.client_id), name(&identity.host)));
            }
            let told = |text: &String| (!text.is_empty()).then(|| text.clone());
            for (place, topics) in placement.split(all) {
                let here = |all: &BTreeSet<&String>| {
                    all.iter()
                        .filter(|it| topics.contains(it.as_str()))
                        .map(|it| (*it).clone())
                        .collect()
                };
                let caller = Caller {
                    principal: identity.principal.clone(),
                    host: identity.host.clone(),
                    software: told(&identity.software_name),
                    version: told(&identity.software_version),
                    open_connections: None,
                    reads: here(&reads),
                    writes: here(&writes),
                    refused: here(&refused),
                    groups: used(UseKind::Group).into_iter().cloned().collect(),
                    transactional_ids: used(UseKind::Transaction).into_iter().cloned().collect(),
                };
                let logged = Logged {
                    caller,
                    has_client_id: *origin == Logger::Request,
                    lines: trace.lines,
                    last_line: trace.last_line.clone(),
                    last_unnamed_read: last_unnamed_read.cloned(),
                    is_member: members.contains(&(&identity.client_id, &identity.host)),
                    too_old: trace.removed.iter().cloned().collect(),
                };
                clients.push(Client {
                    route: None,
                    cluster: Side::Source,
                    place,
                    name: identity.client_id.clone(),
                    topics: topics.into_iter().map(str::to_owned).collect(),
                    active: false,
                    last_active: None,
                    after_cut: false,
                    detail: Detail::Logged(Box::new(logged)),
                });
            }
        }
        (clients, self.gaps(&unnamed, &readers))
    }

    fn gaps(&self, unnamed: &BTreeSet<&String>, readers: &[String]) -> Vec<Gap> {
        let mut gaps = Vec::new();
        if !self.origins.is_empty() {
            gaps.push(
                "a log shows only the clients of its own broker, in the time that it covers"
                    .to_owned(),
            );
        }
        if self.origins.get(&Logger::Request) == Some(&false) {
            gaps.push("the request log has only requests that are too old; set its logger to DEBUG to see all clients".into());
        }
        if self.origins.get(&Logger::Authorizer) == Some(&false) {
            gaps.push(
                "the authorizer log has only refusals; set its logger to DEBUG to see all clients"
                    .into(),
            );
        }
        if self.origins.contains_key(&Logger::Authorizer) {
            gaps.push(
                "an authorizer log has no client ids or versions, so it cannot tell who is too old \
                 for Kafka 4, and it lists the mirror and migrate under their principals"
                    .into(),
            );
        }
        if self.broken_lines > 0 {
            gaps.push(format!(
                "{} of the request log could not be read",
                count(self.broken_lines, "line")
            ));
        }
        if !readers.is_empty() {
            gaps.push(format!(
                "these began to read before the request log did, so it may lack some of their topics: {}",
                some_of(readers)
            ));
        }
        if !unnamed.is_empty() {
            gaps.push(format!(
                "the request log has topics by ids that the source does not show: {}",
                some_of(unnamed)
            ));
        }
        gaps.into_iter()
            .map(|message| Gap { cluster: Side::Source, cause: Cause::Limit, message })
            .collect()
    }
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let file = File::open(path)?;
    if path.extension().is_some_and(|it| it == "gz") {
        return Ok(Box::new(MultiGzDecoder::new(file)));
    }
    Ok(Box::new(file))
}

/// The time in Kafka's stock pattern, to the second. It is in the broker's time zone, which the log
/// does not name, so it stays text.
fn time_of(line: &str) -> Option<&str> {
    const SHAPE: &str = "0000-00-00 00:00:00";
    let time = line.trim_start_matches('\u{feff}').strip_prefix('[')?.get(..SHAPE.len())?;
    let fits = |(c, like): (u8, u8)| if like == b'0' { c.is_ascii_digit() } else { c == like };
    time.bytes().zip(SHAPE.bytes()).all(fits).then_some(time)
}
