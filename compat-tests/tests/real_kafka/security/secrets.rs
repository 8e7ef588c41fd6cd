//! What an onlooker sees of a secured cluster while its mirror holds a password.

use anyhow::{Context, Result, ensure};
use ferry_client::{Cluster, ConfigResource, NewTopic};
use ferry_compat_tests::{Ferry, Playbook, curl};
use ferry_wire::NodeId;
use regex::Regex;

use super::{PASSWORD, Stores, secured_ferry};

async fn metrics(node: &Ferry) -> Result<String> {
    let log = node.log();
    let address = Regex::new(r"metrics\W+(127\.0\.0\.1:\d+)")?.captures(&log);
    let url = format!("http://{}/metrics", &address.context("no metrics in the log")?[1]);
    curl(&url, &[]).await
}

async fn replies(admin: &Cluster) -> Result<String> {
    let resources = [ConfigResource::Broker(NodeId(0)), ConfigResource::Topic("orders".into())];
    let configs = admin.describe_configs(&resources).await.all()?;
    Ok(format!("{configs:?} {:?}", admin.describe_mirrors(None).await?))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_password_is_in_no_metric_reply_or_process_list() -> Result<()> {
    let stores = Stores::make().await?;
    let ((source, old), (ferry, admin)) = tokio::try_join!(
        secured_ferry(&stores, &[]),
        secured_ferry(&stores, &[("metrics.listener", "127.0.0.1:0")])
    )?;
    old.create_topics(&[NewTopic::new("orders", 3, 3)]).await?;
    let playbook = Playbook::from_yaml(&format!(
        "name: held\n\
         source: {{ bootstrap: '{}', config: admin.properties }}\n\
         destination: {{ bootstrap: '{}', config: admin.properties }}\n\
         steps: [create_mirror, discover_topics, wait_for_zero_lag, {{ run: touch held }}, {{ {} }}]",
        source.bootstrap(),
        ferry.bootstrap(),
        Playbook::wait_for_file("go"),
    ))?;
    let folder = playbook.folder();
    folder.write_properties("admin.properties", &Vec::from_iter(stores.login("PLAIN", "admin")))?;
    let mut migrate = playbook.spawn_migrate(&["run", "--yes"])?;
    let held = async || Ok(std::fs::metadata(folder.file("held"))?);
    migrate.until("the copy", held).await?;

    let (mut served, mut processes) = (String::new(), migrate.command_lines()?);
    for node in &ferry.nodes {
        served += &metrics(node).await?;
        processes += &node.command_lines()?;
    }
    let status = playbook.migrate(&["status", "--json"]).await?.success()?.text();
    for (seen, sign_of_life) in [
        (served, "ferry_mirror_"),
        (processes, "playbook.yaml"),
        (replies(&admin).await?, "log.dirs"),
        (status, "wait_for_zero_lag"),
    ] {
        ensure!(seen.contains(sign_of_life) && !seen.contains(PASSWORD), "{seen}");
    }
    folder.write("go", "")?;
    migrate.wait().await?.success()?;
    Ok(())
}
