//! As much of DER as Kerberos needs.

pub(super) const INTEGER: u8 = 0x02;
pub(super) const BITS: u8 = 0x03;
pub(super) const OCTETS: u8 = 0x04;
pub(super) const OID: u8 = 0x06;
pub(super) const TIME: u8 = 0x18;
pub(super) const TEXT: u8 = 0x1b;
pub(super) const SEQUENCE: u8 = 0x30;
const FIELD: u8 = 0xa0;
const LONG_LENGTH: u8 = 0x80;

pub(super) const fn application(number: u8) -> u8 {
    0x60 | number
}

pub(super) fn value(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = content.len().to_be_bytes();
    let length = &length[(content.len().leading_zeros() as usize / 8).min(length.len() - 1)..];
    let count = (content.len() >= LONG_LENGTH.into()).then_some(LONG_LENGTH | length.len() as u8);
    [&[tag], count.as_slice(), length, content].concat()
}

pub(super) fn integer(number: u32) -> Vec<u8> {
    // One bit more than it has, for the sign.
    let bytes = (32 - number.leading_zeros() as usize) / 8 + 1;
    value(INTEGER, &u64::from(number).to_be_bytes()[8 - bytes..])
}

/// A sequence of numbered fields.
pub(super) fn fields(fields: &[(u8, Vec<u8>)]) -> Vec<u8> {
    let fields = fields.iter().flat_map(|(number, content)| value(FIELD | number, content));
    value(SEQUENCE, &Vec::from_iter(fields))
}

/// The first value's tag and content, and what follows it.
fn split(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let ([tag, first], rest) = bytes.split_first_chunk()?;
    let (length, rest) = match first.checked_sub(LONG_LENGTH) {
        None => (usize::from(*first), rest),
        Some(count @ 1..=4) => {
            let (length, rest) = rest.split_at_checked(count.into())?;
            (length.iter().fold(0, |length, byte| length << 8 | usize::from(*byte)), rest)
        }
        Some(_) => return None,
    };
    rest.split_at_checked(length).map(|(content, rest)| (*tag, content, rest))
}

/// What is inside a value, whatever its tag.
pub(super) fn content(value: &[u8]) -> Option<&[u8]> {
    split(value).map(|(_, content, _)| content)
}

/// The value in one numbered field of a sequence.
pub(super) fn field(sequence: &[u8], number: u8) -> Option<&[u8]> {
    let mut rest = content(sequence)?;
    loop {
        let (tag, content, later) = split(rest)?;
        if tag == FIELD | number {
            return Some(content);
        }
        rest = later;
    }
}

pub(super) fn integer_field(sequence: &[u8], number: u8) -> Option<u32> {
    let bytes = content(field(sequence, number)?)?;
    bytes.iter().try_fold(0u32, |number, byte| Some(number.checked_mul(256)? | u32::from(*byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_lengths_take_as_few_bytes_as_they_can() {
        assert_eq!(
            [integer(0), integer(127), integer(128)],
            [&[2, 1, 0][..], &[2, 1, 127], &[2, 2, 0, 128]]
        );
        assert_eq!(value(OCTETS, &[]), [4, 0]);
        assert_eq!(value(OCTETS, &[0; 128])[..3], [4, 0x81, 128]);
        let sequence = fields(&[(0, value(OCTETS, &[0; 300])), (7, integer(u32::MAX))]);
        assert_eq!(
            (integer_field(&sequence, 7), integer_field(&sequence, 1)),
            (Some(u32::MAX), None)
        );
    }
}
