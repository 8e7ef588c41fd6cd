//! As much of DER as Kerberos and Java's EC keys need.

pub(crate) const INTEGER: u8 = 0x02;
pub(crate) const BITS: u8 = 0x03;
pub(crate) const OCTETS: u8 = 0x04;
pub(crate) const OID: u8 = 0x06;
pub(crate) const TIME: u8 = 0x18;
pub(crate) const TEXT: u8 = 0x1b;
pub(crate) const SEQUENCE: u8 = 0x30;
pub(crate) const FIELD: u8 = 0xa0;
const LONG_LENGTH: u8 = 0x80;

pub(crate) const fn application(number: u8) -> u8 {
    0x60 | number
}

pub(crate) fn value(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = content.len().to_be_bytes();
    let length = &length[(content.len().leading_zeros() as usize / 8).min(length.len() - 1)..];
    let count = (content.len() >= LONG_LENGTH.into()).then_some(LONG_LENGTH | length.len() as u8);
    [&[tag], count.as_slice(), length, content].concat()
}

pub(crate) fn integer(number: u32) -> Vec<u8> {
    // One bit more than it has, for the sign.
    let bytes = (32 - number.leading_zeros() as usize) / 8 + 1;
    value(INTEGER, &u64::from(number).to_be_bytes()[8 - bytes..])
}

/// A sequence of numbered fields.
pub(crate) fn fields(fields: &[(u8, Vec<u8>)]) -> Vec<u8> {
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
pub(crate) fn content(value: &[u8]) -> Option<&[u8]> {
    split(value).map(|(_, content, _)| content)
}

/// The tag and content of one value of a sequence.
pub(crate) fn item(sequence: &[u8], place: usize) -> Option<(u8, &[u8])> {
    let rest = (0..place).try_fold(content(sequence)?, |rest, _| Some(split(rest)?.2))?;
    split(rest).map(|(tag, content, _)| (tag, content))
}

/// The value in one numbered field of a sequence.
pub(crate) fn field(sequence: &[u8], number: u8) -> Option<&[u8]> {
    let mut rest = content(sequence)?;
    loop {
        let (tag, content, later) = split(rest)?;
        if tag == FIELD | number {
            return Some(content);
        }
        rest = later;
    }
}

pub(crate) fn integer_field(sequence: &[u8], number: u8) -> Option<u32> {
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
