//! The file that `java.security.auth.login.config` names: `Name { entry; entry; };`, once or more.

use std::collections::BTreeMap;

use super::{Jaas, Token, tokens};
use crate::settings::read_file;
use crate::{Mechanism, Settings};

const SERVER: &str = "KafkaServer";

/// The sections for a broker's listeners. Others, such as ZooKeeper's `Client`, are left out.
pub struct JaasFile(BTreeMap<String, Vec<Jaas>>);

impl JaasFile {
    /// As in Java, `${name}` in a value stands for one of the system `properties`. An error is worded as
    /// "cause; remedy", and quotes nothing of a value.
    pub fn read(path: &str, properties: &Settings) -> Result<Self, String> {
        let bytes = read_file(super::KEY, path).map_err(|error| error.problem)?;
        let mut file = Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)?;
        for (name, value) in file.0.values_mut().flatten().flat_map(|entry| &mut entry.options) {
            for (property, text) in properties {
                *value = value.replace(&format!("${{{property}}}"), text);
            }
            if value.split_once("${").is_some_and(|(_, rest)| rest.contains('}')) {
                return Err(format!(
                    "the option {name} names a system property that is not set; set it with -D, or write the value out"
                ));
            }
        }
        Ok(file)
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let malformed = |cause| {
            format!(
                "{cause}; write each section as: {SERVER} {{ LoginModule required name=\"value\" ...; }};"
            )
        };
        let tokens =
            tokens(text, "{}").ok_or_else(|| malformed("a quote or a comment is not closed"))?;
        let (mut rest, mut sections) = (&tokens[..], BTreeMap::new());
        while !rest.is_empty() {
            let end = rest.iter().position(|it| *it == Token::Brace('}')).unwrap_or(rest.len());
            let (
                [Token::Text(name, _), Token::Brace('{'), inside @ ..],
                [_, Token::End, later @ ..],
            ) = rest.split_at(end)
            else {
                return Err(malformed("a section lacks its name, a brace or its last semicolon"));
            };
            rest = later;
            if name != SERVER && !name.ends_with(&format!(".{SERVER}")) {
                continue;
            }
            let entries = inside.split_inclusive(|it| *it == Token::End).map(Jaas::from_tokens);
            let entries = entries.collect::<Result<Vec<_>, _>>().map_err(malformed)?;
            let is_known =
                |entry: &Jaas| Mechanism::all().any(|it| it.login_module() == entry.module);
            if !entries.iter().all(is_known) {
                return Err(format!(
                    "{name} has a login module that is not Kafka's, and Ferry runs no Java classes; remove it"
                ));
            }
            if sections.insert(name.clone(), entries).is_some() {
                return Err(format!("it has {name} twice; keep one"));
            }
        }
        Ok(Self(sections))
    }

    pub fn has_server_section(&self) -> bool {
        !self.0.is_empty()
    }

    /// Returns what Kafka takes from the file for one mechanism of a listener.
    pub fn entry(&self, listener: &str, mechanism: Mechanism) -> Option<Jaas> {
        let section =
            self.0.get(&format!("{}.{SERVER}", listener.to_lowercase())).or(self.0.get(SERVER))?;
        let mut own = section.iter().filter(|it| it.module == mechanism.login_module());
        let mut entry = own.next()?.clone();
        for (name, value) in own.flat_map(|it| it.options.clone()) {
            entry.options.entry(name).or_insert(value);
        }
        // Whatever its mechanism, a node logs in with the section's first user.
        let first = section.iter().find(|it| it.options.contains_key("username"));
        if let (Some(first), Mechanism::Plain | Mechanism::Scram(_)) = (first, mechanism) {
            let login = first
                .options
                .iter()
                .filter(|(name, _)| ["username", "password"].contains(&name.as_str()));
            entry.options.extend(login.map(|(name, value)| (name.clone(), value.clone())));
        }
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use ferry_wire::security::ScramMechanism;

    use super::*;

    const PLAIN: &str = "org.apache.kafka.common.security.plain.PlainLoginModule";

    #[test]
    fn a_listeners_own_section_takes_the_place_of_the_general_one() {
        let scram = Mechanism::Scram(ScramMechanism::Sha256);
        let text = format!(
            r#"// For all listeners.
            KafkaServer{{ {PLAIN} required username="node" password="a\"}};\\" /* user_gone="1" */
                user_ann="2"; {} required; }};
            outside.KafkaServer {{ {PLAIN} required user_bob="3"; }};
            Client {{ org.apache.zookeeper.server.auth.DigestLoginModule required username="z"; }};"#,
            scram.login_module()
        );
        let file = JaasFile::parse(&text).unwrap();
        let options = |listener, mechanism| {
            let line = file.entry(listener, mechanism)?.to_line();
            Some(Vec::from_iter(Jaas::parse(&line).unwrap().options.into_values()).join(" "))
        };
        assert_eq!(options("INSIDE", Mechanism::Plain).unwrap(), r#"a"};\ 2 node"#);
        assert_eq!(options("INSIDE", scram).unwrap(), r#"a"};\ node"#);
        assert_eq!(options("OUTSIDE", Mechanism::Plain).unwrap(), "3");
        assert_eq!(options("OUTSIDE", scram), None);
    }

    #[test]
    fn a_mistake_is_named_without_quoting_the_file() {
        for (text, cause) in [
            ("KafkaServer { P required a=\"hunter\"; }", "last semicolon"),
            ("KafkaServer { P required a=\"hunter\" };", "semicolon"),
            ("KafkaServer { com.example.Ldap required a=\"hunter\"; };", "no Java classes"),
            ("KafkaServer {}; KafkaServer {};", "twice"),
            ("hunter", "lacks its name"),
        ] {
            let error = JaasFile::parse(text).err().unwrap();
            assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
        }
    }
}
