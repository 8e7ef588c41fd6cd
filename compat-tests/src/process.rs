//! Programs that run beside the tests, outside a container: Ferry's own, and other clients.

use std::fs::{File, OpenOptions};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use crate::output::Streams;
use crate::wait::while_running;
use crate::{Output, PATIENCE, Usage, eventually};

/// A program in the background. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    command: Command,
    streams: Streams,
}

impl Process {
    pub fn spawn(mut command: Command) -> Result<Self> {
        let words = command.as_std();
        let program = Path::new(words.get_program()).file_name().into_iter();
        let name: Vec<_> = program.chain(words.get_args()).map(|w| w.to_string_lossy()).collect();
        let streams = Streams::new(name.join(" "), "")?;
        let append = |stream| OpenOptions::new().append(true).open(streams.folder().file(stream));
        command
            .stdin(File::open(streams.folder().file("stdin"))?)
            .stdout(append("stdout")?)
            .stderr(append("stderr")?)
            .kill_on_drop(true);
        let child = command.spawn().with_context(|| format!("cannot run `{}`", streams.name()))?;
        Ok(Self { child, command, streams })
    }

    /// Runs it to its end, whatever its exit code.
    pub async fn run(command: Command) -> Result<Output> {
        Self::spawn(command)?.wait().await
    }

    /// All that it has printed so far, across restarts.
    pub fn stdout(&self) -> String {
        self.streams.stdout()
    }

    /// Its log so far, across restarts.
    pub fn stderr(&self) -> String {
        self.streams.stderr()
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_none())
    }

    /// Like [`crate::eventually`], but fails at once if this program ends.
    pub async fn until<T>(
        &mut self,
        what: &str,
        attempt: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let name = self.streams.name().to_owned();
        while_running(&name, async || self.is_running(), what, attempt).await
    }

    pub async fn wait(mut self) -> Result<Output> {
        let code = self.exit_code().await?;
        Ok(self.streams.finish(code))
    }

    /// Sends SIGTERM and returns the exit code.
    pub async fn stop(&mut self) -> Result<i32> {
        self.signal(Signal::TERM)?;
        self.exit_code().await
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(i32::try_from(self.pid()?)?).context("a child has process id 0")?;
        Ok(kill_process(pid, signal)?)
    }

    /// Sends SIGSTOP, and waits for it to take effect. On a busy machine, threads run on until the
    /// one that has the signal gets its turn.
    pub async fn freeze(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        let threads = format!("/proc/{}/task", self.pid()?);
        eventually("every thread to stop", async || {
            for thread in std::fs::read_dir(&threads)? {
                let status = std::fs::read_to_string(thread?.path().join("status"))?;
                ensure!(status.contains("State:\tT"), "one of `{}` runs", self.streams.name());
            }
            Ok(())
        })
        .await
    }

    /// Sends SIGKILL and waits for the end. Fails if the program had ended by itself.
    pub async fn kill(&mut self) -> Result<()> {
        ensure!(self.is_running()?, "`{}` ended by itself", self.streams.name());
        Ok(self.child.kill().await?)
    }

    /// Runs the same command line again, after [`Self::stop`] or [`Self::kill`].
    pub fn restart(&mut self) -> Result<()> {
        ensure!(!self.is_running()?, "`{}` is still running", self.streams.name());
        self.child = self.command.spawn()?;
        Ok(())
    }

    pub fn usage(&self) -> Result<Usage> {
        Usage::of_process(self.pid()?)
    }

    /// What the process list shows of it and of its children.
    pub fn command_lines(&self) -> Result<String> {
        let pid = self.pid()?.to_string();
        let mut ps = std::process::Command::new("ps");
        let listed = ps.args(["-ww", "-o", "args=", "--pid", &pid, "--ppid", &pid]).output()?;
        Ok(String::from_utf8(listed.stdout)?)
    }

    fn pid(&self) -> Result<u32> {
        self.child.id().with_context(|| format!("`{}` has ended", self.streams.name()))
    }

    async fn exit_code(&mut self) -> Result<i32> {
        let status = tokio::time::timeout(PATIENCE, self.child.wait())
            .await
            .with_context(|| format!("gave up waiting for `{}` to end", self.streams.name()))??;
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()))
    }
}

/// The body of a successful answer from one of the test's own servers.
pub async fn curl(url: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("curl");
    command.args(["--disable", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*"]);
    command.args(arguments).arg(url);
    Ok(Process::run(command).await?.success()?.stdout)
}

/// One of Ferry's programs, from the same build as the running test or benchmark.
pub fn binary(name: &str) -> Result<PathBuf> {
    let running = std::env::current_exe()?;
    // Tests are one folder deeper than programs.
    let mut candidates = running.ancestors().skip(1).take(2).map(|folder| folder.join(name));
    candidates
        .find(|path| path.is_file())
        .with_context(|| format!("`{name}` is not built; `compat-tests/run` builds it"))
}
