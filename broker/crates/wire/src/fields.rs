//! The field encodings of Kafka's schemas, for the records and messages that `kafka-protocol` lacks.
//!
//! A *flexible* version has varint lengths and ends each struct with tagged fields; a *classic*
//! one has fixed-width lengths and no tags.

use bytes::{BufMut, Bytes};
use uuid::Uuid;

use crate::{MAX_FIELDS_PER_MESSAGE, WireError};

/// A value with an encoding in Kafka's schemas.
pub trait Field: Sized {
    fn write(&self, out: &mut Writer);
    fn read(input: &mut Reader<'_>) -> Result<Self, WireError>;
}

#[derive(Debug)]
pub struct Writer {
    bytes: Vec<u8>,
    flexible: bool,
}

impl Writer {
    pub fn new(flexible: bool) -> Self {
        Self { bytes: Vec::new(), flexible }
    }

    pub fn put<T: Field>(&mut self, value: &T) -> &mut Self {
        value.write(self);
        self
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    pub fn varint(&mut self, mut value: u32) -> &mut Self {
        while value >= 0x80 {
            self.bytes.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.put_u8(value as u8);
        self
    }

    pub fn string(&mut self, value: &str) -> &mut Self {
        self.nullable_string(Some(value))
    }

    /// A classic string holds 32,767 bytes; a longer one is cut there, at a character's edge.
    pub fn nullable_string(&mut self, value: Option<&str>) -> &mut Self {
        match value {
            _ if self.flexible => self.nullable_bytes(value.map(str::as_bytes)),
            None => self.put(&-1i16),
            Some(value) => {
                let kept = &value[..value.floor_char_boundary(i16::MAX as usize)];
                self.put(&(kept.len() as i16)).raw(kept.as_bytes())
            }
        }
    }

    pub fn nullable_bytes(&mut self, value: Option<&[u8]>) -> &mut Self {
        self.length(value.map(<[u8]>::len)).raw(value.unwrap_or_default())
    }

    /// The prefix of an array or a byte string.
    pub fn length(&mut self, length: Option<usize>) -> &mut Self {
        if self.flexible {
            self.varint(length.map_or(0, |length| length as u32 + 1))
        } else {
            self.put(&length.map_or(-1, |length| length as i32))
        }
    }

    pub fn array<I>(&mut self, items: I, mut each: impl FnMut(&mut Self, I::Item)) -> &mut Self
    where
        I: IntoIterator<IntoIter: ExactSizeIterator>,
    {
        let items = items.into_iter();
        self.length(Some(items.len()));
        items.for_each(|item| each(self, item));
        self
    }

    /// Ends a struct. Tags must come in rising order; those without a value are left out.
    pub fn tags(&mut self, tags: &[(u32, Option<Bytes>)]) -> &mut Self {
        if self.flexible {
            self.varint(tags.iter().filter(|(_, value)| value.is_some()).count() as u32);
            for (tag, value) in tags {
                if let Some(value) = value {
                    self.varint(*tag).varint(value.len() as u32).raw(value);
                }
            }
        }
        self
    }

    pub fn no_tags(&mut self) -> &mut Self {
        self.tags(&[])
    }

    /// Hands over what was written so far, and leaves the writer empty.
    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.bytes).into()
    }
}

/// A value's flexible encoding, as a tagged field holds it.
pub fn encoded<T: Field>(value: &T) -> Bytes {
    Writer::new(true).put(value).take()
}

/// What a tagged field holds, or `None` if it can be left out.
pub fn unless_default<T: Field + Default + PartialEq>(value: &T) -> Option<Bytes> {
    (*value != T::default()).then(|| encoded(value))
}

#[derive(Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    flexible: bool,
    elements_left: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], flexible: bool) -> Self {
        Self { rest: bytes, flexible, elements_left: MAX_FIELDS_PER_MESSAGE }
    }

    /// A record's leading version number may decide how the rest of it is encoded.
    pub fn set_flexible(&mut self, flexible: bool) {
        self.flexible = flexible;
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn get<T: Field>(&mut self) -> Result<T, WireError> {
        T::read(self)
    }

    /// Reads a field that only some versions have.
    pub fn get_if<T: Field>(&mut self, present: bool, default: T) -> Result<T, WireError> {
        if present { self.get() } else { Ok(default) }
    }

    pub fn raw(&mut self, length: usize) -> Result<&'a [u8], WireError> {
        let (taken, rest) = self.rest.split_at_checked(length).ok_or(WireError::Truncated)?;
        self.rest = rest;
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], WireError> {
        let (taken, rest) = self.rest.split_first_chunk().ok_or(WireError::Truncated)?;
        self.rest = rest;
        Ok(*taken)
    }

    pub fn varint(&mut self) -> Result<u32, WireError> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let [byte] = self.fixed()?;
            value |= u32::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(WireError::malformed("a varint is longer than five bytes"))
    }

    fn length(&mut self) -> Result<Option<usize>, WireError> {
        let length = if self.flexible {
            self.varint()?.checked_sub(1).map(|length| length as usize)
        } else {
            usize::try_from(self.get::<i32>()?).ok()
        };
        match length {
            Some(length) if length > self.rest.len() => Err(WireError::Truncated),
            _ => Ok(length),
        }
    }

    pub fn nullable_bytes(&mut self) -> Result<Option<&'a [u8]>, WireError> {
        self.length()?.map(|length| self.raw(length)).transpose()
    }

    pub fn nullable_string(&mut self) -> Result<Option<&'a str>, WireError> {
        let length =
            if self.flexible { self.length()? } else { usize::try_from(self.get::<i16>()?).ok() };
        let Some(length) = length else { return Ok(None) };
        let text = std::str::from_utf8(self.raw(length)?);
        text.map(Some).map_err(|_| WireError::malformed("a string is not UTF-8"))
    }

    pub fn nullable_array<T>(
        &mut self,
        mut each: impl FnMut(&mut Self) -> Result<T, WireError>,
    ) -> Result<Option<Vec<T>>, WireError> {
        let Some(count) = self.length()? else { return Ok(None) };
        self.elements_left = (self.elements_left.checked_sub(count))
            .ok_or_else(|| WireError::malformed("too many array elements"))?;
        (0..count).map(|_| each(self)).collect::<Result<_, _>>().map(Some)
    }

    pub fn array<T>(
        &mut self,
        each: impl FnMut(&mut Self) -> Result<T, WireError>,
    ) -> Result<Vec<T>, WireError> {
        required(self.nullable_array(each)?)
    }

    /// Ends a struct, handing each tagged field to `each`, which ignores those it does not know.
    pub fn tags(
        &mut self,
        mut each: impl FnMut(u32, &mut Reader<'a>) -> Result<(), WireError>,
    ) -> Result<(), WireError> {
        if self.flexible {
            for _ in 0..self.varint()? {
                let tag = self.varint()?;
                let length = self.varint()? as usize;
                each(tag, &mut Reader::new(self.raw(length)?, true))?;
            }
        }
        Ok(())
    }

    pub fn skip_tags(&mut self) -> Result<(), WireError> {
        self.tags(|_, _| Ok(()))
    }
}

