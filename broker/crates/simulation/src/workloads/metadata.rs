//! Changes the metadata. A change that is acknowledged is on most voters' disks, and is never lost.

use std::collections::BTreeSet;

use ferry_wire::text;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};

use super::Calm;
use crate::client::{Client, insist};
use crate::cluster::{Cluster, VOTERS};
use crate::log_files;
use crate::machine::disk::{self, METADATA_LOG};
use crate::machine::process::Host;

pub async fn run(cluster: &Cluster, calm: &Calm) {
    let (first, second) =
        tokio::join!(write(cluster, calm, "first"), write(cluster, calm, "second"));
    let mut client = cluster.client();
    let last =
        insist("a change is acknowledged", async || add(cluster, &mut client, "last").await).await;
    let acknowledged = BTreeSet::from_iter(first.into_iter().chain(second).chain([last]));
    let all_agree = async || {
        let mut views = Vec::new();
        for host in &cluster.hosts {
            // Whoever shows the last change must show all before it.
            let view = names_at(&mut client, *host).await.filter(|view| view.contains("<last>"))?;
            let lost = Vec::from_iter(acknowledged.difference(&view));
            assert!(lost.is_empty(), "{host} has lost the acknowledged {lost:?}");
            views.push(view);
        }
        views.iter().all(|view| *view == views[0]).then_some(())
    };
    insist("every node shows the same metadata", all_agree).await;
}

async fn write(cluster: &Cluster, calm: &Calm, writer: &str) -> Vec<String> {
    let (mut client, mut acknowledged, mut count) = (cluster.client(), Vec::new(), 0);
    while calm.is_awaited_after(400).await {
        count += 1;
        acknowledged.extend(add(cluster, &mut client, &format!("{writer}-{count}")).await);
    }
    acknowledged
}

/// Gives a new client id a quota, and returns that id if the change is acknowledged.
async fn add(cluster: &Cluster, client: &mut Client, name: &str) -> Option<String> {
    let name = format!("<{name}>");
    let entity = EntityData::default()
        .with_entity_type(text("client-id"))
        .with_entity_name(Some(text(&name)));
    let change = OpData::default().with_key(text("producer_byte_rate")).with_value(1.0);
    let entry = EntryData::default().with_entity(vec![entity]).with_ops(vec![change]);
    let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
    client.call(&request, 1, |it| it.entries[0].error_code).await.ok()?;
    let holders =
        VOTERS.iter().filter(|it| cluster.wiped.lock().contains(it) || has_synced(**it, &name));
    assert!(
        holders.count() > VOTERS.len() / 2,
        "{name} is acknowledged, but no majority has it on disk"
    );
    Some(name)
}

fn has_synced(host: Host, name: &str) -> bool {
    let files =
        ["checkpoint", "log"].map(|extension| log_files::files(host, METADATA_LOG, extension));
    let mut contents = files.iter().flatten().rev().map(|path| disk::read_synced(host, path));
    contents.any(|bytes| String::from_utf8_lossy(&bytes).contains(name))
}

async fn names_at(client: &mut Client, host: Host) -> Option<BTreeSet<String>> {
    let entries =
        client.call_at(host, &DescribeClientQuotasRequest::default(), 1).await.ok()?.entries?;
    entries
        .into_iter()
        .map(|entry| Some(entry.entity[0].entity_name.as_ref()?.to_string()))
        .collect()
}
