//! Reads and validates a playbook. Nothing here touches a cluster.

mod accept;
mod field;
mod filter;
mod mistake;
mod options;
mod order;
mod owners;
mod pause;
mod side;
mod step;
#[cfg(test)]
mod tests;
mod wave;
mod yaml;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use accept::Accept;
pub use field::Environment;
pub use filter::{Filter, list_of_names};
pub use mistake::Mistake;
pub use options::{CATCH_UP_TIMEOUT, DEFAULT_RATE, VERIFY_DATA_TIMEOUT};
pub use pause::Pause;
pub use side::{Endpoint, Side};
pub use step::{Action, FenceMethod, FenceOptions, Names, RetireOptions, Step, StopOptions};
pub use wave::{MAX_OWNER_LENGTH, MAX_WAVES, Wave};

use crate::failure::{Failure, Result};
use field::Field;
use owners::Owners;

/// Time for a broker to be missed, and to start again.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(5 * 60);
const MAX_STEPS: usize = 20_000;
const MAX_NAME_LENGTH: usize = 200;

#[derive(Clone)]
pub struct Playbook {
    /// As the user gave it, so that messages can repeat it.
    pub path: PathBuf,
    /// Also the mirror's name.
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
    /// Set if `topics` and `groups` are those of a wave.
    pub wave: Option<String>,
}

impl Playbook {
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = read_file(path).map_err(|error| {
            Failure::bad_input(format!("cannot read the playbook {}: {error}", path.display()))
                .remedy("Give the path of a playbook, such as playbooks/minimal.yaml.")
        })?;
        Self::parse(path, &bytes, &|name| std::env::var(name).ok())
    }

    /// The name in a playbook, which need not be valid otherwise.
    pub fn name_in(path: &Path) -> Option<String> {
        let node = yaml::parse(&read_file(path).ok()?).ok()?;
        let root = Field { name: "playbook", node: &node, environment: &|_| None };
        root.child(root.entries("name").ok()?.iter().find(|entry| entry.key == "name")?).text().ok()
    }

    pub fn parse(path: &Path, bytes: &[u8], environment: Environment<'_>) -> Result<Self> {
        yaml::parse(bytes)
            .and_then(|node| Self::read(path, Field { name: "playbook", node: &node, environment }))
            .map_err(|mistake| Failure::in_playbook(path, mistake))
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
        self.owners.of(topic).map(|place| &self.waves[place])
    }

    /// The mirror syncs the playbook's groups, whatever a wave lists.
    pub fn selects_group(&self, group: &str) -> bool {
        self.groups.matches(group) || self.waves_listing(group).next().is_some()
    }

    /// The waves whose own `groups` take this group.
    pub fn waves_listing(&self, group: &str) -> impl Iterator<Item = &Wave> {
        let mut places = self.owners.lists.groups.matching(group);
        if self.groups.patterns.exclude().find(group).is_some() {
            places.clear();
        }
        places.into_iter().map(|place| &self.waves[place])
    }

    /// The patterns in the waves' `topics` that match none of these, each with its wave.
    pub fn unmatched_in_waves<'a>(
        &self,
        topics: impl IntoIterator<Item = &'a str>,
    ) -> Vec<(&Wave, &str)> {
        let unmatched = self.owners.lists.topics.unmatched(topics).into_iter();
        unmatched.map(|(place, pattern)| (&self.waves[place], pattern)).collect()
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
        let places: HashMap<_, _> = self.waves.iter().map(|it| &*it.name).zip(0..).collect();
        let kept = kept.filter_map(|(topic, wave)| Some((topic.to_owned(), *places.get(wave)?)));
        let owners = Arc::new(Owners {
            lists: self.owners.lists.clone(),
            kept: kept.collect(),
            is_cut: self.waves.iter().map(|wave| is_cut(&wave.name)).collect(),
        });
        Self { waves: wave::share_out(&self.waves, &owners), owners, ..self.clone() }
    }

    /// The same playbook, toward another cluster.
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

    /// The steps before the first wave, or all if there is none.
    pub fn leading_steps(&self) -> &[Step] {
        &self.steps[..self.waves.first().map_or(self.steps.len(), |wave| wave.steps.start)]
    }

    /// The steps after the last wave.
    pub fn trailing_steps(&self) -> &[Step] {
        &self.steps[self.waves.last().map_or(self.steps.len(), |wave| wave.steps.end)..]
    }

    /// Each `stop_mirror`, with its wave.
    pub fn stops(&self) -> impl Iterator<Item = (Option<&String>, &StopOptions)> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::StopMirror(options) => Some((step.wave.as_ref(), options)),
            _ => None,
        })
    }

    /// Whether a `preflight` step ignores this code.
    pub fn ignores(&self, code: &str) -> bool {
        self.actions().any(|it| matches!(it, Action::Preflight { ignore } if ignore.contains(code)))
    }

    /// What is cut over at one time: each wave, or else the whole.
    pub fn parts(&self) -> Vec<Self> {
        match self.waves.is_empty() {
            true => vec![self.clone()],
            false => self.waves.iter().map(|wave| self.in_wave(Some(&wave.name))).collect(),
        }
    }

    pub fn pauses(&self) -> impl Iterator<Item = Pause> {
        pause::find(&self.steps)
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.iter().map(|step| &step.action)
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

    fn read(path: &Path, root: Field<'_>) -> std::result::Result<Self, Mistake> {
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
        let (source, destination) = (endpoint(Side::Source)?, endpoint(Side::Destination)?);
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

fn read_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(yaml::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The name also becomes a folder's.
fn read_name(field: Field<'_>) -> std::result::Result<String, Mistake> {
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
