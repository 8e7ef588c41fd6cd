//! The settings that a playbook gives its mirror.

use std::collections::BTreeMap;

use super::Playbook;
use super::action::Action;

/// What a client's properties file may hold that also tells the mirror how to reach the source.
const CONNECTION_SETTINGS: [&str; 4] = ["security.protocol", "request.timeout.ms", "sasl.", "ssl."];

/// What `create_mirror` tells the mirror.
pub fn mirror_settings(
    playbook: &Playbook,
    source_id: Option<&String>,
) -> BTreeMap<String, String> {
    let Playbook { source, groups, .. } = playbook;
    let mut settings = source.properties.clone();
    settings.retain(|key, _| CONNECTION_SETTINGS.iter().any(|start| key.starts_with(start)));
    let ours = [
        ("bootstrap.servers", &*source.bootstrap),
        ("groups.include", &*groups.include),
        ("groups.exclude", &*groups.exclude),
        // Retention goes on during a long copy. What it takes is reported, not fatal.
        ("on.source.trim", "follow"),
    ];
    let pinned = source_id.map(|id| ("source.cluster.id", &**id));
    settings.extend(ours.into_iter().chain(pinned).map(|(key, value)| (key.into(), value.into())));
    let configs = playbook.actions().filter_map(|action| match action {
        Action::CreateMirror { config } => Some(config),
        _ => None,
    });
    for (key, value) in configs.flatten() {
        settings.remove(key.strip_prefix("mirror.").unwrap_or(key));
        settings.insert(key.clone(), value.clone());
    }

    settings
}
