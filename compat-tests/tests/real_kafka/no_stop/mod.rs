//! The cutover with no stop, with real clients and a real source.

mod faults;
mod libraries;
mod rights;

use anyhow::Result;
use ferry_compat_tests::{Playbook, Process};

/// A run of `migrate` that waits between the forwarding and the switch.
pub struct Cutover {
    playbook: Playbook,
    migrate: Process,
}

impl Cutover {
    pub async fn forward(source: &str, destination: &str) -> Result<Self> {
        let steps = [
            "preflight",
            "create_mirror",
            "discover_topics",
            "forward_clients",
            &Playbook::wait_for_file("moved").replacen("for ", "touch forwarded; for ", 1),
            "wait_for_clients: { quiet_for: 1s, timeout: 4m }",
            "verify_data",
            "switch_over",
            "verify_offsets",
            "verify_groups",
            "verify_data",
            "verify_configs",
        ];
        let playbook = Playbook::new(source, destination, &steps)?;
        let mut migrate = playbook.spawn_migrate(&["run"])?;
        let forwarded = playbook.folder().file("forwarded");
        migrate.until("the forwarding", async || Ok(std::fs::metadata(&forwarded)?)).await?;
        Ok(Self { playbook, migrate })
    }

    /// Returns once the switch is made and proven.
    pub async fn switch(self) -> Result<()> {
        self.playbook.folder().write("moved", "")?;
        self.migrate.wait().await?.success().map(drop)
    }
}