fn required<T>(value: Option<T>) -> Result<T, WireError> {
    value.ok_or_else(|| WireError::malformed("a required field is null"))
}

macro_rules! big_endian {
    ($($number:ty),*) => {$(
        impl Field for $number {
            fn write(&self, out: &mut Writer) {
                out.raw(&self.to_be_bytes());
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
                input.fixed().map(Self::from_be_bytes)
            }
        }
    )*};
}
big_endian!(i8, i16, u16, i32, u32, i64, f64);

macro_rules! field {
    ($type:ty, |$value:ident, $out:ident| $write:expr, |$input:ident| $read:expr) => {
        impl Field for $type {
            fn write(&self, $out: &mut Writer) {
                let $value = self;
                $write;
            }

            fn read($input: &mut Reader<'_>) -> Result<Self, WireError> {
                Ok($read)
            }
        }
    };
}
field!(bool, |value, out| out.put(&i8::from(*value)), |input| input.get::<i8>()? != 0);
field!(Uuid, |value, out| out.raw(value.as_bytes()), |input| Uuid::from_bytes(input.fixed()?));
field!(String, |value, out| out.string(value), |input| required(input.get()?)?);
field!(Bytes, |value, out| out.nullable_bytes(Some(value)), |input| required(input.get()?)?);
field!(crate::Timestamp, |value, out| out.put(&value.0), |input| Self(input.get()?));
field!(Option<String>, |value, out| out.nullable_string(value.as_deref()), |input| {
    input.nullable_string()?.map(str::to_owned)
});
field!(Option<Bytes>, |value, out| out.nullable_bytes(value.as_deref()), |input| {
    input.nullable_bytes()?.map(Bytes::copy_from_slice)
});

impl<T: Field> Field for Vec<T> {
    fn write(&self, out: &mut Writer) {
        out.array(self, |out, item| item.write(out));
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        input.array(T::read)
    }
}

impl<T: Field> Field for Option<Vec<T>> {
    fn write(&self, out: &mut Writer) {
        match self {
            Some(items) => out.put(items),
            None => out.length(None),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        input.nullable_array(T::read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_follow_the_version() {
        let names = vec!["ab".to_owned()];
        assert_eq!(&Writer::new(true).put(&names).no_tags().take()[..], b"\x02\x03ab\x00");
        assert_eq!(&Writer::new(false).put(&names).no_tags().take()[..], b"\0\0\0\x01\0\x02ab");
    }

    #[test]
    fn unknown_tags_are_skipped() {
        let tags = [(1, Some(encoded(&7i32))), (2, None), (300, Some(encoded(&true)))];
        let bytes = Writer::new(true).tags(&tags).put(&9i8).take();
        let mut input = Reader::new(&bytes, true);
        let mut known = 0i32;
        input
            .tags(|tag, field| {
                known = field.get_if(tag == 1, known)?;
                Ok(())
            })
            .unwrap();
        assert_eq!((known, input.get::<i8>().unwrap()), (7, 9));
    }

    #[test]
    fn a_count_past_the_end_is_refused() {
        let result = Reader::new(&[0x7f, 0xff, 0xff, 0xff], false).get::<Vec<i64>>();
        assert_eq!(result, Err(WireError::Truncated));
    }
}
