use ferry_wire::batch::{Batch, BatchBuilder};

use super::*;

const OURS: LeaderEpoch = LeaderEpoch(15);

fn batch(base: i64, count: usize, epoch: i32, value: &str) -> Vec<u8> {
    let mut builder =
        BatchBuilder::new(Timestamp(1)).base_offset(Offset(base)).leader_epoch(LeaderEpoch(epoch));
    for _ in 0..count {
        builder.push(None, Some(value.as_bytes()));
    }
    builder.finish()
}

/// Offsets 0 to 9 at epoch 5.
fn copied() -> Vec<u8> {
    batch(0, 10, 5, "copied")
}

/// A cursor that was just taken up, over a log that holds [`copied`].
fn resumed() -> Cursor {
    let mark = BatchMark::from(&*Batch::parse(&copied()).unwrap());
    Cursor::new(Offset(0), Offset(10), Some(mark), OURS)
}

/// The cursor of [`resumed`], once it has compared and found itself at the source's end.
fn caught_up() -> Cursor {
    let mut cursor = resumed();
    cursor.advance(&reply(&[&copied()], 10));
    cursor.advance(&reply(&[], 10));
    cursor
}

fn reply(batches: &[&[u8]], high_watermark: i64) -> FetchedPart {
    let (records, high_watermark) = (batches.concat().into(), Offset(high_watermark));
    FetchedPart {
        records,
        log_start: Offset(0),
        high_watermark,
        first_in_line: true,
        is_gap: false,
    }
}

fn proven_gap(high_watermark: i64) -> FetchedPart {
    FetchedPart { is_gap: true, ..reply(&[], high_watermark) }
}

fn asks(cursor: &mut Cursor) -> i64 {
    cursor.asked_at = None;
    cursor.fetch_offset(Instant::now(), Duration::ZERO).0
}

fn kind(halt: Option<Halt>) -> FailureKind {
    match halt {
        Some(Halt::Failed(failure)) => failure.kind,
        other => panic!("expected a failure, got {other:?}"),
    }
}

#[test]
fn a_resume_compares_the_last_batch_and_drops_it_and_a_fragment() {
    let (mut cursor, new, cut_off) = (resumed(), batch(12, 3, 6, "new"), batch(15, 1, 6, "cut"));
    assert_eq!(asks(&mut cursor), 9);
    let advance = cursor.advance(&reply(&[&copied(), &new, &cut_off[..65]], 16));
    assert_eq!(advance.write, LogWrite { batches: new.into(), ..LogWrite::default() });
    assert_eq!((advance.source_end, advance.halt), (Some(Offset(16)), None));
    assert_eq!((cursor.next, advance.passes_gap, advance.is_unproven), (Offset(15), true, false));
}

#[test]
fn another_batch_in_our_place_ends_the_copy() {
    let cases = [
        (batch(0, 10, 5, "other!"), FailureKind::SourceTopicRecreated),
        (batch(9, 1, 0, "copied"), FailureKind::SourceTopicRecreated),
        (batch(0, 10, 6, "copied"), FailureKind::Diverged),
    ];
    for (theirs, expected) in cases {
        let advance = resumed().advance(&reply(&[&theirs, &batch(10, 1, 6, "new")], 11));
        assert_eq!((advance.write, advance.source_end), (LogWrite::default(), None));
        assert_eq!(kind(advance.halt), expected);
    }
}

#[test]
fn a_compacted_or_expired_last_batch_is_no_evidence() {
    let new = batch(10, 1, 5, "new");
    let emptied = BatchBuilder::replacing(&Batch::parse(&copied()).unwrap()).finish();
    assert_eq!(resumed().advance(&reply(&[&emptied, &new], 11)).write.batches, new);

    let mut cursor = resumed();
    assert!(cursor.advance(&reply(&[&new], 11)).write.is_empty());
    assert_eq!((asks(&mut cursor), cursor.last_epoch()), (10, Some(LeaderEpoch(5))));
    assert_eq!(cursor.advance(&reply(&[&new], 11)).write.batches, new);

    let mut cursor = resumed();
    assert_eq!((cursor.out_of_range(Offset(10), Offset(11)), asks(&mut cursor)), (Ok(()), 10));
}

