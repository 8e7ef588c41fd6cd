//! Kafka's config providers: `${env:NAME}`, `${file:path:key}` and `${dir:path:name}` in values.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use regex::Regex;

use crate::properties::{Properties, read_provider_file};

const KEY: &str = "config.providers";
const KAFKA_PACKAGE: &str = "org.apache.kafka.common.config.provider.";
const KINDS: [(&str, &str); 3] = [
    ("env", "EnvVarConfigProvider"),
    ("file", "FileConfigProvider"),
    ("dir", "DirectoryConfigProvider"),
];
const MAX_VALUE_BYTES: u64 = 1 << 20;

/// Files and folders, with all that is under them.
#[derive(Debug, Clone, Default)]
pub struct AllowedPaths(Vec<PathBuf>);

impl AllowedPaths {
    pub fn new(list: &str) -> Self {
        Self(
            list.split(',')
                .map(str::trim)
                .filter(|path| !path.is_empty())
                .map(Into::into)
                .collect(),
        )
    }

    /// Follows links. Outside these paths, the answer does not tell whether a file exists.
    pub fn contain(&self, path: &Path) -> bool {
        self.0.iter().any(|allowed| match (path.canonicalize(), allowed.canonicalize()) {
            (Ok(path), Ok(allowed)) => path.starts_with(allowed),
            _ => {
                path.starts_with(allowed) && path.components().all(|it| it != Component::ParentDir)
            }
        })
    }
}

/// A limit of `None` allows everything.
#[derive(Debug, Clone)]
enum Provider {
    Env(Option<Regex>),
    File(Option<AllowedPaths>),
    Dir(Option<AllowedPaths>),
}

/// The providers that a file declares. Errors name a key and a remedy, and never a secret.
#[derive(Debug, Clone, Default)]
pub struct Providers {
    by_name: BTreeMap<String, Provider>,
    for_others: bool,
}

impl Providers {
    /// A provider that is named `env`, `file` or `dir` needs no class.
    pub fn declared_in(properties: &Properties) -> Result<Self, String> {
        let names = properties.get(KEY).map_or("", String::as_str).split(',').map(str::trim);
        let declare = |name: &str| {
            let get =
                |part: &str| properties.get(&format!("{KEY}.{name}.{part}")).map(|it| it.trim());
            let is_it = |(kind, class): &(&str, &str)| match get("class") {
                Some(given) => given.strip_prefix(KAFKA_PACKAGE) == Some(class),
                None => name == *kind,
            };
            let paths = get("param.allowed.paths").map(AllowedPaths::new);
            let provider = match KINDS.into_iter().find(is_it).map(|(kind, _)| kind) {
                Some("env") => {
                    let pattern =
                        get("param.allowlist.pattern").map(|it| Regex::new(&format!("^(?:{it})$")));
                    let malformed = |_| {
                        format!("{KEY}.{name}.param.allowlist.pattern: write a regular expression")
                    };
                    Provider::Env(pattern.transpose().map_err(malformed)?)
                }
                Some("file") => Provider::File(paths),
                Some(_) => Provider::Dir(paths),
                None => {
                    let classes = KINDS.map(|(_, class)| class).join(", ");
                    return Err(format!(
                        "{KEY}.{name}.class: Ferry runs no Java classes; use one of Kafka's {classes}"
                    ));
                }
            };
            Ok((name.to_owned(), provider))
        };
        let by_name =
            names.filter(|name| !name.is_empty()).map(declare).collect::<Result<_, _>>()?;
        Ok(Self { by_name, for_others: false })
    }

    /// Makes each provider read only what it expressly allows, as for settings that others wrote.
    pub fn for_others(self) -> Self {
        Self { for_others: true, ..self }
    }

    /// As in Kafka, a value is trimmed as a whole, after its references are replaced.
    pub fn resolve(&self, properties: &mut Properties) -> Result<(), String> {
        for (key, value) in properties {
            let resolved =
                self.resolve_text(value).map_err(|problem| format!("{key}: {problem}"))?;
            *value = resolved.trim_ascii().to_owned();
        }
        Ok(())
    }

    /// What names no provider stays as it is, since a password may look like that.
    pub fn resolve_text(&self, mut text: &str) -> Result<String, String> {
        let mut resolved = String::new();
        while let Some((before, rest)) = text.split_once("${")
            && let Some((inside, after)) = rest.split_once('}')
        {
            resolved.push_str(before);
            let (name, reference) = inside.split_once(':').unwrap_or_default();
            resolved.push_str(&match self.by_name.get(name) {
                Some(provider) => self.read(name, provider, reference)?,
                None if KINDS.iter().any(|(kind, _)| *kind == name) => {
                    let place = if self.for_others { "the broker's " } else { "" };
                    return Err(format!(
                        "the provider {name} is not declared; add it to {place}{KEY}"
                    ));
                }
                None => format!("${{{inside}}}"),
            });
            text = after;
        }
        Ok(resolved + text)
    }

