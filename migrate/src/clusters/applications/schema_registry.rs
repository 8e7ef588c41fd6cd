//! A schema registry keeps all that it knows in one topic, and elects its leader through a group.

use std::collections::BTreeMap;

use ferry_client::GroupDescription;

use crate::judge::Topics;
use crate::judge::preflight::{Application, ApplicationKind};

const TOPIC: &str = "_schemas";
const PROTOCOL_TYPE: &str = "sr";

pub(super) fn find(
    topics: &Topics,
    groups: &BTreeMap<String, GroupDescription>,
) -> Option<Application> {
    topics.get(TOPIC)?;
    let electing = groups.iter().filter(|(_, it)| it.protocol_type == PROTOCOL_TYPE);
    // With several registries, nothing says which one has this topic.
    let group = <[_; 1]>::try_from(Vec::from_iter(electing)).ok().map(|[(name, _)]| name.clone());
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
        assert_eq!(find(&[("orders".into(), 1)].into(), &groups), None);
        let topics = [(TOPIC.into(), 1)].into();
        assert_eq!(find(&topics, &groups).unwrap().group.as_deref(), Some("registry"));
        groups.extend([group("second", "sr")]);
        assert_eq!(find(&topics, &groups).unwrap().group, None);
    }
}
