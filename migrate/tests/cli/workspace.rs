//! A folder with a playbook, and the binary at work in it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use ferry_client::NewTopic;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::cluster::{TestCluster, wait_until};

pub const START: &str = "create_mirror, discover_topics, wait_for_zero_lag: {quiet_for: 0s}";
pub const JOURNAL: &str = ".migrate/m/journal.jsonl";

pub struct Workspace {
    folder: TempDir,
    pub source: String,
    pub destination: String,
    /// For `RUST_LOG`.
    pub log: &'static str,
}

/// The source has `orders`, with 100 and 40 records, and `billing` stands at 50 and 40 in it.
pub fn shop() -> (Workspace, TestCluster, TestCluster) {
    shop_with(&[])
}

pub fn shop_with(settings: &[(&str, &str)]) -> (Workspace, TestCluster, TestCluster) {
    let (old, new) = (TestCluster::start_with(settings), TestCluster::start_with(settings));
    old.create(NewTopic::new("orders", 2, 1));
    for (partition, records, position) in [(0, 100, 50), (1, 40, 40)] {
        old.write("orders", partition, records);
        old.commit("billing", "orders", partition, position);
    }
    (Workspace::new(&old.address, &new.address), old, new)
}

/// The source has `a`, `b` and `c`, with 10 records each, and `reads-a` and so on stand at 4.
pub fn teams(settings: &[(&str, &str)]) -> (Workspace, TestCluster, TestCluster) {
    let (old, new) = (TestCluster::start_with(settings), TestCluster::start_with(settings));
    for topic in ["a", "b", "c"] {
        old.create(NewTopic::new(topic, 1, 1));
        old.write(topic, 0, 10);
        old.commit(&format!("reads-{topic}"), topic, 0, 4);
    }
    (Workspace::new(&old.address, &new.address), old, new)
}

/// A wave that does `before`, and then cuts over. Without `topics` it takes the rest.
pub fn wave(name: &str, topics: &str, before: &str) -> String {
    let topics = if topics.is_empty() { String::new() } else { format!("topics: [{topics}], ") };
    let cutover = "fence_source: {quiet_for: 0s}, verify_data, stop_mirror, verify_groups";
    format!("wave: {{name: {name}, owner: team {name}, {topics}steps: [{before} {cutover}]}}")
}

