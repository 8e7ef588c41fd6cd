//! The `migrate` binary, held between its steps by a hook that reads a line from the test.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

pub const NAME: &str = "promise";
pub const PLAYBOOK: &str = "playbook.yaml";
pub const LOG: &str = "migrate.log";
/// It stands before the first step and after each. It fails once the test closes its input.
pub const HOOK: &str = "run: read line";
/// Only a run that hangs takes this long to reach its next gap.
const PATIENCE: Duration = Duration::from_secs(240);

pub enum Progress {
    /// It waits in a hook, with this many other steps done.
    Gap(usize),
    Exit(i32),
}

pub struct Migrate {
    child: Child,
    gaps: Receiver<usize>,
    journal: PathBuf,
}

impl Migrate {
    pub fn start(folder: &Path, arguments: &[&str]) -> Self {
        let log = File::options().create(true).append(true).open(folder.join(LOG)).unwrap();
        let mut child = Command::new(env!("CARGO_BIN_EXE_migrate"))
            .args(arguments)
            .args([PLAYBOOK, "--json", "--state-dir", "state"])
            .current_dir(folder)
            .env_remove("RUST_LOG")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()
            .unwrap();
        let (sender, gaps) = mpsc::channel();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        thread::spawn(move || {
            // A kill may cut the last line short.
            let events = lines.filter_map(|line| serde_json::from_str::<Value>(&line.ok()?).ok());
            for event in events.filter(|it| it["event"] == "step_started" && it["step"] == "run") {
                _ = sender.send(event["number"].as_u64().unwrap() as usize / 2);
            }
        });
        Self { child, gaps, journal: folder.join("state/journal.jsonl") }
    }

    pub fn wait(&mut self) -> Progress {
        match self.gaps.recv_timeout(PATIENCE) {
            Ok(gap) => Progress::Gap(gap),
            Err(RecvTimeoutError::Timeout) => panic!("migrate hangs"),
            Err(RecvTimeoutError::Disconnected) => {
                Progress::Exit(self.child.wait().unwrap().code().expect("migrate crashed"))
            }
        }
    }

    pub fn go_on(&mut self) {
        writeln!(self.child.stdin.as_ref().unwrap()).unwrap();
    }

    /// Makes every hook fail, and returns the exit code.
    pub fn finish(mut self) -> i32 {
        self.child.stdin = None;
        loop {
            if let Progress::Exit(code) = self.wait() {
                return code;
            }
        }
    }

    /// Kills it once it has written that many more lines to its journal, or has reached a gap.
    /// Returns its exit code if it has ended before that.
    pub fn kill_after(mut self, entries: usize) -> Option<i32> {
        let written = || fs::read_to_string(&self.journal).unwrap_or_default().lines().count();
        let (goal, began) = (written() + entries, Instant::now());
        while written() < goal {
            assert!(began.elapsed() < PATIENCE, "migrate hangs");
            match self.gaps.recv_timeout(Duration::from_millis(3)) {
                Ok(_) => break,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Some(self.finish()),
            }
        }
        self.child.kill().unwrap();
        None
    }
}

/// As `kill -9` does. A hook that is left behind ends with its input.
impl Drop for Migrate {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}
