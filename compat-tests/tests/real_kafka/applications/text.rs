//! The input of an application that counts words, and the counts that it must give.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Isolation, Jvm};
use ferry_wire::TopicPartition;

use crate::equality::check_equal;

const PARTITIONS: i32 = 2;
const WORDS: [&str; 7] = ["bow", "deck", "hull", "keel", "mast", "port", "stern"];

/// What has been written to the topic `words`.
pub struct Text {
    occurrences: BTreeMap<String, usize>,
}

impl Text {
    pub async fn create(client: &Client) -> Result<Self> {
        client.create_topic("words", PARTITIONS, &[]).await?;
        client.create_topic("counts", PARTITIONS, &[]).await?;
        Ok(Self { occurrences: BTreeMap::new() })
    }

    /// Writes `length` words to each partition, and then one that was never written before. Were
    /// earlier words counted again, their surplus would be there before the new word's count.
    pub async fn write(&mut self, client: &Client, length: usize) -> Result<()> {
        let writer = client.writer(&[("enable.idempotence", "true")])?;
        for number in 0..PARTITIONS {
            let new_word = format!("word-{}", self.occurrences.len());
            let words = WORDS.into_iter().cycle().take(length).map(String::from).chain([new_word]);
            words.clone().for_each(|word| *self.occurrences.entry(word).or_default() += 1);
            writer.write(&TopicPartition::new("words", number), words).await?;
        }
        Ok(())
    }

    /// Each word's counts must come to be 1, 2, 3 and so on, up to the number of times that it was
    /// written.
    pub async fn check_counts(&self, counter: &Jvm, client: &Client) -> Result<()> {
        let total: usize = self.occurrences.values().sum();
        let has_finished = async || {
            let records = client.read(&["counts"], Isolation::ReadCommitted).await?;
            ensure!(records.len() >= total, "there are {} of {total} counts", records.len());
            Ok(records)
        };
        let records = counter.until("all words to be counted", has_finished).await?;
        for (word, &occurrences) in &self.occurrences {
            let of_word = records.iter().filter(|record| record.key.as_ref() == Some(word));
            let counts: Vec<_> = of_word.map(|record| record.value.clone()).collect();
            let expected: Vec<_> = (1..=occurrences).map(|count| Some(count.to_string())).collect();
            check_equal(&expected, &counts).context(word.clone())?;
        }
        Ok(())
    }
}
