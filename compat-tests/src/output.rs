//! What programs print, kept in files and shown when a test fails.

use std::fmt;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};

use crate::Scratch;

const TAIL_LINES: usize = 60;

static SHOW_LOGS: AtomicBool = AtomicBool::new(true);

/// Stops programs from printing their logs when dropped. The test runner holds those back unless
/// the test fails; anything else that uses this library may want to call this.
pub fn hide_logs() {
    SHOW_LOGS.store(false, Ordering::Relaxed);
}

/// How a program ended.
#[derive(Debug, Clone)]
pub struct Output {
    name: String,
    /// 128 plus the signal's number if a signal ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Fails, showing what the program printed, unless it exited 0.
    pub fn success(self) -> Result<Self> {
        self.exited(0)
    }

    pub fn exited(self, code: i32) -> Result<Self> {
        ensure!(self.code == code, "expected exit code {code}, but {self}");
        Ok(self)
    }

    /// Both streams.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, code, stdout, stderr } = self;
        write!(f, "`{name}` exited with {code}:\n{}{}", tail(stdout), tail(stderr))
    }
}

/// The files behind a running program's standard streams.
#[derive(Debug)]
pub(crate) struct Streams {
    name: String,
    folder: Scratch,
    /// Once the caller holds the [`Output`], showing it is the caller's business.
    handed_over: bool,
}

impl Streams {
    pub fn new(name: String, input: &str) -> Result<Self> {
        let folder = Scratch::new()?;
        folder.write("stdin", input)?;
        folder.write("stdout", "")?;
        folder.write("stderr", "")?;
        Ok(Self { name, folder, handed_over: false })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn folder(&self) -> &Scratch {
        &self.folder
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    pub fn finish(&mut self, code: i32) -> Output {
        self.handed_over = true;
        Output { name: self.name.clone(), code, stdout: self.stdout(), stderr: self.stderr() }
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.file(stream)).unwrap_or_default()).into()
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        if !self.handed_over && SHOW_LOGS.load(Ordering::Relaxed) {
            eprint!("---- log of {}\n{}{}", self.name, tail(&self.stdout()), tail(&self.stderr()));
        }
    }
}

fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    let wanted = std::env::var("FERRY_LOG_LINES").ok().and_then(|count| count.parse().ok());
    lines[lines.len().saturating_sub(wanted.unwrap_or(TAIL_LINES))..]
        .iter()
        .map(|line| format!("  {line}\n"))
        .collect()
}
