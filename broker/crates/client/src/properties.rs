//! Properties files, which mean here what they mean to Kafka.
//!
//! The one addition is that a byte-order mark decides a file's encoding. Java knows no such mark.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use encoding_rs::mem::decode_latin1;
use encoding_rs::{Encoding, UTF_8};
use java_properties::{LineContent, PropertiesIter};
use regex::{Captures, Regex};

/// A stock `server.properties` has 6 KiB, and a PEM trust store written inline about 300 KiB.
const MAX_FILE_BYTES: usize = 1 << 20;

/// Values may be secrets: do not print them.
pub type Properties = BTreeMap<String, String>;

/// It never holds any text of the file, which may be a secret.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct PropertiesError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("cannot read the file: {0}")]
    Unreadable(io::Error),
    #[error("larger than 1 MiB, so not a properties file; check the path")]
    TooLarge,
    #[error("not a text file; it should hold lines of key=value")]
    NotText,
    #[error("not valid {0}; save it as {0}")]
    Undecodable(&'static str),
    #[error(
        "line {0}: \\u must be followed by a character's four hex digits; write \\\\ for a backslash"
    )]
    BadEscape(usize),
    #[error(
        "line {0} ends in a backslash, which puts the secret below it into its value; remove it"
    )]
    SwallowsSecret(usize),
}

/// Reads a broker's or a client's config file. It is ISO-8859-1, unless it has a byte-order mark.
/// Values are trimmed, as Kafka's `ConfigDef` trims them.
pub fn read_properties(path: impl AsRef<Path>) -> Result<Properties, PropertiesError> {
    read(path.as_ref(), parse_config)
}

/// Reads a config file as Java does, to which a byte-order mark is text like any other.
pub fn read_properties_as_java(path: impl AsRef<Path>) -> Result<Properties, PropertiesError> {
    read(path.as_ref(), |bytes| parse(&decode_latin1(bytes)).map(trim_values))
}

/// Reads a file as Kafka's `FileConfigProvider` does: in UTF-8, and without trimming.
pub(crate) fn read_provider_file(path: &Path) -> Result<Properties, PropertiesError> {
    read(path, |bytes| parse(&decode(UTF_8, bytes)?))
}

/// One line of a properties file, without its line end. It is ASCII, so every reader agrees on it.
pub fn property_line(key: &str, value: &str) -> String {
    format!("{}={}", escape_property_key(key), escape(value, ""))
}

/// What a value means in a properties file. Its own line ends are kept, unless a backslash precedes them.
pub fn unescape_property(value: &str) -> Option<String> {
    let line = value.replace("\\\n", "").replace('\n', r"\n").replace('\r', r"\r");
    parse(&format!("key={line}")).ok()?.remove("key")
}

pub fn escape_property_key(key: &str) -> String {
    escape(key, " =:#!")
}

/// The library's writer is of no use here: it pads no `\u` escape, and writes no surrogates.
fn escape(text: &str, special: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match u8::try_from(unit).map(char::from) {
            Ok(mark) if mark == '\\' || special.contains(mark) => escaped.extend(['\\', mark]),
            Ok(plain @ ' '..='~') => escaped.push(plain),
            _ => _ = write!(escaped, r"\u{unit:04x}"),
        }
    }
    escaped
}

fn read(
    path: &Path,
    parse: fn(&[u8]) -> Result<Properties, Problem>,
) -> Result<Properties, PropertiesError> {
    let mut bytes = Vec::new();
    let length = File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    let parsed = match length {
        Ok(..=MAX_FILE_BYTES) => parse(&bytes),
        Ok(_) => Err(Problem::TooLarge),
        Err(error) => Err(Problem::Unreadable(error)),
    };
    parsed.map_err(|problem| PropertiesError { path: path.to_owned(), problem })
}

#[cfg(test)]
pub(crate) fn parse_properties(bytes: &[u8]) -> Properties {
    parse_config(bytes).unwrap()
}

fn parse_config(bytes: &[u8]) -> Result<Properties, Problem> {
    // `encoding_rs` has no `Encoding` for ISO-8859-1. Its windows-1252 differs from 0x80 to 0x9F.
    let text = match Encoding::for_bom(bytes) {
        Some((encoding, _)) => decode(encoding, bytes)?,
        None => decode_latin1(bytes),
    };
    parse(&text).map(trim_values)
}

/// A byte-order mark overrides `encoding`.
fn decode<'a>(encoding: &'static Encoding, bytes: &'a [u8]) -> Result<Cow<'a, str>, Problem> {
    let (text, used, is_malformed) = encoding.decode(bytes);
    if is_malformed { Err(Problem::Undecodable(used.name())) } else { Ok(text) }
}

/// Java's `trim` leaves a no-break space, which is how a UTF-8 `à` ends when read as ISO-8859-1.
fn trim_values(mut properties: Properties) -> Properties {
    for value in properties.values_mut() {
        *value = value.trim_matches(|it| it <= ' ').to_owned();
    }
    properties
}

/// As in Java, the last of several lines with one key wins.
fn parse(text: &str) -> Result<Properties, Problem> {
    if text.contains('\0') {
        return Err(Problem::NotText);
    }
    // The library loses a last line that ends in a backslash, unless a line end follows.
    let text = join_surrogates(text).replace("\r\n", "\n") + "\n";
    let lines: Vec<_> = text.split(['\n', '\r']).collect();
    let mut properties = Properties::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
        match line.map(|line| (line.line_number(), line.consume_content())) {
            Ok((number, LineContent::KVPair(key, value))) => {
                if let Some(further) = swallowed_secret(&key, &value, &lines[number - 1..]) {
                    return Err(Problem::SwallowsSecret(number + further));
                }
                properties.insert(key, value);
            }
            Ok((_, LineContent::Comment(_))) => {}
            Err(error) => {
                // The library reads escapes in comments too, where `C:\users` is no mistake.
                let number = error.line_number().unwrap_or(1);
                let line = lines.get(number - 1).copied().unwrap_or_default();
                if !line.trim_ascii_start().starts_with(['#', '!']) {
                    return Err(Problem::BadEscape(number));
                }
            }
        }
    }
    Ok(properties)
}