impl Workspace {
    pub fn new(source: &str, destination: &str) -> Self {
        let folder = TempDir::new().unwrap();
        Self { folder, source: source.to_owned(), destination: destination.to_owned(), log: "off" }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes `p.yaml`, with `extra` at its top level.
    pub fn playbook_with(&self, extra: &str, steps: &str) -> &Self {
        let sides = "source:\n  bootstrap: ${SOURCE}\ndestination:\n  bootstrap: ${DESTINATION}";
        self.write("p.yaml", format!("name: m\n{sides}\nsteps: [{steps}]\n{extra}\n"));
        self
    }

    pub fn playbook(&self, steps: &str) -> &Self {
        self.playbook_with("", steps)
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let child = Command::new(env!("CARGO_BIN_EXE_migrate"))
            .arg("--json")
            .args(arguments)
            .current_dir(&self.folder)
            .env("SOURCE", &self.source)
            .env("DESTINATION", &self.destination)
            .env("EMPTY", "")
            .env("RUST_LOG", self.log)
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        Process { child, stdout, stderr }
    }

    pub fn migrate(&self, arguments: &[&str]) -> Output {
        self.spawn(arguments).finish()
    }

    pub fn run(&self) -> Output {
        self.migrate(&["run", "p.yaml"])
    }

    /// Any command, about one wave. It answers yes where there is a question.
    pub fn in_wave(&self, command: &str, wave: &str) -> Output {
        let yes = ["--yes"].into_iter().filter(|_| ["run", "rollback"].contains(&command));
        self.migrate(&Vec::from_iter([command, "p.yaml", "--wave", wave].into_iter().chain(yes)))
    }

    /// The migration's report, or a wave's.
    pub fn report(&self, wave: Option<&str>) -> Value {
        let folder = wave.map(|wave| format!("waves/{wave}/")).unwrap_or_default();
        serde_json::from_str(&self.read(&format!(".migrate/m/{folder}report.json"))).unwrap()
    }

    pub fn verify(&self) -> Output {
        self.migrate(&["verify", "p.yaml"])
    }

    pub fn status(&self) -> Output {
        self.migrate(&["status", "p.yaml"])
    }
}

pub struct Process {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn text(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn wait_for(&self, text: &str) {
        wait_until(text, || {
            let has_failed =
                fs::read_to_string(&self.stdout).unwrap().contains(r#""event":"failed""#);
            let has_come = self.text().contains(text);
            assert!(has_come || !has_failed, "no {text:?} in\n{}", self.text());
            has_come
        });
    }

    pub fn finish(mut self) -> Output {
        wait_until("migrate exits", || self.child.try_wait().unwrap().is_some());
        let stdout = fs::read_to_string(&self.stdout).unwrap();
        Output {
            code: self.child.wait().unwrap().code(),
            events: stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect(),
            text: fs::read_to_string(&self.stderr).unwrap(),
        }
    }
}

/// As `kill -9` does.
impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

pub struct Output {
    code: Option<i32>,
    events: Vec<Value>,
    /// What people see.
    pub text: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}", self.text);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.text.contains(text), "no {text:?} in\n{}", self.text);
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.text.contains(text), "{text:?} in\n{}", self.text);
        self
    }

    pub fn events(&self, name: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["event"] == name).collect()
    }

    /// Exactly one finding, with this place in its JSON and in its words.
    #[track_caller]
    pub fn finds(self, topic: &str, partition: i32, offset: i64) -> Self {
        let findings = self.events("finding");
        let places: Vec<_> =
            findings.iter().map(|it| [&it["topic"], &it["partition"], &it["offset"]]).collect();
        let expected: [Value; 3] = [topic.into(), partition.into(), offset.into()];
        assert_eq!(places, [expected.each_ref()], "\n{}", self.text);
        self.says(&format!("topic {topic}, partition {partition}, offset {offset}: "))
    }

    #[track_caller]
    pub fn advises(self, severity: &str, code: &str, text: &str) -> Self {
        let is_it = |it: &&Value| {
            it["severity"] == severity
                && it["code"] == code
                && it["message"].to_string().contains(text)
        };
        assert!(
            self.events("advice").iter().any(is_it),
            "no {severity} {text:?} in\n{}",
            self.text
        );
        self
    }

    /// The open findings are just these, each with its code and its subject.
    #[track_caller]
    pub fn leaves_open(self, expected: &[(&str, &str)]) -> Self {
        let findings = self.events("finding");
        let found =
            findings.iter().map(|it| ["code", "subject"].map(|key| it[key].as_str().unwrap_or("")));
        let found: BTreeSet<_> = found.map(|[code, subject]| (code, subject)).collect();
        assert_eq!(found, expected.iter().copied().collect(), "\n{}", self.text);
        self.exits(3)
    }

    /// The lines that the error says to paste into the playbook.
    pub fn lines_to_accept(&self) -> &str {
        let from = &self.text[self.text.find("\naccept:\n").expect(&self.text)..];
        let lines = from.split_inclusive('\n').take_while(|line| !line.contains("next:"));
        &from[..lines.map(str::len).sum()]
    }

    /// `part` is `proven`, `warnings` or `not_checked`.
    #[track_caller]
    pub fn sums_up(self, part: &str, text: &str) -> Self {
        let lines = self.events("summary")[0][part].to_string();
        assert!(lines.contains(text), "no {text:?} under {part} in\n{}", self.text);
        self
    }
}
