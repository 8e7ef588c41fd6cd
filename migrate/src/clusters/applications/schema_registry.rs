//! A schema registry keeps all that it knows in one topic, and elects its leader through a group.

use std::collections::BTreeMap;

use ferry_client::GroupDescription;

use crate::judge::Topics;
use crate::judge::preflight::{Application, ApplicationKind};
use crate::words::some_of;

const TOPIC: &str = "_schemas";
const PROTOCOL_TYPE: &str = "sr";

pub(super) fn find(
    topics: &Topics,
    groups: &BTreeMap<String, GroupDescription>,
    unseen: &mut Vec<String>,
) -> Option<Application> {
    let electing = groups.iter().filter(|(_, it)| it.protocol_type == PROTOCOL_TYPE);
    let mut electing = Vec::from_iter(electing.map(|(name, _)| name.clone()));
    // With several registries, nothing says which one has this topic.
    let is_plain = electing.len() == 1 && topics.contains_key(TOPIC);
    let group = electing.pop_if(|_| is_plain);
    if !electing.is_empty() {
        unseen.push(format!("the topics of the schema registries in {}", some_of(electing)));
    }
    topics.get(TOPIC)?;
    let (name, topics) = (TOPIC.to_owned(), [TOPIC.to_owned()].into());
    Some(Application { kind: ApplicationKind::SchemaRegistry, name, topics, group })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_has_its_topic_and_the_one_group_that_elects() {
        let group = |name: &str, protocol_type: &str| {
            let protocol_type = protocol_type.into();
            (name.to_owned(), GroupDescription { protocol_type, ..GroupDescription::default() })
        };
        let mut groups = [group("registry", "sr"), group("shop", "consumer")].into();
        let (topics, unseen) = ([(TOPIC.into(), 1)].into(), &mut Vec::new());
        assert_eq!(find(&topics, &groups, unseen).unwrap().group.as_deref(), Some("registry"));
        assert!(unseen.is_empty());
        assert_eq!(find(&[("orders".into(), 1)].into(), &groups, unseen), None);
        groups.extend([group("second", "sr")]);
        assert_eq!(find(&topics, &groups, unseen).unwrap().group, None);
        assert!(unseen.len() == 2 && unseen[1].contains("second"), "{unseen:?}");
    }
}