#[test]
fn a_new_epoch_or_a_long_silence_calls_for_one_comparison() {
    let (mut cursor, new) = (caught_up(), batch(10, 1, 6, "new"));
    assert!(cursor.advance(&reply(&[&new], 11)).write.is_empty());
    assert_eq!(asks(&mut cursor), 9);
    cursor.advance(&reply(&[&copied()], 11));
    assert_eq!(cursor.advance(&reply(&[&new], 11)).write.batches, new);

    let (mut cursor, now) = (caught_up(), Instant::now());
    let ask = |cursor: &mut Cursor, seconds| {
        cursor.fetch_offset(now + Duration::from_secs(seconds), Duration::ZERO).0
    };
    assert_eq!([ask(&mut cursor, 0), ask(&mut cursor, 1), ask(&mut cursor, 9)], [10, 10, 9]);
    cursor.advance(&reply(&[&copied()], 11));
    assert_eq!(ask(&mut cursor, 30), 10);
}

#[test]
fn a_comparison_does_not_vouch_for_an_epoch_that_first_shows_after_it() {
    let mut cursor = resumed();
    cursor.advance(&reply(&[&copied()], 10));
    assert!(cursor.advance(&reply(&[&batch(10, 1, 6, "new")], 11)).write.is_empty());
    let rewritten = cursor.advance(&reply(&[&batch(0, 10, 6, "other")], 11));
    assert_eq!(kind(rewritten.halt), FailureKind::Diverged);
}

#[test]
fn a_source_that_is_behind_gives_no_lag_and_a_shorter_one_fails() {
    let mut cursor = resumed();
    assert_eq!(cursor.advance(&reply(&[], 9)), Advance::default());
    assert_eq!(asks(&mut cursor), 10);
    assert_eq!(
        kind(cursor.clone().out_of_range(Offset(0), Offset(9)).err()),
        FailureKind::Diverged
    );
    assert!(cursor.advance(&reply(&[&batch(10, 1, 5, "new")], 11)).write.is_empty());
    assert_eq!(asks(&mut cursor), 9);
}

#[test]
fn a_start_in_the_middle_of_a_batch_keeps_the_whole_batch() {
    let mut cursor = Cursor::new(Offset(4), Offset(4), None, OURS);
    let write =
        cursor.advance(&FetchedPart { log_start: Offset(4), ..reply(&[&copied()], 10) }).write;
    assert_eq!(write, LogWrite { batches: copied().into(), ..LogWrite::default() });
}

#[test]
fn the_log_start_follows_but_never_past_the_copy() {
    let start = |at| caught_up().advance(&FetchedPart { log_start: Offset(at), ..reply(&[], 20) });
    assert_eq!([start(10).write.log_start, start(11).write.log_start], [Some(Offset(10)), None]);
    assert_eq!(caught_up().out_of_range(Offset(11), Offset(20)), Err(Halt::Trimmed(Offset(11))));
}

#[test]
fn a_gap_at_the_tail_is_skipped_only_on_repeated_proof() {
    let mut cursor = caught_up();
    for _ in 0..100 {
        let advance = cursor.advance(&reply(&[], 30));
        assert_eq!((advance.write, advance.source_end), (LogWrite::default(), Some(Offset(30))));
    }
    assert_eq!(cursor.advance(&proven_gap(30)).write, LogWrite::default());
    assert_eq!(cursor.advance(&proven_gap(35)).write.skip_to, Some(Offset(30)));
}

#[test]
fn an_empty_reply_or_a_fragment_does_not_pass_for_a_comparison() {
    let mut cursor = resumed();
    for records in [&[][..], &copied()[..30]] {
        assert_eq!(cursor.advance(&reply(&[records], 10)), Advance::default());
        assert_eq!(asks(&mut cursor), 9);
    }
    assert!(cursor.advance(&proven_gap(10)).is_unproven);
    assert_eq!(asks(&mut cursor), 10);
}

