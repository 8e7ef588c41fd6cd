//! Numbers, times and lists as people read them.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferry_wire::Timestamp;

/// The end of the year 9999, which is the last that can be written as a date.
const LAST_TIME: Timestamp = Timestamp(253_402_300_799_000);

/// Writes `1234567` as `1,234,567`. Offsets are never written so: people search for them.
pub fn number(value: impl TryInto<u64>) -> String {
    indicatif::HumanCount(value.try_into().unwrap_or(0)).to_string()
}

/// Writes `1 topic` or `2 topics`.
pub fn count(value: impl TryInto<u64>, noun: &str) -> String {
    let value = value.try_into().unwrap_or(0);
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 if duration.subsec_nanos() != 0 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 0..3600 => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
        seconds => humantime::format_duration(Duration::from_secs(seconds / 60 * 60)).to_string(),
    }
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub fn step(name: &str, wave: Option<&str>) -> String {
    wave.map_or(name.to_owned(), |wave| format!("{wave}: {name}"))
}

/// Gives the seconds to the millisecond, for JSON.
pub fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}

pub fn bytes(value: impl TryInto<u64>) -> String {
    indicatif::DecimalBytes(value.try_into().unwrap_or(0)).to_string()
}

/// A group's name may hold anything, escape sequences included.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// The first few items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item: Display>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {} more", shown.join(", "), number(more)),
    }
}

/// Quotes the text as one word for `sh`.
pub fn shell_word(text: &str) -> String {
    let quoted = shlex::Quoter::new().allow_nul(true).quote(text);
    quoted.expect("only a NUL can be refused, and it is allowed").into_owned()
}

/// One line of YAML, whatever the text holds.
pub fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// Breaks `text` at spaces. A word longer than `width` stays whole, so that it can be copied.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let options = textwrap::Options::new(width)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(Cow::into_owned).collect()
}

pub fn timestamp(at: Timestamp) -> String {
    time(UNIX_EPOCH + at.min(LAST_TIME).since(Timestamp(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_read_naturally() {
        assert_eq!(count(1, "topic"), "1 topic");
        assert_eq!(count(12_345, "record"), "12,345 records");
        assert_eq!(duration(Duration::from_millis(1_240)), "1.2s");
        assert_eq!(duration(Duration::from_millis(90_500)), "1m 30s");
        assert_eq!(duration(Duration::from_secs(3_725)), "1h 2m");

        assert_eq!(some_of(1..=7), "1, 2, 3, 4, 5 and 2 more");
        assert_eq!(shell_word("my plan's.yaml"), r#""my plan's.yaml""#);
    }

    #[test]
    fn wrapping_keeps_words_whole() {
        assert_eq!(wrap("one two three extraordinary", 7), ["one two", "three", "extraordinary"]);
    }
}
