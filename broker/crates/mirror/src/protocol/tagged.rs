//! Enums that travel as a byte, and then the variant's one field.

/// The variant after the name has the code 0 and no field, and is the default.
macro_rules! tagged_enum {
    (
        $(#[$meta:meta])* $name:ident: $first:ident,
        $($(#[$doc:meta])* $code:literal: $variant:ident($field:ty),)*
    ) => {
        $(#[$meta])*
        #[derive(Clone, Default, PartialEq)]
        #[allow(clippy::large_enum_variant, reason = "each call has only one")]
        pub enum $name {
            #[default]
            $first,
            $($(#[$doc])* $variant($field),)*
        }

        impl ferry_wire::fields::Field for $name {
            fn write(&self, out: &mut ferry_wire::fields::Writer) {
                match self {
                    Self::$first => out.put(&0i8),
                    $(Self::$variant(field) => out.put::<i8>(&$code).put(field),)*
                };
            }

            fn read(
                input: &mut ferry_wire::fields::Reader<'_>,
            ) -> Result<Self, ferry_wire::WireError> {
                match input.get::<i8>()? {
                    0 => Ok(Self::$first),
                    $($code => input.get().map(Self::$variant),)*
                    code => Err(ferry_wire::WireError::malformed(format!(
                        "{} {code} is unknown",
                        stringify!($name)
                    ))),
                }
            }
        }
    };
}
pub(super) use tagged_enum;
