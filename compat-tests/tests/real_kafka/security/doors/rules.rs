//! Random mapping rules go to Kafka's `SslPrincipalMapper` and to Ferry's.

use anyhow::{Result, ensure};
use ferry_security::PrincipalRules;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{judge, question};

const RULES: usize = 6_000;
const SUBJECTS_PER_RULE: usize = 8;

const USUAL_ATOMS: &str = r". . . . a b A k = , \w \W \d \S [^,] [a-k] [^a]";
const ODD_ATOMS: &str = r"^ $ \A \z \Z \b (?i) (?-i) (?s) (?u) (?x) (?m) é \s \D \< \/ \, \. \x61 \u00e9 \Qa.\E \1 \h ] } { # []a] [^]a] [a-] [\w-=] [a-k-=] [--a] [a&&b] [a[b]] [[:alpha:]] [a~~b] [^\W] [A-a] \p{L} \p{Lu} \P{Lower} \p{Alpha} \p{Punct} \pL (?=a) (?>a) ( )";
const QUANTIFIERS: &str = "* * * + + ? *? +? ?? {2} {0,2} {1,}? {0} *+ ++ ** {,2}";
const OPENINGS: &str = "( ( ( (?: (?<n> (?i:";
const REPLACEMENTS: &str = r"$0 $1 $1 $1 $2 $3 $10 $01 $7 ${n} ${1} x É 0 - , \$ \\ \/ \n $";
const ENDS: [&str; 9] = ["", "", "", "L", "U", ",DEFAULT", " , RULE:(.+)/other/", "l", " DEFAULT"];
const LETTERS: [&str; 20] = [
    "a", "a", "a", "b", "A", "k", "\u{212a}", "é", "É", "=", ",", "1", "\u{663}", " ", "\u{a0}",
    "-", "]", "<", "\r", "😀",
];

fn pick<'a>(words: &'a str, random: &mut StdRng) -> &'a str {
    Vec::from_iter(words.split(' ')).choose(random).copied().unwrap_or_default()
}

fn pattern(depth: usize, random: &mut StdRng) -> String {
    let mut text = String::new();
    for _ in 0..random.random_range(1..4) {
        match random.random_range(0..10) {
            0..3 if depth < 2 => {
                text += pick(OPENINGS, random);
                text += &(pattern(depth + 1, random) + ")");
            }
            3 => text += pick(ODD_ATOMS, random),
            _ => text += pick(USUAL_ATOMS, random),
        }
        if random.random_bool(if text.ends_with(')') { 0.2 } else { 0.6 }) {
            text += pick(QUANTIFIERS, random);
        }
        if random.random_bool(0.1) {
            text += "|";
        }
    }
    text
}

#[tokio::test]
async fn a_mapping_rule_gives_kafkas_name_or_is_refused() -> Result<()> {
    let (random, mut questions, mut names) =
        (&mut StdRng::seed_from_u64(15), Vec::new(), Vec::new());
    for _ in 0..RULES {
        let replacement =
            String::from_iter((0..random.random_range(1..4)).map(|_| pick(REPLACEMENTS, random)));
        let end = ENDS[random.random_range(0..ENDS.len())];
        let text = format!("RULE:{}/{replacement}/{end}", pattern(0, random));
        let Ok(rules) = PrincipalRules::parse(&text) else { continue };
        for _ in 0..SUBJECTS_PER_RULE {
            let letters = (0..random.random_range(0..5))
                .map(|_| LETTERS[random.random_range(0..LETTERS.len())]);
            let subject = String::from_iter(letters);
            names.push(rules.apply(&subject));
            questions.push(question(&["map", &text, &subject]));
        }
    }
    let rewritten = names
        .iter()
        .zip(&questions)
        .filter(|(name, it)| name.as_ref().is_ok_and(|name| *name != it[2]));
    ensure!(rewritten.count() > RULES / 5, "too few rules match");

    let answers = judge(&questions).await?.into_iter().zip(names).zip(&questions);
    let faults = answers.filter_map(|((kafka, ferry), question)| match (&kafka, &ferry) {
        (Ok(kafka), Ok(ferry)) if kafka == ferry => None,
        (Err(_), Err(_)) => None,
        // Ferry maps no subject with a line end, and none that Java would cut within a character.
        (Ok(_), Err(_)) if question[2].contains(['\r', '😀']) => None,
        _ => Some(format!("{question:?}: Kafka {kafka:?}, Ferry {ferry:?}")),
    });
    let faults = Vec::from_iter(faults.take(20));
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
