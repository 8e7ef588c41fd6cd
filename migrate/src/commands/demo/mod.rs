//! `migrate demo`: a whole migration between two embedded clusters, under live traffic.

mod shop;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use ferry_broker::{Broker, BrokerConfig};

use super::job::Job;
use super::run;
use super::signals::until_interrupted;
use crate::code;
use crate::failure::{Failure, Result};
use crate::journal::How;
use crate::playbook::Playbook;
use crate::report::{Event, Reporter};
use crate::steps::Operator;
use crate::words::count;
use shop::{RunningShop, Shop};

const PLAYBOOK_PATH: &str = "playbooks/no-stop.yaml";
const PLAYBOOK: &[u8] = include_bytes!("../../../../playbooks/no-stop.yaml");
const BROKER_SETTINGS: [(&str, &str); 3] = [
    ("group.initial.rebalance.delay.ms", "0"),
    ("offsets.topic.num.partitions", "1"),
    ("mirror.state.topic.num.partitions", "1"),
];

pub async fn demo(state_dir: Option<PathBuf>, reporter: &Reporter) -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("ferry-demo-").tempdir().map_err(failure)?;
    // The clusters are new each time, so an earlier demo's journal could only be in the way.
    let keeps_report = state_dir.is_some();
    let state_dir = match state_dir {
        Some(folder) => {
            std::fs::create_dir_all(&folder).map_err(failure)?;
            tempfile::Builder::new().prefix("demo-").tempdir_in(folder).map_err(failure)?.keep()
        }
        None => scratch.path().join("state"),
    };
    let result = until_interrupted(async {
        reporter.heading(
            "Starting two clusters, and a shop that takes and reads orders on the old one",
        );
        let old = scratch.path().join("old");
        let new = scratch.path().join("new");
        let (old, new) = tokio::try_join!(start_cluster(&old), start_cluster(&new))?;
        let source = old.bootstrap_servers();
        let destination = new.bootstrap_servers();
        let result = migrate_shop(source, destination, state_dir, keeps_report, reporter).await;
        let _ = tokio::join!(old.shutdown(), new.shutdown());
        result
    });
    // There is nothing left to resume.
    result.await.map_err(|failure| Failure { next_steps: None, ..failure })
}

async fn start_cluster(folder: &Path) -> Result<Broker> {
    let config = BrokerConfig::standalone(folder, BROKER_SETTINGS).map_err(failure)?;
    Broker::start(config).await.map_err(failure)
}

async fn migrate_shop(
    source: &str,
    destination: &str,
    state_dir: PathBuf,
    keeps_report: bool,
    reporter: &Reporter,
) -> Result<()> {
    let variables =
        |name: &str| Some(if name == "SOURCE" { source } else { destination }.to_owned());
    let path = Path::new(PLAYBOOK_PATH);
    let playbook = Playbook::parse(path, PLAYBOOK, &variables, &code::known_to_playbooks())
        .map_err(|mistake| Failure::in_playbook(path, mistake))?;
    let shop = Shop::open(&playbook.source).await?;
    let running = shop.start(source);
    running.until_read(shop::BACKLOG / 2).await?;
    reporter.note(format!("{} so far, and more arriving", count(shop.written(), "order")));

    reporter.heading(&format!("Running {PLAYBOOK_PATH}"));
    let mut operator =
        ShopOperator { shop, running: Some(running), destination, read_on_source: 0 };
    let job = Job { keeps_report, ..Job::new(playbook, Some(state_dir)) };
    run::run(&job, &mut operator, reporter).await?;

    let ShopOperator { shop, running, read_on_source: on_source, .. } = operator;
    running.ok_or_else(|| failure("the playbook never restarted the shop"))?.finish().await?;
    let written = shop.written();
    let read = shop.read();
    let (lost, repeated) = shop.lost_and_repeated();
    reporter.emit(Event::Demo {
        written,
        on_source,
        on_destination: read - on_source,
        lost,
        repeated,
    });
    match (lost, repeated) {
        (0, 0) => Ok(()),
        _ => Err(Failure::found("the shop did not read each order exactly once")),
    }
}

/// Does what the playbook's question asks for: restarts the shop against the new cluster.
struct ShopOperator<'a> {
    shop: Shop,
    running: Option<RunningShop>,
    destination: &'a str,
    read_on_source: usize,
}

impl Operator for ShopOperator<'_> {
    const HOW: How = How::YesFlag;

    async fn confirm(&mut self, question: &str, reporter: &Reporter) -> Result<String> {
        reporter.note(question);
        if let Some(running) = self.running.take() {
            running.stop().await?;
            self.read_on_source = self.shop.read();
        }
        let written = self.shop.written();
        let running = self.running.insert(self.shop.start(self.destination));
        running.until_read(written + shop::BACKLOG / 100).await?;
        Ok("the shop takes and reads orders through the new cluster".to_owned())
    }
}

fn failure(error: impl Display) -> Failure {
    Failure::unfinished(format!("the demo cannot go on: {error:#}"))
}