/// Returns which of a setting's `lines` joins a secret's line to it. The secret would then show
/// wherever that setting does. Only a JAAS line has options that look like such keys.
fn swallowed_secret(key: &str, value: &str, lines: &[&str]) -> Option<usize> {
    #[allow(clippy::unwrap_used, reason = "the pattern is fixed")]
    static SECRET_KEY: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[[:word:].-]+\.(password|secret|jaas\.config|keystore\.key)[ \t]*[=:]")
            .unwrap()
    });
    let is_swallowed = |line: &str| {
        SECRET_KEY.find(line.trim_ascii_start()).is_some_and(|it| value.contains(it.as_str()))
    };
    let mut continued = lines.windows(2).take_while(|pair| pair[0].ends_with('\\'));
    continued.position(|pair| is_swallowed(pair[1])).filter(|_| !key.ends_with("jaas.config"))
}

/// Java escapes a character beyond U+FFFF as two surrogates, which the library refuses.
fn join_surrogates(text: &str) -> Cow<'_, str> {
    #[allow(clippy::unwrap_used, reason = "the pattern is fixed")]
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\\\\|\\u([dD][89abAB][[:xdigit:]]{2})\\u([[:xdigit:]]{4})").unwrap()
    });
    ESCAPES.replace_all(text, |found: &Captures<'_>| {
        let unit = |group| u16::from_str_radix(found.get(group)?.as_str(), 16).ok();
        let joined = || String::from_utf16(&[unit(1)?, unit(2)?]).ok();
        joined().unwrap_or_else(|| found[0].to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(bytes: &[u8]) -> Vec<String> {
        parse_properties(bytes).iter().map(|(key, value)| format!("{key}|{value}")).collect()
    }

    #[test]
    fn line_ends_and_stray_spaces_do_not_matter() {
        assert_eq!(pairs(b"a=1\r\n  b : 2 \t\r\n\r\nc 3\rd="), ["a|1", "b|2", "c|3", "d|"]);
    }

    #[test]
    fn a_file_without_a_mark_is_latin_1() {
        assert_eq!(pairs(b"a=\xe9\nb=\\u00e9\nc=\x80\x9f"), ["a|é", "b|é", "c|\u{80}\u{9f}"]);
        assert_eq!(pairs("a=é\nb=à\nc=Å".as_bytes()), ["a|Ã©", "b|Ã\u{a0}", "c|Ã\u{85}"]);
    }

    #[test]
    fn a_byte_order_mark_decides_the_encoding() {
        let text = "\u{feff}k=é€";
        let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
        for bytes in [Vec::from(text), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(pairs(&bytes), ["k|é€"]);
        }
        assert!(matches!(parse_config(b"\xef\xbb\xbfk=\xe9"), Err(Problem::Undecodable("UTF-8"))));
    }

    #[test]
    fn only_a_backslash_at_the_very_end_continues_a_line() {
        assert_eq!(pairs(b"a=x \\\n   #y \\\r\n z\nb=1\\"), ["a|x #y z", "b|1"]);
        assert_eq!(pairs(b"a=x\\\\\nb=1"), ["a|x\\", "b|1"]);
        assert_eq!(pairs(b"a=x\\ \n  y=1"), ["a|x", "y|1"]);
        assert_eq!(parse("a=x\\ \n").unwrap()["a"], "x ");
    }

    #[test]
    fn a_stray_backslash_does_not_put_a_secret_into_another_setting() {
        for secret in ["ssl.key.password=x", " listener.name.a.plain.sasl.jaas.config : x"] {
            let text = format!("a=1\r\nb=2,\\\r\n 3\\\r\n{secret}");
            assert!(matches!(parse(&text), Err(Problem::SwallowsSecret(3))), "{secret}");
        }
        assert_eq!(pairs(b"a=C:\\\\\nssl.key.password=x").len(), 2);
        assert_eq!(pairs(b"sasl.jaas.config=M required \\\n oauth.client.secret=x;").len(), 1);
    }

    #[test]
    fn comments_may_hold_anything() {
        assert_eq!(pairs(b"a=1\r\r # see C:\\users \\\nb=2\n! c=3"), ["a|1", "b|2"]);
    }

    #[test]
    fn a_written_line_reads_back_the_same() {
        for text in ["é€😀", r"C:\users\ud83d\ude00", "#a = b:c", "two\nlines\u{a0}"] {
            let line = property_line(text, text);
            assert!(line.is_ascii());
            assert_eq!(pairs(line.as_bytes()), [format!("{text}|{text}")]);
        }
    }

    #[test]
    fn an_error_names_file_and_line_but_no_value() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("client.properties");
        std::fs::write(&path, "# first\r\na=1\r\npassword=hunter\\uzz22").unwrap();
        let error = read_properties(&path).unwrap_err();
        assert!(error.to_string().contains("client.properties: line 3:"), "{error}");
        assert!(!format!("{error} {error:?}").contains("hunter"));
    }

    #[test]
    fn other_kinds_of_file_are_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, vec![b'a'; MAX_FILE_BYTES + 1]).unwrap();
        assert!(matches!(read_properties(&file).unwrap_err().problem, Problem::TooLarge));
        assert!(matches!(parse_config(b"\xfe\xed\xfe\xed\0\0\0\x02"), Err(Problem::NotText)));
    }
}
