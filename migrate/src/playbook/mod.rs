//! Reads and validates a playbook. Nothing here touches a cluster.

mod accept;
mod action;
mod field;
mod filter;
mod mirror;
mod mistake;
mod options;
mod order;
mod owners;
mod pause;
mod properties;
mod side;
mod step;
#[cfg(test)]
mod tests;
mod wave;
mod yaml;
mod zookeeper;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferry_mirror::Patterns;

use twox_hash::XxHash3_128;

use field::{Environment, Field};
use owners::Owners;

pub use accept::Accept;
pub use action::{Action, FenceMethod, FenceOptions, RetireOptions, StopOptions};
pub use field::{KnownCodes, parse_bytes};
pub use filter::{Filter, Names, list_of_names};
pub use mirror::mirror_settings;
pub use mistake::Mistake;
pub use options::{CATCH_UP_TIMEOUT, DEFAULT_RATE, VERIFY_DATA_TIMEOUT};
pub use pause::Pause;
pub use side::{Endpoint, Side};
pub use step::Step;
pub use wave::{MAX_OWNER_LENGTH, MAX_WAVES, Wave, concerns, covers};
pub use zookeeper::{DigestLogin, ZooKeeperEndpoint, in_zookeeper_terms};

/// This allows time for a broker to be missed, and to start again.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(5 * 60);
const MAX_STEPS: usize = 20_000;
const MAX_NAME_LENGTH: usize = 200;

#[derive(Clone)]
pub struct Playbook {
    /// The path is as the user gave it, so that messages can repeat it.
    pub path: PathBuf,
    /// The hash of the file's content.
    digest: u128,
    /// It is also the mirror's name.
    pub name: String,
    pub source: Endpoint,
    pub destination: Endpoint,
    pub topics: Filter,
    pub groups: Filter,
    /// How long a step waits for a cluster that has stopped answering.
    pub patience: Duration,
    /// How long applications may wait for a promotion.
    pub max_pause: Option<Duration>,
    pub accept: Accept,
    /// A wave's steps stand in its place.
    pub steps: Arc<[Step]>,
    pub waves: Arc<[Wave]>,
    owners: Arc<Owners>,
    /// It is set if `topics` and `groups` are those of a wave.
    pub wave: Option<String>,
}

impl Playbook {
    /// `bytes` are the content of the file at `path`.
    pub fn parse(
        path: &Path,
        bytes: &[u8],
        environment: Environment<'_>,
        codes: &KnownCodes,
    ) -> Result<Self, Mistake> {
        let node = yaml::parse(bytes)?;
        let root = Field { name: "playbook", node: &node, environment, codes };
        Self::read(path, XxHash3_128::oneshot(bytes), root)
    }

    /// Whether these are the very bytes that it was parsed from.
    pub fn is_parsed_from(&self, bytes: &[u8]) -> bool {
        self.digest == XxHash3_128::oneshot(bytes)
    }

    /// The name in a playbook, which need not be valid otherwise.
    pub fn name_in(path: &Path) -> Option<String> {
        let node = yaml::parse(&read_file(path).ok()?).ok()?;
        let codes = &KnownCodes::default();
        let root = Field { name: "playbook", node: &node, environment: &|_| None, codes };
        root.child(root.entries("name").ok()?.iter().find(|entry| entry.key == "name")?).text().ok()
    }

    /// Where hooks run, and where relative paths start.
    pub fn folder(&self) -> &Path {
        folder_of(&self.path)
    }

    pub fn default_state_dir(&self) -> PathBuf {
        self.path.with_file_name(".migrate").join(&self.name)
    }

    pub fn wave_named(&self, name: &str) -> Option<&Wave> {
        self.waves.iter().find(|wave| wave.name == name)
    }

    pub fn wave_of(&self, topic: &str) -> Option<&Wave> {
        self.owners.of(topic).map(|index| &self.waves[index])
    }

    /// The mirror syncs the playbook's groups, whatever a wave lists.
    pub fn selects_group(&self, group: &str) -> bool {
        self.groups.matches(group) || self.waves_listing(group).next().is_some()
    }

    /// The waves whose own `groups` take this group.
    pub fn waves_listing(&self, group: &str) -> impl Iterator<Item = &Wave> {
        let mut indexes = self.owners.lists.groups.matching(group);
        if self.groups.patterns.exclude().find(group).is_some() {
            indexes.clear();
        }
        indexes.into_iter().map(|index| &self.waves[index])
    }

