//! The same stores, certificates, rules and listener settings go to Kafka 4.4 and to Ferry. Ferry
//! lets in nobody whom Kafka refuses, and gives everyone Kafka's name for them.

mod certificate;
mod chains;
mod clients;
mod rules;
mod servers;
mod settings;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ferry_compat_tests::{Java, KAFKA_4_4};

/// Who accepts a case. There is none that only Ferry accepts.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Accepted {
    Both,
    Neither,
    /// Ferry is stricter on purpose.
    OnlyKafka,
}

impl Accepted {
    /// Kafka's verdict, and Ferry's.
    fn verdicts(self) -> [bool; 2] {
        [self != Self::Neither, self == Self::Both]
    }
}

/// The answers of `Judge.java`, each a result or an exception.
async fn judge(questions: &[Vec<String>]) -> Result<Vec<Result<String, String>>> {
    let line = |words: &Vec<String>| {
        Vec::from_iter(words.iter().map(|word| BASE64_STANDARD.encode(word))).join(" ") + "\n"
    };
    let java =
        Java::new(KAFKA_4_4, "Judge.java").stdin(String::from_iter(questions.iter().map(line)));
    let output = java.run().await?.success()?;
    let answers = output.stdout.lines().map(|line| {
        let text = String::from_utf8(BASE64_STANDARD.decode(&line[1..])?)?;
        Ok(if line.starts_with('+') { Ok(text) } else { Err(text) })
    });
    let answers: Vec<_> = answers.collect::<Result<_>>()?;
    ensure!(answers.len() == questions.len(), "an answer is missing: {output}");
    Ok(answers)
}

fn question(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| word.to_string()).collect()
}

fn borrowed(settings: &[(String, String)]) -> Vec<(&str, &str)> {
    settings.iter().map(|(key, value)| (&**key, &**value)).collect()
}