/// Copies from a log whose index takes a fetch at an offset to the batch that was written there.
/// Each reply has up to `per_reply` batches. Returns the cursor's end, and what halted it.
fn copy_from(written: &[(i64, Vec<u8>)], end: i64, per_reply: usize) -> (i64, Option<Halt>) {
    let mut cursor = caught_up();
    let halt = (0..50).find_map(|_| {
        let offset = asks(&mut cursor);
        let indexed = written.iter().rposition(|(base, _)| *base <= offset).unwrap();
        let is_before = |bytes: &&[u8]| Batch::parse(bytes).unwrap().last_offset().0 < offset;
        let found = written[indexed..].iter().map(|(_, bytes)| &bytes[..]).skip_while(is_before);
        cursor.advance(&reply(&Vec::from_iter(found.take(per_reply)), end)).halt
    });
    (cursor.next.0, halt)
}

#[test]
fn a_damaged_base_offset_does_not_pass_for_a_gap() {
    let log = |claimed| {
        let sound = (11..20).map(|base| (base, batch(base, 1, 5, "sound")));
        Vec::from_iter(
            [(0, copied()), (10, batch(claimed, 1, 5, "moved"))].into_iter().chain(sound),
        )
    };
    for (claimed, per_reply) in [(14, 1), (14, 2), (14, 9), (19, 1), (1 << 40, 2), (2, 2)] {
        let (end, halt) = copy_from(&log(claimed), 20, per_reply);
        assert!(end == 10 && halt.is_some(), "{claimed} by {per_reply}: {end}, {halt:?}");
    }
}

#[test]
fn true_gaps_are_passed_however_the_replies_are_cut() {
    let batches = [(12, 5), (13, 5), (17, 6), (19, 7)];
    let batches = batches.map(|(base, epoch)| (base, batch(base, 1, epoch, "kept")));
    let log = [&[(0, copied())], &batches[..]].concat();
    for per_reply in 1..6 {
        assert_eq!(copy_from(&log, 20, per_reply), (20, None));
    }
}

#[test]
fn a_lower_epoch_after_an_expired_last_batch_shows_another_topic() {
    let mut cursor = resumed();
    cursor.out_of_range(Offset(10), Offset(11)).unwrap();
    let other = FetchedPart { log_start: Offset(10), ..reply(&[&batch(10, 1, 0, "other")], 11) };
    let advance = cursor.advance(&other);
    assert_eq!(advance.write, LogWrite::default());
    assert_eq!(kind(advance.halt), FailureKind::SourceTopicRecreated);
}

#[test]
fn batches_before_a_fault_are_kept() {
    let good = batch(10, 2, 5, "good");

    let halt_at = |bad: &[u8]| {
        let advance = caught_up().advance(&reply(&[&good, bad], 20));
        assert_eq!(advance.write.batches, good);
        advance.halt
    };

    assert_eq!(kind(halt_at(&good)), FailureKind::CorruptData);
    assert_eq!(kind(halt_at(&[0xff; 80])), FailureKind::CorruptData);
    assert_eq!(halt_at(&batch(12, 1, 13, "elected")), Some(Halt::SourceEpoch(LeaderEpoch(13))));
}

#[test]
fn a_source_that_never_gives_a_usable_batch_fails() {
    for records in [batch(1 << 40, 1, 5, "far out"), batch(10, 1, 5, "cut")[..65].to_vec()] {
        let mut cursor = caught_up();
        let halt = (0..MAX_STALLS).find_map(|_| cursor.advance(&reply(&[&records], 20)).halt);
        assert_eq!((kind(halt), cursor.next), (FailureKind::CorruptData, Offset(10)));
    }
}

#[test]
fn the_last_epoch_must_last_as_long_on_the_source() {
    let mut cursor = caught_up();
    let check =
        |cursor: &Cursor, epoch, end| cursor.check_epoch_end(LeaderEpoch(epoch), Offset(end));
    assert_eq!((check(&cursor, 5, 10), check(&cursor, 5, 99)), (Ok(()), Ok(())));
    assert_eq!(kind(check(&cursor, 5, 9).err()), FailureKind::Diverged);
    assert_eq!(kind(check(&cursor, 4, 99).err()), FailureKind::Diverged);

    // A gap at the end may have held any epoch.
    cursor.advance(&proven_gap(30));
    cursor.advance(&proven_gap(30));
    assert_eq!((cursor.next, cursor.last_epoch()), (Offset(30), None));
}
