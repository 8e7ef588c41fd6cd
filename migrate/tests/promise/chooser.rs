//! Picks changes that fit the model, and knows which of them are harmless.

use ferry_wire::TopicPartition;
use ferry_wire::security::{ANY_USER, Acl, Operation, PatternType, QuotaEntity, ResourceType};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};

use crate::change::Side::{Destination, Source};
use crate::change::{Change, Side};
use crate::cluster::Security;
use crate::contents::{Contents, Key, QUOTA};
use crate::model::{EXCLUDED, Model, is_selected};
use Phase::{AfterCut, BeforeCut};
use Verb::*;

/// With least rights, `migrate` may not see topics whose names begin so.
pub const HIDDEN: &str = "secret";
/// Each wave has one of these, so that none is ever empty.
const LASTING_TOPICS: [&str; 2] = ["orders", "logs"];
const OTHER_TOPICS: [&str; 7] =
    ["orders-eu", "orders-us", "orders.old", "audit", "stock", "mail", "tmp-1"];
const GROUPS: [&str; 4] = ["billing", "search", "archive", "tmp-reader"];
const USERS: [&str; 3] = ["alice", "bob", "carol"];
const CONFIGS: [(&str, [&str; 2]); 4] = [
    ("retention.ms", ["-1", "999999999"]),
    ("min.compaction.lag.ms", ["1000", "2000"]),
    ("segment.bytes", ["50000000", "60000000"]),
    ("compression.type", ["lz4", "uncompressed"]),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Create,
    CreateHidden,
    Delete,
    Recreate,
    Grow,
    Write,
    /// Sets a position anywhere, as a tool does.
    Commit,
    /// Joins the group, and moves its position forward.
    Consume,
    DeleteGroup,
    Trim,
    Alter,
    Grant,
    Revoke,
    Quota,
    AddUser,
}

impl Verb {
    pub fn works_with(self, security: Security) -> bool {
        match self {
            CreateHidden => security == Security::LeastRights,
            Grant | Revoke => security != Security::None,
            _ => true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    BeforeCut,
    AfterCut,
}

/// A change after which `migrate` may fail, but must not claim a success that is untrue.
#[derive(Debug, Clone, Copy)]
pub struct Risk {
    pub side: Side,
    pub phase: Phase,
    pub verb: Verb,
}

const fn risk(side: Side, phase: Phase, verb: Verb) -> Risk {
    Risk { side, phase, verb }
}

/// The usual seeds take those at the start of the list.
pub const RISKS: [Risk; 41] = [
    risk(Source, AfterCut, Write),
    risk(Source, AfterCut, Create),
    risk(Source, AfterCut, Commit),
    risk(Source, AfterCut, Alter),
    risk(Source, AfterCut, Revoke),
    risk(Source, AfterCut, Quota),
    risk(Source, BeforeCut, Recreate),
    risk(Destination, BeforeCut, Consume),
    risk(Destination, AfterCut, Recreate),
    risk(Destination, AfterCut, Create),
    risk(Destination, AfterCut, Alter),
    risk(Destination, AfterCut, Grant),
    risk(Destination, BeforeCut, Alter),
    risk(Source, BeforeCut, CreateHidden),
    risk(Source, AfterCut, Grant),
    risk(Source, AfterCut, Grow),
    risk(Source, AfterCut, Recreate),
    risk(Source, AfterCut, Delete),
    risk(Source, AfterCut, Trim),
    risk(Source, AfterCut, DeleteGroup),
    risk(Source, AfterCut, AddUser),
    risk(Source, AfterCut, CreateHidden),
    risk(Source, BeforeCut, Delete),
    risk(Source, BeforeCut, AddUser),
    risk(Destination, BeforeCut, Create),
    risk(Destination, BeforeCut, Recreate),
    risk(Destination, BeforeCut, Grow),
    risk(Destination, BeforeCut, Write),
    risk(Destination, BeforeCut, Commit),
    risk(Destination, BeforeCut, DeleteGroup),
    risk(Destination, BeforeCut, Trim),
    risk(Destination, BeforeCut, Revoke),
    risk(Destination, BeforeCut, Quota),
    risk(Destination, AfterCut, Delete),
    risk(Destination, AfterCut, Grow),
    risk(Destination, AfterCut, Commit),
    risk(Destination, AfterCut, DeleteGroup),
    risk(Destination, AfterCut, Trim),
    risk(Destination, AfterCut, Revoke),
    risk(Destination, AfterCut, Quota),
    risk(Destination, AfterCut, AddUser),
];

/// On the source, before the cut. One that is listed twice is twice as likely.
const HARMLESS: [Verb; 15] = [
    Create,
    Delete,
    Recreate,
    Grow,
    Write,
    Write,
    Commit,
    Commit,
    Consume,
    DeleteGroup,
    Trim,
    Alter,
    Grant,
    Revoke,
    Quota,
];

pub struct Chooser {
    pub random: StdRng,
    security: Security,
    next_serial: u32,
}

/// The part of a cluster that a change may touch.
struct Scope<'a> {
    contents: &'a Contents,
    allows: &'a dyn Fn(&Key) -> bool,
}

impl Chooser {
    pub fn new(random: StdRng, security: Security) -> Self {
        Self { random, security, next_serial: 0 }
    }

