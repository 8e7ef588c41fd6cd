use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

const PLAIN: &str = "topic,team\norders-*,Équipe Vente\nstock.eu,Lager Süd\nbilling,Lager Süd\n";

fn split(bytes: impl AsRef<[u8]>) -> Result<Split> {
    let topics = ["billing", "orders-eu", "orders-us", "stock.eu", "stock_eu"];
    let topics = topics.map(|name| (name.to_owned(), 1)).into();
    Spreadsheet::of(Path::new("t.csv"), bytes.as_ref())?.split(&topics)
}

fn shown(split: &Split) -> Vec<String> {
    let line = |it: &Proposal| {
        format!("{} {:?} {}", it.name, it.owner.as_deref().unwrap_or(""), it.patterns.join(" "))
    };
    split.waves.iter().map(line).collect()
}

#[test]
fn the_way_a_sheet_was_saved_does_not_change_its_meaning() {
    let body = PLAIN.strip_prefix("topic,team\n").unwrap();
    let each_row = |text: &str, row: fn(&str, &str) -> String| -> String {
        text.lines().filter_map(|it| it.split_once(',')).map(|(a, b)| row(a, b) + "\n").collect()
    };
    let texts = [
        PLAIN.to_owned(),
        body.to_owned(),
        each_row(body, |topic, team| format!("{team};{topic};3")),
        each_row(PLAIN, |topic, team| format!("x\t{team}\t\"a, b\nc\"\t{topic}")),
        each_row(PLAIN, |topic, team| format!(" \"{topic}\" ,\u{a0}{team} \n,\n")),
        each_row(PLAIN, |topic, team| format!("\"{topic}\",\"{team}\",,")),
        format!("\u{feff}sep=;\r\n{}", PLAIN.replace(',', ";").replace('\n', "\r\n")),
        format!("Owners, as of May\n\nKafka Topic Name,Owning Team\n{body}"),
        format!("Thema,Abteilung\n{body}").replace('\n', "\r"),
        format!("{PLAIN}billing,LAGER  SUD\norders-*,e\u{301}quipe vente\n{PLAIN}"),
        PLAIN.replace("stock.eu,Lager Süd\nbilling", "\"stock.eu, billing\""),
        PLAIN.replace("orders-*", "orders-.*"),
        PLAIN.replace('É', "E\u{301}").replace("billing", "\x1b[32mbilling\x1b[0m\u{200b}"),
    ];
    let utf16 = format!("\u{feff}{}", PLAIN.replace(',', "\t"));
    let encoded = [utf16.encode_utf16().flat_map(u16::to_le_bytes).collect()];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let expected = [
            r#"equipe-vente "Équipe Vente" orders-.*"#,
            r#"lager-sud "Lager Süd" billing stock\.eu"#,
            r#"unassigned "" stock_eu"#,
        ];
        assert_eq!(shown(&split(&bytes).unwrap()), expected, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_sheet_in_an_unmarked_encoding_is_refused_and_never_guessed_at() {
    let utf16 = PLAIN.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [encoding_rs::WINDOWS_1252.encode(PLAIN).0.into_owned(), utf16] {
        let Err(failure) = split(&bytes) else { panic!("it was read") };
        assert!(failure.message.ends_with("this line is not UTF-8 text"), "{failure}");
        assert!(failure.remedy.unwrap().contains("CSV UTF-8"));
    }
}

#[test]
fn the_narrower_row_wins_and_all_that_is_left_out_is_said() {
    let text =
        "*,C++\norders-??,C#\n\norders-us,billing\nBilling,ghosts\nstock.eu,\n,lost\nstock.*,C#\n";
    let split = split(text).unwrap();
    assert_eq!(
        shown(&split),
        [r#"c "C++" billing"#, r#"c-2 "C#" stock.* orders-eu"#, r#"billing "billing" orders-us"#]
    );
    assert_eq!(
        split.warnings,
        [
            "t.csv:6: `stock.eu` has no team, so the row is left out",
            "t.csv:7: `lost` has no topic, so the row is left out",
            "t.csv:5: `Billing` matches no topic, but there is `billing`",
            "t.csv:8: `stock.*` is a regular expression, and so also matches stock_eu",
            "the team `ghosts` has no topic, and so gets no wave",
        ]
    );
}

#[test]
fn a_sheet_that_could_mean_two_things_is_refused() {
    for (text, problem) in [
        ("billing,a\nbilling,b", "t.csv:2: billing is given to `a` (`billing`, line 1) and to `b`"),
        ("orders-*,a\n*eu,b", "t.csv:2: orders-eu is given to"),
        ("billing,Ann,Sales", "column 2 or column 3 may hold the teams"),
        ("billing,orders-eu", "column 1 or column 2 may hold the source's topics"),
        ("topic,team,Team\nbilling,a,b", "column 2 (`team`) or column 3 (`Team`) may hold"),
        ("topic,partitions\nbilling,3", "no column holds the teams"),
        ("topic,team\nbilling,Sales, EU", "t.csv:2: this row has more cells"),
        ("topic,team\nbilling,\"a\norders-eu,b", "t.csv:2: a quote is not closed"),
        ("topic,team\n(orders,a", "t.csv:2: `(orders` is not a regular expression"),
        ("topic,team\nabsent,a", "no row gives a team a topic"),
        ("", "no column holds the source's topics"),
        ("PK\x03\x04", "a workbook"),
        ("t\0o\0", "not UTF-8 text"),
    ] {
        let failure = split(text).unwrap_err();
        assert!(failure.message.contains(problem) && failure.remedy.is_some(), "{failure:?}");
    }
}

#[test]
fn a_damaged_sheet_is_refused_or_gives_each_topic_one_wave() {
    let mut random = StdRng::seed_from_u64(1);
    let noise = b",;\t\n\r\"'*?.([{\\ |=a\xe9\xff\0";
    for _ in 0..500 {
        let mut bytes = PLAIN.as_bytes().to_vec();
        for _ in 0..random.random_range(1..5) {
            let at = random.random_range(0..bytes.len());
            bytes.splice(
                at..at + random.random_range(0..2),
                [noise[random.random_range(0..noise.len())]],
            );
        }
        if let Ok(split) = split(&bytes) {
            let topics: Vec<_> = split.waves.iter().flat_map(|wave| &wave.topics).collect();
            assert_eq!((topics.len(), BTreeSet::from_iter(topics).len()), (5, 5));
        }
    }
}
