//! What a node in Ferry's image takes for the keys that nobody has set. They are those of Apache
//! Kafka's image, so its Compose files keep their meaning.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ferry_metadata::config::{ConfigKey, keys, list_items};
use ferry_security::Settings;
use ferry_storage::META_FILE;

use super::ConfigError;

/// The image sets it to `/`, below which its folders lie.
pub(super) const VARIABLE: &str = "FERRY_IMAGE_ROOT";

const OWN_FOLDER: &str = "var/lib/ferry/data";
/// Kafka's image keeps its data in one of these. Ferry's has them only if a volume is mounted there.
const KAFKAS_FOLDERS: [&str; 2] = ["tmp/kraft-combined-logs", "tmp/kafka-logs"];
const CONFIG_FILES: [&str; 2] =
    ["mnt/shared/config/server.properties", "etc/kafka/docker/server.properties"];
const CLUSTER_ID: &str = "5L6g3nShT-eMCtK--X86sw";

/// Returns the file that Kafka's image would start with. Its built-in one counts only if no variable
/// is a config.
pub(super) fn config_file(
    root: &Path,
    has_variables: bool,
) -> Result<Option<PathBuf>, ConfigError> {
    for path in CONFIG_FILES.iter().take(if has_variables { 1 } else { 2 }).map(|it| root.join(it))
    {
        match path.symlink_metadata() {
            Ok(_) => return Ok(Some(path)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // A node that missed its file would serve with no login.
            Err(error) => {
                return Err(ConfigError(format!(
                    "cannot look for {}: {error}; let this user, or run the container with --user",
                    path.display()
                )));
            }
        }
    }
    Ok(None)
}

/// Returns the settings to add to those that are `stated`.
pub(super) fn defaults(root: &Path, stated: &Settings) -> Result<Settings, ConfigError> {
    let get = |key: &str| stated.get(key).map(|it| it.trim()).filter(|it| !it.is_empty());
    let mut defaults = Settings::new();
    let mut add = |key: &str, value: &str| _ = defaults.insert(key.into(), value.into());

    let is_formatted = |folder: &PathBuf| folder.join(META_FILE).exists();
    let own = root.join(OWN_FOLDER);
    let folders = match get(keys::LOG_DIRS.name()).or(get("log.dir")) {
        Some(list) => Vec::from_iter(list_items(list).map(PathBuf::from)),
        None => {
            let mounted = KAFKAS_FOLDERS.map(|it| root.join(it)).into_iter().find(|it| it.exists());
            let folder = mounted.filter(|_| !is_formatted(&own)).unwrap_or(own.clone());
            add(keys::LOG_DIRS.name(), &folder.to_string_lossy());
            vec![folder]
        }
    };
    let is_new = !folders.iter().any(is_formatted);
    if is_new && is_formatted(&own) {
        let own = own.display();
        return Err(ConfigError(format!(
            "log.dirs names only empty folders, while {own} holds a node; set KAFKA_LOG_DIRS={own}, or move that data"
        )));
    }

    let roles = get(keys::PROCESS_ROLES.name()).unwrap_or("broker,controller");
    if get(keys::LISTENERS.name()).is_none() {
        let advertised = get(keys::ADVERTISED_LISTENERS.name()).filter(|_| roles == "broker");
        let on_every_interface = |listener: &str| {
            Some(format!(
                "{}://0.0.0.0:{}",
                listener.split_once("://")?.0,
                listener.rsplit_once(':')?.1
            ))
        };
        let derived =
            advertised.and_then(|list| list_items(list).map(on_every_interface).collect());
        let listeners = derived.map_or("PLAINTEXT://:9092".into(), |it: Vec<_>| it.join(","));
        add(keys::LISTENERS.name(), &listeners);
    }
    if stated.keys().all(|key| key == keys::CLUSTER_ID.name()) {
        add(keys::ADVERTISED_LISTENERS.name(), "PLAINTEXT://localhost:9092");
    }
    if !stated.contains_key(keys::METRICS_LISTENER.name()) {
        add(keys::METRICS_LISTENER.name(), "0.0.0.0:9404");
    }
    // Nodes that are given no id must still agree on one. A node that is alone makes up its own.
    let lists = [keys::CONTROLLER_QUORUM_VOTERS, keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS];
    let names_several = |list: ConfigKey<_>| get(list.name()).is_some_and(|it| it.contains(','));
    let has_peers = !roles.contains(',') || lists.into_iter().any(names_several);
    if is_new && has_peers && get(keys::CLUSTER_ID.name()).is_none() {
        add(keys::CLUSTER_ID.name(), CLUSTER_ID);
    }
    Ok(defaults)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::BrokerConfig;

    /// Each of `file` and `variables` has settings with spaces between them.
    fn load(root: &Path, file: &str, variables: &str) -> Result<BrokerConfig, ConfigError> {
        let pairs = |text: &str| {
            let pairs = text.split_whitespace().filter_map(|it| it.split_once('='));
            Settings::from_iter(pairs.map(|(key, value)| (key.into(), value.into())))
        };
        let variables =
            pairs(variables).into_iter().map(|(name, value)| (name.into(), value.into()));
        BrokerConfig::from_sources(
            pairs(file),
            variables.chain([(VARIABLE.into(), root.into())]),
            &[],
        )
    }

    #[test]
    fn the_data_goes_where_anyone_has_asked_for_it_and_is_never_left_behind() {
        let root = tempfile::tempdir().unwrap();
        let (root, own) = (root.path(), root.path().join(OWN_FOLDER));
        let folder =
            |file, variables| load(root, file, variables).map(|it| it.storage.metadata_dir);
        assert_eq!(folder("", ""), Ok(own.clone()));
        assert_eq!(folder("", "KAFKA_LOG_DIR=/a"), Ok("/a".into()));
        assert_eq!(folder("log.dir=/a", ""), Ok("/a".into()));
        assert_eq!(folder("log.dirs=/a", "KAFKA_LOG_DIRS=/b"), Ok("/b".into()));
        fs::create_dir_all(root.join("tmp/kafka-logs")).unwrap();
        assert_eq!(folder("", ""), Ok(root.join("tmp/kafka-logs")));

        fs::create_dir_all(&own).unwrap();
        fs::write(own.join(META_FILE), "").unwrap();
        assert_eq!(folder("", ""), Ok(own));
        assert!(folder("", "KAFKA_LOG_DIR=/a").unwrap_err().to_string().contains("holds a node"));
    }

    #[test]
    fn a_mounted_file_goes_first_and_a_variable_is_read_as_a_line_of_it() {
        let root = tempfile::tempdir().unwrap();
        let (root, [mounted, built_in]) =
            (root.path(), CONFIG_FILES.map(|it| root.path().join(it)));
        let found = || [false, true].map(|has_variables| config_file(root, has_variables).unwrap());
        assert_eq!(found(), [None, None]);
        for (file, expected) in [(&built_in, None), (&mounted, Some(mounted.clone()))] {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
            assert_eq!(found(), [Some(file.clone()), expected]);
        }
        let config = load(root, "", r"KAFKA_BROKER_RACK=a\u0062\\c\nd").unwrap();
        assert_eq!(config.file["broker.rack"], "ab\\c\nd");
        assert!(load(root, "", r"KAFKA_BROKER_RACK=\user").is_err());
    }

    #[test]
    fn a_node_listens_and_advertises_as_in_kafkas_image() {
        const BROKER: &str = "process.roles=broker controller.quorum.voters=2@a:1 \
                              advertised.listeners=PLAINTEXT://b:29092";
        let root = tempfile::tempdir().unwrap();
        for (file, variables, bound, advertised, id) in [
            ("", "", ":9092", "localhost:9092", None),
            ("", "KAFKA_NUM_PARTITIONS=2", ":9092", ":9092", None),
            ("listeners=PLAINTEXT://a:1", "", "a:1", "a:1", None),
            (BROKER, "", "0.0.0.0:29092", "b:29092", Some(CLUSTER_ID)),
            (BROKER, "KAFKA_LISTENERS= CLUSTER_ID=ours", "0.0.0.0:29092", "b:29092", Some("ours")),
            (BROKER, "KAFKA_LISTENERS=PLAINTEXT://:9092", ":9092", "b:29092", Some(CLUSTER_ID)),
        ] {
            let config = load(root.path(), file, variables).unwrap();
            let listener = &config.listeners[0];
            let found = (listener.bind.to_string(), listener.advertised.to_string());
            assert_eq!(found, (bound.into(), advertised.into()), "{file} {variables}");
            assert_eq!(config.storage.cluster_id.as_deref(), id, "{file} {variables}");
        }
    }
}
