//! One config's name, default and legal values.

/// The longest value that Kafka stores.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Bool,
    /// A switch for something that Ferry lacks, named here.
    Unsupported(&'static str),
    Int(i32, i32),
    /// The value is -1 for the default, or 1 to 9.
    GzipLevel,
    /// The value is at least this.
    Long(i64),
    /// The value is from 0 to 1.
    Ratio,
    Text,
    OneOf(&'static [&'static str]),
    List,
    ListOf(&'static [&'static str]),
    /// The value is `*`, or a list of `partition:broker`.
    Replicas,
    /// The value is a list of `host:count`.
    AddressLimits,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Definition {
    pub name: &'static str,
    pub kind: Kind,
    pub default: Option<&'static str>,
    /// Whether it can change while the broker runs.
    pub dynamic: bool,
    /// For a topic config, the broker configs that give its default: the first one set wins. Each
    /// comes with the factor that converts it to this config's unit.
    pub synonyms: &'static [(&'static str, i64)],
}

pub(super) const fn fixed(name: &'static str, kind: Kind, default: &'static str) -> Definition {
    Definition { name, kind, default: Some(default), dynamic: false, synonyms: &[] }
}

pub(super) const fn optional(name: &'static str, kind: Kind) -> Definition {
    Definition { default: None, ..fixed(name, kind, "") }
}

pub(super) const fn dynamic(name: &'static str, kind: Kind, default: &'static str) -> Definition {
    Definition { dynamic: true, ..fixed(name, kind, default) }
}

pub(super) const fn int(min: i32) -> Kind {
    Kind::Int(min, i32::MAX)
}

pub(super) const INT_MAX: &str = "2147483647";
pub(super) const LONG_MAX: &str = "9223372036854775807";

pub fn list_items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

impl Definition {
    pub(super) const fn from(self, synonyms: &'static [(&'static str, i64)]) -> Self {
        Self { synonyms, ..self }
    }

    /// The error is a sentence that says what the value must be.
    pub fn check(&self, value: &str) -> Result<(), String> {
        if value.len() > MAX_VALUE_BYTES {
            return Err(format!("The value of {} is over {MAX_VALUE_BYTES} bytes.", self.name));
        }
        let value = value.trim();
        let Some(wanted) = Self::wanted(self.kind, value) else { return Ok(()) };
        Err(format!("Invalid value {value:?} for {}: it must be {wanted}.", self.name))
    }

    /// Returns what a value of this kind must be, if this one is not that.
    pub fn wanted(kind: Kind, value: &str) -> Option<String> {
        let is = |word: &str| value.eq_ignore_ascii_case(word);
        Some(match kind {
            Kind::Unsupported(what) if !is("false") => {
                format!("false, as Ferry does not support {what}")
            }
            Kind::Bool if !is("true") && !is("false") => "true or false".into(),
            Kind::Int(min, max) if !value.parse().is_ok_and(|n: i32| (min..=max).contains(&n)) => {
                format!("a whole number from {min} to {max}")
            }
            Kind::GzipLevel if !matches!(value.parse(), Ok(-1 | 1..=9)) => {
                "-1, or from 1 to 9".into()
            }
            Kind::Long(min) if !value.parse().is_ok_and(|n: i64| n >= min) => match min {
                i64::MIN => "a whole number".into(),
                _ => format!("a whole number of at least {min}"),
            },
            Kind::Ratio if !value.parse().is_ok_and(|n: f64| (0.0..=1.0).contains(&n)) => {
                "a number from 0 to 1".into()
            }
            Kind::OneOf(words) if !words.contains(&value) => format!("one of {}", words.join(", ")),
            Kind::ListOf(words) if !list_items(value).all(|item| words.contains(&item)) => {
                format!("a list drawn from {}", words.join(", "))
            }
            Kind::Replicas if value != "*" && !list_items(value).all(is_replica) => {
                "* or a list of partition:broker".into()
            }
            Kind::AddressLimits if !list_items(value).all(is_address_limit) => {
                "a list of host:count".into()
            }
            _ => return None,
        })
    }

    /// The type's code in DescribeConfigs.
    pub fn wire_type(&self) -> i8 {
        match self.kind {
            Kind::Bool | Kind::Unsupported(_) => 1,
            Kind::Text | Kind::OneOf(_) | Kind::AddressLimits => 2,
            Kind::Int(..) | Kind::GzipLevel => 3,
            Kind::Long(_) => 5,
            Kind::Ratio => 6,
            Kind::List | Kind::ListOf(_) | Kind::Replicas => 7,
        }
    }
}

fn is_replica(item: &str) -> bool {
    item.split_once(':').is_some_and(|(a, b)| a.parse::<u32>().is_ok() && b.parse::<u32>().is_ok())
}

fn is_address_limit(item: &str) -> bool {
    item.rsplit_once(':').is_some_and(|(_, count)| count.trim().parse::<usize>().is_ok())
}
