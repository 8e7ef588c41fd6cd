//! One way to steer every client library.
//!
//! A driver is a thin program around one library. It is started with the bootstrap address and a
//! loopback port, connects to that port, and answers each line that it reads there with one line:
//!
//! | Command | Effect |
//! |---|---|
//! | `send TOPIC PARTITION VALUE,...` | Writes, and answers with the offsets. |
//! | `producer KIND` | Chooses the producer for `send`: `idempotent`, as at first, `default`, or `acks1` or `acks0`, which never retry. |
//! | `join MEMBER GROUP TOPIC PROTOCOL INSTANCE` | Starts a member that commits all that it reads. An instance id of `-` is none. |
//! | `leave MEMBER` | Closes that member. |
//! | `start-copier GROUP FROM TO PROTOCOL` | Starts a `read_committed` member and a transactional producer. |
//! | `copy COUNT commit` | Copies records, and their offset, in one transaction. After `abort` it rewinds. |
//!
//! Members print what happens to them: `MEMBER assigned PARTITION...`, `MEMBER revoked
//! PARTITION...`, `MEMBER read PARTITION VALUE` and `MEMBER left`.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Java, Jvm, PATIENCE, Process, Version};
use ferry_wire::{Offset, TopicPartition};
use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;
use tokio::time::timeout;

#[derive(Debug, Clone, Copy)]
pub enum Library {
    Java(Version),
    Librdkafka,
    FranzGo,
    Sarama,
    KafkaPython,
}

/// How a group shares its partitions out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// Classic, with the range assignor.
    Eager,
    /// Classic, with the cooperative sticky assignor.
    Cooperative,
    /// KIP-848.
    Consumer,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

enum Program {
    Jvm(Box<Jvm>),
    Process(Box<Process>),
}

impl Program {
    async fn spawn(library: Library, arguments: [&str; 2]) -> Result<Self> {
        let mut command = match library {
            Library::Java(version) => {
                let jvm = Java::new(version, "Driver.java").args(arguments).spawn().await?;
                return Ok(Self::Jvm(Box::new(jvm)));
            }
            Library::Librdkafka => python("librdkafka.py")?,
            Library::KafkaPython => python("kafka_python.py")?,
            Library::FranzGo => Command::new(built("franz-go")?),
            Library::Sarama => Command::new(built("sarama")?),
        };
        command.args(arguments);
        Ok(Self::Process(Box::new(Process::spawn(command)?)))
    }

    fn stdout(&self) -> String {
        match self {
            Self::Jvm(jvm) => jvm.stdout(),
            Self::Process(process) => process.stdout(),
        }
    }

    fn stderr(&self) -> String {
        match self {
            Self::Jvm(jvm) => jvm.stderr(),
            Self::Process(process) => process.stderr(),
        }
    }

    async fn until<T>(&self, what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        match self {
            Self::Jvm(jvm) => jvm.until(what, attempt).await,
            Self::Process(_) => ferry_compat_tests::eventually(what, attempt).await,
        }
    }
}

pub fn built(name: &str) -> Result<PathBuf> {
    let folder = std::env::var_os("FERRY_CLIENTS")
        .context("FERRY_CLIENTS is not set; `compat-tests/run` builds the clients and sets it")?;
    Ok(Path::new(&folder).join(name))
}

pub fn python(script: &str) -> Result<Command> {
    let mut command = Command::new(built("python/bin/python")?);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("clients/python").join(script));
    Ok(command)
}

pub struct Driver {
    program: Program,
    control: BufReader<TcpStream>,
}

impl Driver {
    pub async fn start(library: Library, bootstrap: &str) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port().to_string();
        let program = Program::spawn(library, [bootstrap, &port]).await?;
        let connects = async || listener.accept().now_or_never().context("no connection yet");
        let (control, _) = program.until("the driver to connect", connects).await??;
        Ok(Self { program, control: BufReader::new(control) })
    }

    pub async fn send(&mut self, to: &TopicPartition, values: &[String]) -> Result<Vec<Offset>> {
        let command = format!("send {} {} {}", to.topic, to.partition, values.join(","));
        let answer = self.command(&command).await?;
        answer.split_whitespace().map(|offset| Ok(Offset(offset.parse()?))).collect()
    }

    pub async fn command(&mut self, command: &str) -> Result<String> {
        self.control.write_all(format!("{command}\n").as_bytes()).await?;
        let mut answer = String::new();
        let length = timeout(PATIENCE, self.control.read_line(&mut answer))
            .await
            .with_context(|| format!("gave up waiting for `{command}`"))??;
        ensure!(length > 0, "the driver ended during `{command}`");
        Ok(answer)
    }

    /// The whole lines that members have printed.
    pub fn events(&self) -> String {
        let mut printed = self.program.stdout();
        printed.truncate(printed.rfind('\n').unwrap_or(0));
        printed
    }

    pub fn failed_commits(&self) -> usize {
        self.program.stderr().matches("will commit again").count()
    }

    pub async fn until<T>(&self, what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.program.until(what, attempt).await
    }
}
