//! What a good playbook means. The bad ones are tested through the binary, in `tests/cli`.

use std::time::Duration;

use ferry_wire::ProducerId;

use super::*;

const PLAYBOOK: &str = "\
name: 1.10
source: { bootstrap: 'a:1, b:2' }
destination:
  bootstrap: ${NEW}
topics: { include: [010, 'x{1,2}'], exclude: 'tmp-.*,y' }
steps:
  - create_mirror: { config: { fetch.max.bytes: 1000, client.id: '${env:WHO}' } }
  - discover_topics:
  - wait_for_lag: { below: 1_000, timeout: 5M }
  - run: echo ${NEW} ${UNSET}
  - run: true
  - confirm: Point them at ${NEW}, “now”?
  - stop_mirror: { abort_transactions: [7, 9], allow_active_groups: yes }
";

fn parse(bytes: &[u8]) -> Playbook {
    let environment = |name: &str| (name == "NEW").then(|| "c:3".to_owned());
    Playbook::parse(Path::new("p.yaml"), bytes, &environment, &KnownCodes::default()).unwrap()
}

fn meaning(playbook: &Playbook) -> Vec<(&Action, &str)> {
    playbook.steps.iter().map(|step| (&step.action, &*step.fingerprint)).collect()
}

#[test]
fn values_are_read_as_typed_and_variables_stay_out_of_commands() {
    let playbook = parse(PLAYBOOK.as_bytes());
    assert_eq!(playbook.name, "1.10");
    assert_eq!((&*playbook.source.bootstrap, &*playbook.destination.bootstrap), ("a:1,b:2", "c:3"));
    assert_eq!(playbook.topics.to_string(), "`010,x{1,2}` except `tmp-.*,y`");
    assert_eq!(
        playbook.steps.iter().map(|step| step.line).collect::<Vec<_>>(),
        Vec::from_iter(7..=13)
    );

    let config = [("client.id", "${env:WHO}"), ("fetch.max.bytes", "1000")];
    let config = config.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let seconds = Duration::from_secs;
    let run = |command: &str| Action::Run { command: command.into(), timeout: seconds(3_600) };
    assert_eq!(
        playbook.steps.iter().map(|step| step.action.clone()).collect::<Vec<_>>(),
        [
            Action::CreateMirror { config },
            Action::DiscoverTopics { restart: false, timeout: seconds(300) },
            Action::WaitForLag { below: 1_000, timeout: seconds(300) },
            run("echo ${NEW} ${UNSET}"),
            run("true"),
            Action::Confirm {
                question: "Point them at c:3, “now”?".into(),
                timeout: seconds(86_400)
            },
            Action::StopMirror(StopOptions {
                force: false,
                abort_transactions: [ProducerId(7), ProducerId(9)].into(),
                allow_active_groups: true,
                timeout: seconds(30),
            }),
        ]
    );
}

#[test]
fn the_way_a_file_was_saved_changes_neither_its_meaning_nor_its_fingerprints() {
    let plain = parse(PLAYBOOK.as_bytes());
    for bytes in [
        format!("\u{feff}{PLAYBOOK}").into_bytes(),
        PLAYBOOK.replace('\n', "\r\n").into_bytes(),
        PLAYBOOK.replace('\n', "\r").into_bytes(),
        PLAYBOOK.replace(' ', "\u{a0}").into_bytes(),
        PLAYBOOK.replace('\n', "  # why\n\n").into_bytes(),
        PLAYBOOK.replace("below: 1_000, timeout: 5M", "timeout: '5M', below: 1_000").into_bytes(),
        format!("\u{feff}---\n{PLAYBOOK}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        assert_eq!(meaning(&parse(&bytes)), meaning(&plain));
    }
}

#[test]
fn a_variable_is_never_read_as_yaml_or_expanded_again() {
    let text =
        "name: m\nsource: {bootstrap: a:1}\ndestination: {bootstrap: b:1}\nsteps:\n- confirm: ${Q}";
    let question = "x\n- run: ${Q} # y";
    let playbook = Playbook::parse(
        Path::new("p"),
        text.as_bytes(),
        &|_| Some(question.into()),
        &KnownCodes::default(),
    );
    let [Step { action: Action::Confirm { question: read, .. }, .. }] =
        &playbook.unwrap().steps[..]
    else {
        panic!("the variable made a step");
    };
    assert_eq!(read, question);
}
