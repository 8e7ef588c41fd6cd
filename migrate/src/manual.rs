//! Tests of what the manual lists and the program cannot be asked for. `tests/cli` has the rest.

#[allow(dead_code)]
#[path = "../../broker/tests/node/manual/tables.rs"]
mod tables;

use std::path::Path;

use tables::{assert_same, names, quoted, rows, section};

use crate::code::Code;
use crate::playbook::{KnownCodes, Playbook};

const FINDINGS: &str = include_str!("../../docs/reference/findings.md");
const STEPS: &str = include_str!("../../docs/reference/steps.md");

fn playbook(top_level: &str, step: &str) -> Playbook {
    let sides = "source: {bootstrap: 'a:1'}\ndestination: {bootstrap: 'b:1'}";
    let text = format!("name: m\n{sides}\nsteps: [{step}]\n{top_level}");
    let parsed =
        Playbook::parse(Path::new("p.yaml"), text.as_bytes(), &|_| None, &KnownCodes::default());
    parsed.unwrap_or_else(|mistake| panic!("{mistake:?} in\n{text}"))
}

#[test]
fn writing_out_a_listed_default_changes_nothing() {
    let mut compared = 0;
    for row in rows(STEPS, "Step") {
        let step = row[0].trim_matches('`');
        let required = match step {
            "confirm" => "question: x, ",
            "run" => "command: x, ",
            _ => "",
        };
        let needs_forwarding = ["wait_for_clients", "switch_over"].contains(&step);
        let before = if needs_forwarding { "forward_clients, " } else { "" };
        let action = |option: &str| {
            let playbook = playbook("", &format!("{before}{step}: {{{required}{option}}}"));
            playbook.steps.last().unwrap().action.clone()
        };
        for option in quoted(row[1]).filter(|option| option.contains(':')) {
            assert_eq!(action(&option), action(""), "{step}: {option}");
            compared += 1;
        }
    }
    assert!(compared > 0);

    let patience = rows(STEPS, "Key").into_iter().find(|row| row[0] == "`patience`").unwrap();
    let written = format!("patience: {}", quoted(patience[1]).last().unwrap());
    assert_eq!(playbook(&written, "preflight").patience, playbook("", "preflight").patience);
}

#[test]
fn the_codes_of_settled_lines_are_listed() {
    let settled = Code::SETTLED.iter().map(|code| code.name().to_owned());
    assert_same(names(section(FINDINGS, "Settled lines"), "Code"), settled);
}
