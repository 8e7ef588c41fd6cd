//! Measures how far the copy is, on the source itself.

use std::collections::BTreeMap;

use ferry_wire::TopicPartition;
use ferry_wire::mirror::OpenTransaction;

use crate::clusters::cluster::Cluster;
use crate::clusters::migration::Migration;
use crate::failure::Result;
use crate::judge::progress::{MirrorProgress, Transactions};
use crate::judge::{self, Pair, partitions_of};

impl Migration<'_> {
    pub async fn progress(&self) -> Result<MirrorProgress> {
        let partitions: Vec<_> = partitions_of(&self.selected_topics().await?).collect();
        if partitions.is_empty() {
            return Err(judge::nothing_selected(self.playbook));
        }
        // The source goes last, so that the lag is never understated.
        let mirror = self.mirror().await?;
        let source = self.source.bounds(&partitions).await?;
        let mut progress = MirrorProgress { source, mirror, hanging: Transactions::new() };
        let unexplained = progress.copies().filter(|(_, source, copy)| {
            source.stable < source.end
                && copy.open_transactions.is_empty()
                && copy.destination_offset >= source.end
        });
        let unexplained: Vec<_> = unexplained.map(|(partition, ..)| partition.clone()).collect();
        progress.hanging = transactions(&self.source, &unexplained).await;
        Ok(progress)
    }

    /// Both logs of partitions that are being mirrored. One that cannot be seen is left out.
    pub async fn mirrored_pairs(
        &self,
        partitions: &[TopicPartition],
    ) -> BTreeMap<TopicPartition, Pair> {
        // The source goes last, so that the copy never seems to be ahead of it.
        let copies = self.destination.bounds_of_each(partitions).await;
        let sources = self.source.bounds_of_each(partitions).await;
        let pairs = sources.into_iter().zip(copies.into_values());
        let seen = pairs.filter_map(|((partition, source), copy)| {
            Some((partition, Pair { source: source.ok()?, destination: copy.ok()?, cut: None }))
        });
        seen.collect()
    }

    /// Observes the source beside a wait. If that fails or comes late, only time is lost.
    pub async fn while_observing_source<T>(&self, wait: impl Future<Output = T>) -> T {
        let observe = async {
            let _: Result<_> = self.observe_source().await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = wait => outcome,
            never = observe => never,
        }
    }

    async fn observe_source(&self) -> Result<()> {
        let groups = &self.whole.groups;
        let topics = &self.playbook.topics;
        let selected = self.selected_topics().await?;
        let partitions = Vec::from_iter(partitions_of(&selected));
        let names = selected.keys().map(String::as_str).collect();
        let (bounds, positions, readers) = tokio::try_join!(
            self.source.bounds(&partitions),
            self.source.positions(groups, topics),
            self.source.readers_of(&names)
        )?;
        if readers.is_empty() {
            self.last_observation.unchanged_since(&bounds, &positions);
        } else {
            self.last_observation.forget();
        }
        Ok(())
    }
}

/// The open transactions that the leaders name. Before Kafka 2.8 they name none.
pub async fn transactions(cluster: &Cluster, partitions: &[TopicPartition]) -> Transactions {
    let answers = cluster.client.describe_producers(partitions).await.into_iter();
    let named = answers.filter_map(|(partition, producers)| {
        let open = producers.ok()?.into_iter().filter_map(|producer| {
            Some(OpenTransaction {
                producer_id: producer.id,
                first_offset: producer.transaction_start?,
            })
        });
        Some((partition, open.collect()))
    });
    named.collect()
}