    /// The first topics, each with records and a reader.
    pub fn beginning(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        for topic in LASTING_TOPICS {
            let place = TopicPartition::new(topic, 0);
            changes.push(Change::Create { topic: topic.into(), partitions: 2 });
            changes.push(Change::Write { place: place.clone(), serials: self.serials(30) });
            changes.push(Change::Commit { group: GROUPS[0].into(), place, offset: 10 });
        }
        // A rollback must make its batches fit.
        let (key, value) = ("max.message.bytes", Some("1024"));
        changes.push(Change::Alter { topic: LASTING_TOPICS[0].into(), key, value });
        changes.push(Change::Quota { user: USERS[0].into(), rate: Some(5_000_000) });
        if Grant.works_with(self.security) {
            changes.extend(acls().step_by(4).map(Change::Grant));
        }
        changes
    }

    /// The use of the source before the cut, or of the destination after it.
    pub fn harmless(&mut self, model: &Model) -> (Side, Vec<Change>) {
        if !model.waves.is_empty() && (model.is_over || self.random.random()) {
            let verb = if self.random.random() { Write } else { Consume };
            let scope = Scope { contents: &model.destination, allows: &is_selected };
            return (Destination, self.draw(verb, &scope).unwrap_or_default());
        }
        let verb = *HARMLESS.choose(&mut self.random).unwrap();
        let allows = |key: &Key| match (verb, key.topic()) {
            (Delete | Recreate, Some(topic)) if model.is_copying => topic.starts_with(EXCLUDED),
            (Delete, Some(topic)) => !LASTING_TOPICS.contains(&topic),
            _ => !has_moved(model, key),
        };
        let scope = Scope { contents: &model.source, allows: &allows };
        (Source, self.draw(verb, &scope).unwrap_or_default())
    }

    /// Records and a position in each wave that has been cut, so that a rollback has work to do.
    pub fn work_to_undo(&mut self, model: &Model) -> Vec<Change> {
        let mut changes = Vec::new();
        for topic in LASTING_TOPICS.into_iter().filter(|it| model.destination.has_topic(it)) {
            let (group, place) = (GROUPS[0].to_owned(), TopicPartition::new(topic, 0));
            let offset = model.destination.offsets(&place).end + self.random.random_range(1..=100);
            changes.push(Change::Write { place: place.clone(), serials: self.serials(100) });
            changes.push(Change::Join { group: group.clone() });
            changes.push(Change::Commit { group, place, offset });
        }
        changes
    }

    /// `None` if there is nothing to do it to yet.
    pub fn risky(&mut self, model: &Model, risk: Risk) -> Option<Vec<Change>> {
        let is_owner = risk.side == Destination && risk.phase == AfterCut;
        let allows = |key: &Key| match risk.phase {
            _ if !is_selected(key) => false,
            BeforeCut => !has_moved(model, key),
            AfterCut if is_owner => model.has_moved(key),
            AfterCut => has_moved(model, key),
        };
        let contents = if is_owner { &model.destination } else { &model.source };
        self.draw(risk.verb, &Scope { contents, allows: &allows })
    }

    pub fn serials(&mut self, count: u32) -> std::ops::Range<u32> {
        self.next_serial += count;
        self.next_serial - count..self.next_serial
    }

