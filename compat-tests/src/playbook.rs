//! `migrate`, run as a user runs it.

use anyhow::Result;
use tokio::process::Command;

use crate::{Output, Process, Scratch, binary};

/// A playbook in a folder of its own, where its `run` steps run and its journal is kept.
#[derive(Debug)]
pub struct Playbook {
    folder: Scratch,
}

impl Playbook {
    /// The playbook's name, which is also its mirror's.
    pub const NAME: &str = "move";
    const FILE: &str = "playbook.yaml";

    /// Each step is one line of YAML, such as `stop_mirror: { force: true }`.
    pub fn new(source: &str, destination: &str, steps: &[&str]) -> Result<Self> {
        let steps: String = steps.iter().map(|step| format!("  - {step}\n")).collect();
        Self::from_yaml(&format!(
            "name: {}\nsource:\n  bootstrap: {source}\ndestination:\n  bootstrap: {destination}\n\
             steps:\n{steps}",
            Self::NAME
        ))
    }

    pub fn from_yaml(yaml: &str) -> Result<Self> {
        let folder = Scratch::new()?;
        folder.write(Self::FILE, yaml)?;
        Ok(Self { folder })
    }

    /// The playbook that `migrate init` writes, after `edit`.
    pub async fn init(
        source: &str,
        destination: &str,
        edit: impl FnOnce(&str) -> String,
    ) -> Result<Self> {
        let this = Self { folder: Scratch::new()? };
        let arguments = ["init", "--source", source, "--destination", destination, "--output"];
        this.migrate(&arguments).await?.success()?;
        let written = std::fs::read_to_string(this.folder.file(Self::FILE))?;
        this.folder.write(Self::FILE, edit(&written))?;
        Ok(this)
    }

    /// A step that holds the playbook until the test writes `name` in its [`Self::folder`].
    pub fn wait_for_file(name: &str) -> String {
        format!("run: 'for _ in $(seq 3000); do test -e {name} && exit; sleep 0.1; done; false'")
    }

    pub fn folder(&self) -> &Scratch {
        &self.folder
    }

    /// Runs `migrate ARGUMENTS PLAYBOOK` to its end, whatever its exit code.
    pub async fn migrate(&self, arguments: &[&str]) -> Result<Output> {
        self.spawn_migrate(arguments)?.wait().await
    }

    pub fn spawn_migrate(&self, arguments: &[&str]) -> Result<Process> {
        let mut command = Command::new(binary("migrate")?);
        command.args(arguments).arg(Self::FILE).current_dir(self.folder.path());
        Process::spawn(command)
    }
}
