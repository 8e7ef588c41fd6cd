//! Macros that declare structs, enums and calls in Kafka's encoding.

/// Declares structs whose fields are encoded in order, followed by a tag section.
///
/// Tagged fields come last, after a `;`, as `0 => pub name: Type,`. One that has its default value
/// is left out, so a struct can gain them and still read what was stored without them.
#[macro_export]
macro_rules! wire_struct {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty),* $(,)?
            $(; $($(#[$tag_meta:meta])* $tag:literal => $tag_vis:vis $tagged:ident: $tag_type:ty,)+)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Default, PartialEq)]
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: $type,)*
            $($($(#[$tag_meta])* $tag_vis $tagged: $tag_type,)+)?
        }

        impl $crate::fields::Field for $name {
            fn write(&self, out: &mut $crate::fields::Writer) {
                out$(.put(&self.$field))*.tags(&[$($(($tag, $crate::fields::unless_default(&self.$tagged)),)+)?]);
            }

            fn read(input: &mut $crate::fields::Reader<'_>) -> Result<Self, $crate::WireError> {
                #[allow(unused_mut, reason = "most structs have no tagged fields")]
                let mut value = Self { $($field: input.get()?,)* $($($tagged: Default::default(),)+)? };
                input.tags(|_tag, _field| {
                    $($(if _tag == $tag {
                        value.$tagged = _field.get()?;
                    })+)?
                    Ok(())
                })?;
                Ok(value)
            }
        }
    )*};
}

/// Makes two [`wire_struct!`]s the request and response of an API key with one version. That is
/// flexible, unless `flexible = false` follows.
#[macro_export]
macro_rules! wire_api {
    ($key:expr, $request:ty => $response:ty) => {
        $crate::wire_api!($key, $request => $response, flexible = true);
    };
    ($key:expr, $request:ty => $response:ty, flexible = $flexible:literal) => {
        $crate::wire_api!(@message $request, 1, $flexible);
        $crate::wire_api!(@message $response, 0, $flexible);

        impl $crate::__macro_support::kafka_protocol::protocol::Request for $request {
            const KEY: i16 = $key;
            type Response = $response;
        }
    };
    (@message $message:ty, $old_header_version:expr, $flexible:literal) => {
        const _: () = {
            use $crate::__macro_support::anyhow::Result;
            use $crate::__macro_support::kafka_protocol::protocol::{
                Decodable, Encodable, HeaderVersion, Message, VersionRange,
                buf::{ByteBuf, ByteBufMut},
            };

            impl Message for $message {
                const VERSIONS: VersionRange = VersionRange { min: 0, max: 0 };
                const DEPRECATED_VERSIONS: Option<VersionRange> = None;
            }

            impl HeaderVersion for $message {
                fn header_version(_: i16) -> i16 {
                    $old_header_version + i16::from($flexible)
                }
            }

            impl Encodable for $message {
                fn encode<B: ByteBufMut>(&self, out: &mut B, _: i16) -> Result<()> {
                    out.put_slice(&$crate::fields::Writer::new($flexible).put(self).take());
                    Ok(())
                }

                fn compute_size(&self, _: i16) -> Result<usize> {
                    Ok($crate::fields::Writer::new($flexible).put(self).take().len())
                }
            }

            impl Decodable for $message {
                fn decode<B: ByteBuf>(input: &mut B, _: i16) -> Result<Self> {
                    let body = input.get_bytes(input.remaining());
                    Ok($crate::fields::Reader::new(&body, $flexible).get()?)
                }
            }
        };
    };
}

/// Declares enums that travel as one byte. A code that is not listed reads as `Unknown`.
macro_rules! coded {
    (unknown = $unknown:literal; $(
        $(#[$meta:meta])*
        $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal $text:literal),* $(,)? }
    )*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            #[default]
            Unknown = $unknown,
            $($(#[$doc])* $variant = $code),*
        }

        impl $name {
            pub fn from_code(code: i8) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }

            pub fn code(self) -> i8 {
                self as i8
            }

            pub fn name(self) -> &'static str {
                match self {
                    Self::Unknown => "UNKNOWN",
                    $(Self::$variant => $text),*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl $crate::fields::Field for $name {
            fn write(&self, out: &mut $crate::fields::Writer) {
                out.put(&self.code());
            }

            fn read(input: &mut $crate::fields::Reader<'_>) -> Result<Self, $crate::WireError> {
                input.get().map(Self::from_code)
            }
        }
    )*};
}
pub(crate) use coded;
