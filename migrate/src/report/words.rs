//! Numbers, times and lists as people read them.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

/// `1234567` as `1,234,567`. Offsets are never written so: people search for them.
pub fn number(value: impl TryInto<u64>) -> String {
    indicatif::HumanCount(value.try_into().unwrap_or(0)).to_string()
}

/// `1 topic`, `2 topics`.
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

/// For JSON, to the millisecond.
pub fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}

pub fn bytes(value: impl TryInto<u64>) -> String {
    indicatif::DecimalBytes(value.try_into().unwrap_or(0)).to_string()
}

/// Reads `500kB`, `1.5 GiB` or `1000`. Zero is no size.
pub fn parse_bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase().replace('_', "");
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit {
        "" | "b" => 1,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1_u64 << 30,
        _ => return None,
    };
    let size = digits.trim().parse::<f64>().ok()? * unit as f64;
    (1.0..1e18).contains(&size).then_some(size as u64)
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

/// One word for `sh`.
pub fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+:=@".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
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
    if console::measure_text_width(text) <= width {
        return vec![text.to_owned()];
    }
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line)
                if console::measure_text_width(line) + console::measure_text_width(word)
                    < width =>
            {
                line.push(' ');
                line.push_str(word);
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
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
        assert_eq!(["1.5 KiB", "50MB", "9"].map(parse_bytes), [1_536, 50_000_000, 9].map(Some));
        assert_eq!(["0", "-1", "5Mbps", "1,5MB", "inf"].map(parse_bytes), [None; 5]);
        assert_eq!(some_of(1..=7), "1, 2, 3, 4, 5 and 2 more");
        assert_eq!(shell_word("my plan's.yaml"), r"'my plan'\''s.yaml'");
    }

    #[test]
    fn wrapping_keeps_words_whole() {
        assert_eq!(wrap("one two three extraordinary", 7), ["one two", "three", "extraordinary"]);
    }
}