    fn read(&self, name: &str, provider: &Provider, reference: &str) -> Result<String, String> {
        let check = |is_allowed: Option<bool>, what: &dyn std::fmt::Display, limit: &str| {
            let place = if self.for_others { "the broker's " } else { "" };
            let denial =
                || format!("{what} may not be read; allow it in {place}{KEY}.{name}.param.{limit}");
            is_allowed.unwrap_or(!self.for_others).then_some(()).ok_or_else(denial)
        };
        let check_path = |allowed: &Option<AllowedPaths>, path: &Path| {
            check(allowed.as_ref().map(|it| it.contain(path)), &path.display(), "allowed.paths")
        };
        let (path, entry) = reference.split_once(':').unwrap_or(("", reference));
        match provider {
            Provider::Env(pattern) => {
                check(pattern.as_ref().map(|it| it.is_match(entry)), &entry, "allowlist.pattern")?;
                let found = std::env::vars_os().find(|(variable, _)| variable == entry);
                let found = found.and_then(|(_, value)| value.into_string().ok());
                found.ok_or_else(|| format!("the variable {entry} is not set; set it"))
            }
            Provider::File(allowed) => {
                check_path(allowed, path.as_ref())?;
                let mut file =
                    read_provider_file(path.as_ref()).map_err(|error| error.to_string())?;
                file.remove(entry).ok_or_else(|| format!("{path} has no key {entry}; add it"))
            }
            Provider::Dir(allowed) => {
                let path = Path::new(path).join(entry);
                check_path(allowed, &path)?;
                read_value(&path).map_err(|error| {
                    format!("cannot read {}: {error}; check the path", path.display())
                })
            }
        }
    }
}

/// Kafka's `DirectoryConfigProvider` gives the whole file, in UTF-8. Only a final line end is taken
/// off here, since Kafka either trims it later or cannot use the value.
fn read_value(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_VALUE_BYTES).read_to_end(&mut bytes)?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(io::Error::other(format!("it is not valid {}", encoding.name())));
    }
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::properties::parse_properties;

    #[test]
    fn a_providers_file_is_utf_8_and_keeps_its_spaces() {
        let folder = tempfile::tempdir().unwrap();
        let providers = Providers::declared_in(&parse_properties(b"config.providers=file,dir"));
        let (root, providers) = (folder.path().display(), providers.unwrap());
        let references = [format!("${{file:{root}/a:k}}"), format!("${{dir:{root}:a}}")];
        let resolve = |bytes: &[u8]| {
            std::fs::write(folder.path().join("a"), bytes).unwrap();
            references.each_ref().map(|reference| providers.resolve_text(reference))
        };
        for text in ["k=é \n", "\u{feff}k=é \r\n"] {
            assert_eq!(resolve(text.as_bytes()), [Ok("é ".into()), Ok("k=é ".into())]);
        }
        assert!(resolve(b"k=\xe9").into_iter().all(|it| it.unwrap_err().contains("UTF-8")));
    }

    #[test]
    fn others_read_only_what_is_expressly_allowed() {
        let folder = tempfile::tempdir().unwrap();
        let (root, open) = (folder.path().display(), folder.path().join("open"));
        std::fs::create_dir(&open).unwrap();
        std::fs::write(open.join("a"), "k=public\n").unwrap();
        std::fs::write(folder.path().join("b"), "k=hunter").unwrap();
        std::os::unix::fs::symlink(folder.path().join("b"), open.join("link")).unwrap();
        let declared = format!(
            "config.providers=env,file,dir\nconfig.providers.file.param.allowed.paths={root}/open\n\
             config.providers.dir.param.allowed.paths={root}/open"
        );
        let own = Providers::declared_in(&parse_properties(declared.as_bytes())).unwrap();
        assert_eq!(own.resolve_text("${env:PATH}"), Ok(std::env::var("PATH").unwrap()));

        let others = own.for_others();
        let text = format!("<${{file:{root}/open/a:k}}> ${{dir:{root}/open:a}} ${{x}} ${{");
        assert_eq!(others.resolve_text(&text).unwrap(), "<public> k=public ${x} ${");
        for reference in [
            "env:PATH".to_owned(),
            format!("file:{root}/b:k"),
            format!("file:{root}/missing:k"),
            format!("file:{root}/open/../b:k"),
            format!("file:{root}/open/link:k"),
            format!("dir:{root}/open:../b"),
            format!("dir:{root}/open:{root}/b"),
        ] {
            let error = others.resolve_text(&format!("${{{reference}}}")).unwrap_err();
            assert!(error.contains("may not be read") && !error.contains("hunter"), "{error}");
        }
    }
}
