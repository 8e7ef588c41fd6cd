//! Java programs, each in a container with one Kafka release on its class path.

use std::fmt;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::process::{getgid, getuid};
use testcontainers::core::{ExecCommand, Mount};
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};

use crate::output::Streams;
use crate::wait::while_running;
use crate::{Output, PATIENCE, Usage, eventually, scratch};

/// A Kafka release that has a line in `docker/kafka/versions`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u8, pub u8, pub u8);

pub const KAFKA_2_1: Version = Version(2, 1, 1);
pub const KAFKA_2_4: Version = Version(2, 4, 1);
pub const KAFKA_2_8: Version = Version(2, 8, 2);
pub const KAFKA_3_9: Version = Version(3, 9, 1);
pub const KAFKA_4_1: Version = Version(4, 1, 1);
pub const KAFKA_4_4: Version = Version(4, 4, 0);

impl Version {
    /// Its `authorizer.class.name` in the tests' clusters. Ferry takes Kafka 4's.
    pub const fn authorizer(self) -> &'static str {
        match self {
            KAFKA_2_1 => "kafka.security.auth.SimpleAclAuthorizer",
            Self(..4, ..) => "kafka.security.authorizer.AclAuthorizer",
            _ => "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// A Java command line. The program shares our network, our user and all [`crate::Scratch`] folders.
#[derive(Debug, Clone)]
pub struct Java {
    version: Version,
    main: String,
    arguments: Vec<String>,
    jvm_options: Option<String>,
    input: String,
}

impl Java {
    /// `main` is a class, or the name of a file in `compat-tests/java`, such as `ReadGroup.java`.
    pub fn new(version: Version, main: &str) -> Self {
        let (arguments, jvm_options, input) = Default::default();
        Self { version, main: main.into(), arguments, jvm_options, input }
    }

    /// One of Kafka 4.4's tools, named from `org.apache.kafka.tools` on.
    pub fn tool(name: &str) -> Self {
        Self::new(KAFKA_4_4, &format!("org.apache.kafka.tools.{name}"))
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl ToString>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.to_string()));
        self
    }

    pub fn stdin(mut self, input: impl Into<String>) -> Self {
        self.input = input.into();
        self
    }

    /// Replaces the default flags, which make a small JVM that starts quickly.
    pub fn jvm_options(mut self, options: &str) -> Self {
        self.jvm_options = Some(options.into());
        self
    }

    /// Runs it to its end, whatever its exit code.
    pub async fn run(self) -> Result<Output> {
        self.spawn().await?.wait().await
    }

    pub async fn spawn(self) -> Result<Jvm> {
        let streams =
            Streams::new(format!("{} of Kafka {}", self.main, self.version), &self.input)?;
        let main = if self.main.ends_with(".java") {
            let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("java").join(&self.main);
            let text = fs::read(&source).with_context(|| format!("no {}", source.display()))?;
            streams.folder().write(&self.main, text)?
        } else {
            self.main
        };
        let shared = scratch::root().display().to_string();
        let redirect = r#"exec kafka-run "$@" <stdin >>stdout 2>>stderr"#;
        let command = ["-c", redirect, "sh", &main].map(String::from).into_iter();
        let mut request = GenericImage::new("ferry-test-kafka", &self.version.to_string())
            .with_entrypoint("sh")
            .with_cmd(command.chain(self.arguments))
            .with_network("host")
            // Java looks up its own host name, and this one needs no name server.
            .with_hostname("localhost")
            .with_user(format!("{}:{}", getuid().as_raw(), getgid().as_raw()))
            .with_mount(Mount::bind_mount(&shared, &shared))
            .with_working_dir(streams.folder().path().display().to_string())
            // By this label `compat-tests/run` removes what an interrupted run leaves.
            .with_label("ferry.scratch", &shared)
            .with_startup_timeout(PATIENCE);
        if let Some(options) = self.jvm_options {
            request = request.with_env_var("JAVA_OPTIONS", options);
        }
        let container = request.start().await.with_context(|| {
            format!("cannot start {}; `compat-tests/run` builds the images", streams.name())
        })?;
        Ok(Jvm { container, streams })
    }
}

/// A Java program in the background. Dropping it removes its container.
#[derive(Debug)]
pub struct Jvm {
    container: ContainerAsync<GenericImage>,
    streams: Streams,
}

impl Jvm {
    /// All that it has printed so far, across restarts.
    pub fn stdout(&self) -> String {
        self.streams.stdout()
    }

    /// Its log so far, across restarts.
    pub fn stderr(&self) -> String {
        self.streams.stderr()
    }

    pub async fn is_running(&self) -> Result<bool> {
        Ok(self.container.is_running().await?)
    }

    /// Like [`eventually`], but fails at once if this program ends.
    pub async fn until<T>(&self, what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        while_running(self.streams.name(), async || self.is_running().await, what, attempt).await
    }

    pub async fn wait(mut self) -> Result<Output> {
        let code = self.exit_code().await?;
        Ok(self.streams.finish(code))
    }

    /// Sends SIGTERM and waits for the end.
    pub async fn stop(&self) -> Result<()> {
        self.container.stop_with_timeout(Some(i32::try_from(PATIENCE.as_secs())?)).await?;
        self.exit_code().await.map(drop)
    }

    /// Sends SIGKILL and waits for the end.
    pub async fn kill(&self) -> Result<()> {
        // The engine's own "stop" would send SIGTERM first, and let shutdown hooks begin.
        let engine = testcontainers::core::client::docker_client_instance().await?;
        let signalled = engine.kill_container(self.container.id(), None).await;
        if self.is_running().await? {
            signalled?;
        }
        self.exit_code().await.map(drop)
    }

    /// Freezes it until [`Self::resume`].
    pub async fn pause(&self) -> Result<()> {
        Ok(self.container.pause().await?)
    }

    pub async fn resume(&self) -> Result<()> {
        Ok(self.container.unpause().await?)
    }

    /// Runs the same command line again, after [`Self::stop`] or [`Self::kill`].
    pub async fn restart(&self) -> Result<()> {
        ensure!(!self.is_running().await?, "{} is still running", self.streams.name());
        Ok(self.container.start().await?)
    }

    pub async fn usage(&self) -> Result<Usage> {
        let read = ExecCommand::new(["cat", "/proc/1/stat", "/proc/1/status"]);
        let text = self.container.exec(read).await?.stdout_to_vec().await?;
        Usage::parse(&String::from_utf8_lossy(&text))
    }

    async fn exit_code(&self) -> Result<i32> {
        let ended = async || self.container.exit_code().await?.context("it is still running");
        Ok(i32::try_from(eventually(&format!("{} to end", self.streams.name()), ended).await?)?)
    }
}