    /// The patterns in the waves' `topics` that match none of these, each with its wave.
    pub fn unmatched_in_waves<'a>(
        &self,
        topics: impl IntoIterator<Item = &'a str>,
    ) -> Vec<(&Wave, &str)> {
        let unmatched = self.owners.lists.topics.unmatched(topics).into_iter();
        unmatched.map(|(index, pattern)| (&self.waves[index], pattern)).collect()
    }

    /// The playbook as a wave's steps see it.
    pub fn in_wave(&self, name: Option<&str>) -> Self {
        match name.and_then(|name| self.wave_named(name)).cloned() {
            Some(Wave { name, topics, groups, .. }) => {
                Self { topics, groups, wave: Some(name), ..self.clone() }
            }
            None => self.clone(),
        }
    }

    /// The playbook in which each `kept` topic is in the wave of that name, and a wave that has
    /// been cut has no others. A topic that came too late for its wave is then there for the next.
    pub fn with_topics_kept<'a>(
        &self,
        kept: impl Iterator<Item = (&'a str, &'a str)>,
        is_cut: impl Fn(&String) -> bool,
    ) -> Self {
        let indexes: HashMap<_, _> = self.waves.iter().map(|it| &*it.name).zip(0..).collect();
        let kept = kept.filter_map(|(topic, wave)| Some((topic.to_owned(), *indexes.get(wave)?)));
        let owners = Arc::new(Owners {
            lists: self.owners.lists.clone(),
            kept: kept.collect(),
            is_cut: self.waves.iter().map(|wave| is_cut(&wave.name)).collect(),
        });
        Self { waves: wave::share_out(&self.waves, &owners), owners, ..self.clone() }
    }

    /// The patterns of new topics that `topics.include` may match, and that are not for this wave.
    /// Plain names are left out, since those topics exist, and there may be thousands.
    pub fn left_to_others(&self) -> String {
        let is_open = |pattern: &&str| pattern.contains(['*', '+', '?', '[', '(', '{', '|']);
        let takes_new = Patterns::split(&self.topics.include).any(|it| is_open(&it));
        let earlier = self
            .waves
            .iter()
            .take_while(|it| self.wave.as_ref().is_some_and(|own| *own != it.name));
        let theirs =
            earlier.filter(|_| takes_new).flat_map(|it| Patterns::split(&it.topics.include));
        Vec::from_iter(Patterns::split(&self.topics.exclude).chain(theirs.filter(is_open)))
            .join(",")
    }

    /// Returns the same playbook, toward another cluster.
    pub fn toward(&self, destination: Endpoint) -> Self {
        Self { destination, ..self.clone() }
    }

    /// The steps of this wave, or those outside all waves.
    pub fn steps_of(&self, wave: Option<&str>) -> impl Iterator<Item = &Step> {
        let range = match wave {
            Some(name) => self.wave_named(name).map_or(0..0, |wave| wave.steps.clone()),
            None => 0..self.steps.len(),
        };
        self.steps[range].iter().filter(move |step| step.wave.as_deref() == wave)
    }

    /// The steps that a run of the `chosen` wave does: its own, and those before the first wave.
    /// With `None`, they are all steps.
    pub fn steps_for(&self, chosen: Option<&String>) -> impl Iterator<Item = &Step> + Clone {
        let leading = self.leading_steps().len();
        let steps = self.steps.iter();
        steps.filter(move |step| step.number <= leading || covers(chosen, step.wave.as_ref()))
    }

    /// The steps before the first wave, or all if there is none.
    pub fn leading_steps(&self) -> &[Step] {
        &self.steps[..self.waves.first().map_or(self.steps.len(), |wave| wave.steps.start)]
    }

    /// The steps after the last wave.
    pub fn trailing_steps(&self) -> &[Step] {
        &self.steps[self.waves.last().map_or(self.steps.len(), |wave| wave.steps.end)..]
    }

    /// Returns each `stop_mirror` and `switch_over`, with its wave.
    pub fn stops(&self) -> impl Iterator<Item = (Option<&String>, &StopOptions)> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::StopMirror(stop) | Action::SwitchOver { stop, .. } => {
                Some((step.wave.as_ref(), stop))
            }
            _ => None,
        })
    }

    /// Whether a `preflight` step ignores this code.
    pub fn ignores(&self, code: &str) -> bool {
        self.actions().any(|it| matches!(it, Action::Preflight { ignore } if ignore.contains(code)))
    }

    /// What is cut over at one time: each wave, or else the whole.
    pub fn parts(&self) -> Vec<Self> {
        if self.waves.is_empty() {
            return vec![self.clone()];
        }
        self.waves.iter().map(|wave| self.in_wave(Some(&wave.name))).collect()
    }

    pub fn pauses(&self) -> impl Iterator<Item = Pause> {
        pause::find(&self.steps)
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.iter().map(|step| &step.action)
    }

    /// Whether some `verify_data` has librdkafka read every record.
    pub fn is_deep(&self) -> bool {
        self.actions().any(|it| matches!(it, Action::VerifyData { deep: true, .. }))
    }

    /// What `create_mirror` sets a mirror setting to.
    pub fn mirror_setting(&self, key: &str) -> Option<&str> {
        self.actions().find_map(|action| match action {
            Action::CreateMirror { config } => {
                config.get(key).or(config.get(&format!("mirror.{key}"))).map(String::as_str)
            }
            _ => None,
        })
    }

    /// The limit under which the bulk is copied.
    pub fn throttle(&self) -> Option<u64> {
        let before_waiting = self.steps.iter().take_while(|step| !step.name.starts_with("wait_"));
        let rates = before_waiting.filter_map(|step| match step.action {
            Action::Throttle { rate } => Some(rate),
            _ => None,
        });
        rates.last().flatten()
    }

    fn read(path: &Path, digest: u128, root: Field<'_>) -> Result<Self, Mistake> {
        let keys = root.keys(&[
            "name",
            "source",
            "destination",
            "topics",
            "groups",
            "patience",
            "max_pause",
            "accept",
            "steps",
        ])?;
        let name = read_name(keys.required("name", "old-to-new")?)?;
        let endpoint = |side: Side| {
            let field = keys.required(side.name(), "{ bootstrap: \"host:9092\" }")?;
            Endpoint::read(field, folder_of(path))
        };
        let source = endpoint(Side::Source)?;
        let destination = endpoint(Side::Destination)?;
        destination.refuse_overlap_with(&source)?;
        let topics = Filter::topics(keys.get("topics"))?;
        let groups = Filter::groups(keys.get("groups"))?;

        let patience = keys.or("patience", DEFAULT_PATIENCE, Field::duration)?;
        let max_pause = keys.or("max_pause", None, |field| match field.duration()? {
            Duration::ZERO => {
                Err(field.mistake("`max_pause` is zero", "Allow some time, like 5m."))
            }
            limit => Ok(Some(limit)),
        })?;

        let accept = keys.or("accept", Accept::default(), Accept::read)?;

        let list = keys.required("steps", "[create_mirror, discover_topics]")?;
        let (mut steps, waves) = wave::read_steps(list, &topics, &groups)?;
        if steps.is_empty() || steps.len() > MAX_STEPS {
            let problem = format!("`steps` must list from 1 to {MAX_STEPS} steps");
            return Err(list.mistake(problem, "A migration starts with `- create_mirror`."));
        }
        order::check(&steps)?;
        // These steps hand a filter to the mirror, so the filter is part of what they say.
        for step in &mut steps {
            match step.action {
                Action::CreateMirror { .. } => step.depend_on(&groups.to_string()),
                Action::DiscoverTopics { .. } => step.depend_on(&topics.to_string()),
                _ => {}
            }
        }
        let owners = Arc::new(wave::owners(&waves, list.line())?);
        Ok(Self {
            path: path.to_owned(),
            digest,
            name,
            source,
            destination,
            topics,
            groups,
            patience,
            max_pause,
            accept,
            steps: steps.into(),
            waves: wave::share_out(&waves, &owners),
            owners,
            wave: None,
        })
    }
}

/// It stops just past the largest size that a playbook may have.
pub fn read_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(yaml::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The name also becomes a folder's.
fn read_name(field: Field<'_>) -> Result<String, Mistake> {
    let name = field.text()?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if name.len() > MAX_NAME_LENGTH || name.starts_with('.') || !name.chars().all(is_allowed) {
        return Err(field.mistake(
            format!("`{}` cannot be a mirror's name", mistake::shortened(&name)),
            format!("Use up to {MAX_NAME_LENGTH} ASCII letters, digits, `-`, `_` and inner `.`."),
        ));
    }
    Ok(name)
}
