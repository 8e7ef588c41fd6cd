//! What each config means, as the manual's tables say it.

use std::collections::HashMap;
use std::sync::LazyLock;

use ferry_metadata::config::idle_definition;

const MANUAL: &str = include_str!("../../../../docs/reference/configs.md");

/// The last cell of each row, by the names in its other cells. A topic config's row also names the
/// broker configs that give its default.
static MEANINGS: LazyLock<HashMap<&str, String>> = LazyLock::new(|| {
    let (_, after_mirrors) = MANUAL.split_once("\n## Topic configs").unwrap_or_default();
    let rows = after_mirrors.lines().filter_map(|line| line.strip_suffix(" |")?.rsplit_once(" | "));
    let names = |cells: &'static str| cells.split('`').skip(1).step_by(2);
    rows.flat_map(|(cells, meaning)| names(cells).map(move |name| (name, without_links(meaning))))
        .collect()
});

fn without_links(markdown: &str) -> String {
    let mut pieces = markdown.split("](");
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| piece.split_once(')').map_or(piece, |(_, after)| after));
    [first].into_iter().chain(rest).collect::<String>().replace(['[', '`'], "")
}

/// A key for one listener has the meaning of its last words.
pub(super) fn of(name: &str) -> Option<&'static str> {
    if idle_definition(name).is_some() {
        return Some("It has no effect in Ferry.");
    }
    let tails = name.match_indices('.').map(|(place, _)| &name[place + 1..]);
    [name].into_iter().chain(tails).find_map(|key| MEANINGS.get(key)).map(String::as_str)
}

#[cfg(test)]
mod tests {
    use ferry_metadata::config::{BROKER_CONFIGS, GROUP_CONFIGS, TOPIC_CONFIGS};

    use super::*;

    #[test]
    fn every_config_has_a_meaning_in_plain_text() {
        let all = BROKER_CONFIGS.iter().chain(TOPIC_CONFIGS).chain(GROUP_CONFIGS);
        for name in all.map(|it| it.name).chain(crate::config::listener_keys()) {
            assert!(of(name).is_some_and(|it| !it.is_empty() && !it.contains(".md")), "{name}");
        }
        assert_eq!(of("listener.name.in.ssl.client.auth"), of("ssl.client.auth"));
    }
}
