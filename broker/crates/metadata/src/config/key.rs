//! A config as the code names it, so that a wrong name or type does not compile.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use super::definition::Definition;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    Broker,
    Topic,
}

/// A config whose value is a `T`.
pub struct ConfigKey<T> {
    pub(super) definition: &'static Definition,
    pub(super) scope: Scope,
    pub(super) value: PhantomData<fn() -> T>,
}

impl<T> ConfigKey<T> {
    pub const fn name(self) -> &'static str {
        self.definition.name
    }

    pub const fn is_dynamic(self) -> bool {
        self.definition.dynamic
    }
}

impl<T> Clone for ConfigKey<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for ConfigKey<T> {}

impl<T> fmt::Display for ConfigKey<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A type that a config can have.
pub trait ConfigValue: Sized {
    /// `text` is `None` for a config that is not set and has no default.
    fn read(text: Option<&str>) -> Option<Self>;
}

macro_rules! whole_numbers {
    ($($type:ty),*) => {$(
        impl ConfigValue for $type {
            fn read(text: Option<&str>) -> Option<Self> {
                // Kafka takes "-0", which no unsigned type would parse.
                text?.parse::<i64>().ok()?.try_into().ok()
            }
        }
    )*};
}

whole_numbers!(i16, i32, i64, u64, usize);

impl ConfigValue for f64 {
    fn read(text: Option<&str>) -> Option<Self> {
        text?.parse().ok()
    }
}

impl ConfigValue for bool {
    fn read(text: Option<&str>) -> Option<Self> {
        Some(text?.eq_ignore_ascii_case("true"))
    }
}

/// The config counts milliseconds.
impl ConfigValue for Duration {
    fn read(text: Option<&str>) -> Option<Self> {
        u64::read(text).map(Self::from_millis)
    }
}

/// A negative number means that there is no limit.
impl ConfigValue for Option<u64> {
    fn read(text: Option<&str>) -> Option<Self> {
        i64::read(text).map(|number| number.try_into().ok())
    }
}

impl ConfigValue for String {
    fn read(text: Option<&str>) -> Option<Self> {
        text.map(Self::from)
    }
}

impl ConfigValue for Option<String> {
    fn read(text: Option<&str>) -> Option<Self> {
        Some(String::read(text))
    }
}

/// Declares a [`ConfigKey`] for each row, and `DEFINITIONS` for all of them.
macro_rules! keys {
    ($scope:ident; $($name:ident: $type:ty = $definition:expr;)*) => {
        $(pub const $name: super::key::ConfigKey<$type> = super::key::ConfigKey {
            definition: &$definition,
            scope: super::key::Scope::$scope,
            value: std::marker::PhantomData,
        };)*

        const DEFINITIONS: &[Definition] = &[$(*$name.definition),*];

        #[test]
        fn every_legal_value_fits_the_type_of_its_key() {
            $(super::key::assert_type_fits($name);)*
        }
    };
}

pub(super) use keys;

#[cfg(test)]
pub(super) fn assert_type_fits<T: ConfigValue>(key: ConfigKey<T>) {
    use super::definition::Kind;

    let extremes = match key.definition.kind {
        Kind::Int(min, max) => vec![min.into(), max.into()],
        Kind::Long(min) => vec![min, i64::MAX],
        _ => Vec::new(),
    };
    for number in extremes {
        assert!(T::read(Some(&number.to_string())).is_some(), "{key} cannot hold {number}");
    }
    assert!(T::read(key.definition.default).is_some(), "{key} cannot hold its default");
}
