//! Java properties files, as people really write them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use java_properties::PropertiesIter;

/// A stock `server.properties` has 6 KiB, and a PEM trust store written inline about 300 KiB.
const MAX_FILE_BYTES: usize = 1 << 20;

const BOM: char = '\u{feff}';

/// Keys and values, both trimmed. Values may be secrets: do not print them.
pub type Properties = BTreeMap<String, String>;

/// Never holds any text of the file, which may be a secret.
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
    #[error(
        "line {0}: \\u must be followed by a character's four hex digits; write \\\\ for a backslash"
    )]
    BadEscape(usize),
}

pub fn read_properties(path: impl AsRef<Path>) -> Result<Properties, PropertiesError> {
    read(path.as_ref(), parse)
}

/// As Apache Kafka reads the file: in Latin-1, and with no allowance for slips.
pub fn read_properties_as_java(path: impl AsRef<Path>) -> Result<Properties, PropertiesError> {
    read(path.as_ref(), parse_as_java)
}

fn read(
    path: &Path,
    parse: fn(&[u8]) -> Result<Properties, Problem>,
) -> Result<Properties, PropertiesError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(Problem::Unreadable)
        .and_then(|_| parse(&bytes))
        .map_err(|problem| PropertiesError { path: path.to_owned(), problem })
}

#[cfg(test)]
pub(crate) fn parse_properties(bytes: &[u8]) -> Properties {
    parse(bytes).unwrap()
}

/// As in Java, the last of several lines with one key wins.
fn parse(bytes: &[u8]) -> Result<Properties, Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Problem::TooLarge);
    }
    let text = decode_text(bytes).filter(|text| !text.contains('\0')).ok_or(Problem::NotText)?;
    parse_text(&tidy(&text))
}

fn parse_as_java(bytes: &[u8]) -> Result<Properties, Problem> {
    if bytes.contains(&0) {
        return Err(Problem::NotText);
    }
    let text = String::from_iter(bytes.iter().copied().map(char::from)).replace("\r\n", "\n");
    let (mut kept, mut continued) = (String::new(), false);
    for line in text.split(['\n', '\r']) {
        if continued || !line.trim_start().starts_with(['#', '!']) {
            kept.push_str(line);
            continued = is_continued(line);
        }
        kept.push('\n');
    }
    parse_text(&kept)
}

fn is_continued(line: &str) -> bool {
    line.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1
}

fn parse_text(text: &str) -> Result<Properties, Problem> {
    // The mark makes the parser read UTF-8 rather than Latin-1.
    let text = format!("{BOM}{text}");
    let mut properties = Properties::new();
    PropertiesIter::new(text.as_bytes())
        .read_into(|key, value| {
            properties.insert(key.trim().to_owned(), value.trim().to_owned());
        })
        .map_err(|error| Problem::BadEscape(error.line_number().unwrap_or(1)))?;
    Ok(properties)
}

/// UTF-16 if it is marked so, else UTF-8 if it is valid, else Java's own Latin-1.
fn decode_text(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).map(Result::ok).collect()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Some(match std::str::from_utf8(rest) {
            Ok(text) => text.to_owned(),
            Err(_) => rest.iter().copied().map(char::from).collect(),
        }),
    }
}

/// Keeps line numbers, and removes what would trip the parser: spaces after a continuing
/// backslash, escapes inside comments, and a last line that continues into nothing.
fn tidy(text: &str) -> String {
    let mut tidied = String::with_capacity(text.len() + 2);
    let mut continued = false;
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).peekable();
    while let Some(whole) = lines.next() {
        let mut line = whole.trim_start_matches(BOM).trim();
        // To Java this backslash escapes a space. It must not swallow the setting on the next line.
        if line.ends_with('\\')
            && !whole.ends_with('\\')
            && lines.peek().is_some_and(|it| is_setting(it))
        {
            line = whole.trim_start_matches(BOM).trim_start();
        }
        if continued || !line.starts_with(['#', '!']) {
            tidied.push_str(line);
            continued = is_continued(line);
        }
        tidied.push('\n');
    }
    tidied
}

/// A JAAS option looks much the same, but has no dot in its name or has quotes around its value.
fn is_setting(line: &str) -> bool {
    line.split_once('=').is_some_and(|(key, value)| {
        let key = key.trim();
        (key.contains('.') || key == "listeners")
            && key.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it))
            && !value.trim_start().starts_with(['"', '\''])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(bytes: &[u8]) -> Vec<String> {
        parse_properties(bytes).iter().map(|(key, value)| format!("{key}|{value}")).collect()
    }

    #[test]
    fn marks_line_ends_and_stray_spaces_do_not_matter() {
        assert_eq!(
            pairs(b"\xef\xbb\xbfa=1\r\n  b : 2 \t\r\n\r\nc 3\rd="),
            ["a|1", "b|2", "c|3", "d|"]
        );
    }

    #[test]
    fn every_usual_encoding_reads_the_same() {
        let utf16: Vec<u8> = "\u{feff}k=é".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["k=é".as_bytes(), b"k=\xe9", b"k=\\u00e9", &utf16] {
            assert_eq!(pairs(bytes), ["k|é"]);
        }
    }

    #[test]
    fn lines_continue_even_with_a_space_after_the_backslash() {
        assert_eq!(pairs(b"a=x \\  \n   #y \\\n z\nb=1\\"), ["a|x #y z", "b|1"]);
        assert_eq!(pairs(b"a=x\\\\\nb=1"), ["a|x\\", "b|1"]);
        assert_eq!(pairs(b"a=x\\ \nssl.client.auth=required"), ["a|x", "ssl.client.auth|required"]);
    }

    #[test]
    fn comments_may_hold_anything() {
        assert_eq!(pairs(b"# see C:\\users \\\na=1\n! b=2"), ["a|1"]);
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
        assert!(matches!(parse(&vec![b'a'; MAX_FILE_BYTES + 1]), Err(Problem::TooLarge)));
        assert!(matches!(parse(b"\xfe\xed\xfe\xed\0\0\0\x02"), Err(Problem::NotText)));
    }
}