    fn draw(&mut self, verb: Verb, scope: &Scope<'_>) -> Option<Vec<Change>> {
        if !verb.works_with(self.security) {
            return None;
        }
        let Scope { contents, allows } = scope;
        let places = contents.places().filter(|place| allows(&Key::Partition((*place).clone())));
        let place = places.choose(&mut self.random).cloned();
        let topic = place.as_ref().map(|place| place.topic.to_string());
        let group = GROUPS.choose(&mut self.random)?.to_string();
        let user = USERS.choose(&mut self.random)?.to_string();
        let change = match verb {
            Create | CreateHidden => {
                let names = if verb == Create { &OTHER_TOPICS[..] } else { &[HIDDEN] };
                let is_free = |name: &&&str| {
                    !contents.has_topic(name) && allows(&Key::Topic(name.to_string()))
                };
                let topic = names.iter().filter(is_free).choose(&mut self.random)?;
                return Some(self.new_topic(topic));
            }
            Recreate => {
                let topic = topic?;
                return Some(
                    [vec![Change::Delete { topic: topic.clone() }], self.new_topic(&topic)]
                        .concat(),
                );
            }
            Delete => Change::Delete { topic: topic? },
            Grow => {
                let partitions = contents.partition_count(topic.as_ref()?) + 1;
                Change::Grow { topic: topic?, partitions }
            }
            Write => {
                let count = *[1, 2, 5, 30, 150].choose(&mut self.random)?;
                Change::Write { place: place?, serials: self.serials(count) }
            }
            Commit => {
                let place = place?;
                let (key, offsets) =
                    (Key::Position(group.clone(), place.clone()), contents.offsets(&place));
                let others =
                    (offsets.start..=offsets.end).filter(|it| contents.number(&key) != Some(*it));
                let offset = others.choose(&mut self.random).filter(|_| allows(&key))?;
                Change::Commit { group, place, offset }
            }
            Consume => return self.consume(scope),
            DeleteGroup => {
                let positions = || contents.0.keys().filter(|key| key.group().is_some());
                let is_whole =
                    |group: &&str| positions().all(|it| it.group() != Some(group) || allows(it));
                let groups = positions().filter_map(Key::group).filter(is_whole);
                Change::DeleteGroup { group: groups.choose(&mut self.random)?.to_owned() }
            }
            Trim => {
                let before = contents.offsets(place.as_ref()?).choose(&mut self.random)? + 1;
                Change::Trim { place: place?, before }
            }
            Alter => {
                let (topic, (key, values)) = (topic?, *CONFIGS.choose(&mut self.random)?);
                let now = contents.0.get(&Key::Config(topic.clone(), key.into()));
                let others = [None, Some(values[0]), Some(values[1])].into_iter();
                let others = others.filter(|value| *value != now.map(String::as_str));
                Change::Alter { topic, key, value: others.choose(&mut self.random)? }
            }
            Grant | Revoke => {
                let fits = |acl: &Acl| {
                    let key = Key::Acl(acl.clone());
                    allows(&key) && contents.has(&key) == (verb == Revoke)
                };
                let acl = acls().filter(fits).choose(&mut self.random)?;
                if verb == Grant { Change::Grant(acl) } else { Change::Revoke(acl) }
            }
            Quota => {
                let key = Key::Quota(QuotaEntity::user(&user), QUOTA.into());
                let others = [None, Some(5_000_000), Some(7_000_000)].into_iter();
                let others = others.filter(|rate| rate.map(i64::from) != contents.number(&key));
                Change::Quota {
                    user,
                    rate: others.choose(&mut self.random).filter(|_| allows(&key))?,
                }
            }
            AddUser => allows(&Key::User(user.clone())).then_some(Change::AddUser { user })?,
        };
        Some(vec![change])
    }

    fn new_topic(&mut self, topic: &str) -> Vec<Change> {
        let (partitions, records) =
            (self.random.random_range(1..3), self.random.random_range(1..60));
        vec![
            Change::Create { topic: topic.to_owned(), partitions },
            Change::Write { place: TopicPartition::new(topic, 0), serials: self.serials(records) },
        ]
    }

    fn consume(&mut self, scope: &Scope<'_>) -> Option<Vec<Change>> {
        let unread = scope.contents.0.keys().filter(|key| (scope.allows)(key)).filter_map(|key| {
            let Key::Position(group, place) = key else { return None };
            let offsets = scope.contents.offsets(place);
            let unread = scope.contents.number(key)?.max(offsets.start)..offsets.end;
            (!unread.is_empty()).then(|| (group.clone(), place.clone(), unread))
        });
        let (group, place, unread) = unread.choose(&mut self.random)?;
        let offset = self.random.random_range(unread) + 1;
        Some(vec![Change::Join { group: group.clone() }, Change::Commit { group, place, offset }])
    }
}

/// An ACL that names one topic moves with that topic.
fn has_moved(model: &Model, key: &Key) -> bool {
    let is_of_cut_topic = matches!(key, Key::Acl(acl)
        if acl.resource_type == ResourceType::Topic
            && acl.pattern == PatternType::Literal
            && model.is_cut(&acl.resource_name));
    is_of_cut_topic || model.has_moved(key)
}

/// The applications' ACLs. None adds to the rights of `migrate`, or takes from them.
fn acls() -> impl Iterator<Item = Acl> {
    use ResourceType::{Group, Topic};
    let of_users = ["User:alice", "User:bob"].into_iter().flat_map(|user| {
        [
            Acl::allow(user, Operation::Read, Topic, "logs"),
            Acl::allow(user, Operation::Write, Topic, "orders"),
            Acl::allow(user, Operation::Read, Topic, "orders").prefixed(),
            Acl::allow(user, Operation::Read, Topic, "*"),
            Acl::deny(user, Operation::Write, Topic, "*"),
            Acl::allow(user, Operation::Read, Group, "billing"),
        ]
    });
    of_users.chain([Acl::deny(ANY_USER, Operation::AlterConfigs, Topic, "elsewhere")])
}
