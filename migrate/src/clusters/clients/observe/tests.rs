use ferry_wire::Timestamp;
use ferry_wire::fields::{Writer, encoded};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::commits::{self, Commit};
use super::transactions;

fn commit_key() -> Vec<u8> {
    Writer::new(false).put(&1i16).string("g").string("t").put(&0i32).take().into()
}

fn commit_value(version: i16, is_mirrored: bool) -> Vec<u8> {
    let mut out = Writer::new(version >= 4);
    out.put(&version).put(&5i64);
    if version >= 3 {
        out.put(&0i32);
    }
    out.string("note").put(&77i64).tags(&[(12790, is_mirrored.then(|| encoded(&true)))]);
    out.take().into()
}

#[test]
fn every_version_of_a_commit_gives_its_time_and_a_mirrors_is_left_out() {
    for version in 0..=4 {
        let commit = Commit { group: "g".into(), topic: "t".into(), time: Timestamp(77) };
        assert_eq!(commits::read(&commit_key(), &commit_value(version, false)), Ok(Some(commit)));
    }
    assert_eq!(commits::read(&commit_key(), &commit_value(4, true)), Ok(None));
}

#[test]
fn damaged_records_never_panic() {
    let mut transaction = Writer::new(false);
    transaction.put(&0i16).put(&7i64).put(&0i16).put(&9i32).put(&1i8);
    transaction.put(&1i32).string("t").put(&vec![0i32]).put(&77i64).put(&77i64);
    let samples = [commit_key(), commit_value(4, true), transaction.take().into()];
    assert!(transactions::read_value(&samples[2]).is_ok());
    let mut random = StdRng::seed_from_u64(1);
    let mut refused = 0;
    for _ in 0..20_000 {
        let [key, value, transaction] = samples.clone().map(|mut bytes| {
            let at = random.random_range(0..bytes.len());
            bytes[at] = random.random();
            bytes.truncate(random.random_range(at..bytes.len() * 2));
            bytes
        });
        refused += usize::from(commits::read(&key, &value).is_err());
        refused += usize::from(transactions::read_value(&transaction).is_err());
    }
    assert!((1_000..39_000).contains(&refused));
}
