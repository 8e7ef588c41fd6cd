//! Bad playbooks, command lines and addresses.

use std::net::TcpListener;

use crate::workspace::{START, Workspace, shop};

const HEAD: &str =
    "name: m\nsource:\n  bootstrap: ${SOURCE}\ndestination:\n  bootstrap: ${DESTINATION}\n";

/// Two addresses that take connections and never answer.
fn silent_sides() -> (Workspace, [TcpListener; 2]) {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [source, destination] = listeners.each_ref().map(|it| it.local_addr().unwrap().to_string());
    (Workspace::new(&source, &destination), listeners)
}

/// Each playbook gives exit 2 at its line, with its problem and remedy, and touches nothing.
fn assert_refused<'a>(cases: impl IntoIterator<Item = (Vec<u8>, usize, &'a str, &'a str)>) {
    let (work, listeners) = silent_sides();
    work.write("tls.properties", "security.protocol=TLS\nssl.key.password=hunter2\n");
    work.write("quoted.properties", "security.protocol=\"PLAINTEXT\"");
    for (playbook, line, problem, remedy) in cases {
        work.write("p.yaml", playbook);
        let output = work.run().exits(2).says(&format!("p.yaml:{line}: ")).says(problem);
        let output = output.says(remedy).never_says("hunter2");
        assert_eq!(output.events("failed")[0]["exit_code"], 2);
        assert_eq!(work.migrate(&["check", "p.yaml"]).exits(2).text, output.text);
    }
    assert!(!work.path(".migrate").exists());
    for listener in listeners {
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err(), "a cluster was contacted");
    }
}

#[test]
fn a_bad_step_is_named_with_its_line_and_a_remedy() {
    // The first step is on line 7.
    let cases = [
        ("- create_miror", 7, "unknown step `create_miror`", "Did you mean `create_mirror`?"),
        ("- Verify-Data", 7, "unknown step", "Did you mean `verify_data`?"),
        ("- xyzzy", 7, "unknown step", "Use one of: create_mirror, discover_topics"),
        ("- wave: {name: one}", 7, "`wave` has no `steps`", "Add `steps: "),
        ("- wave: {name: a, steps: [wave: {}]}", 7, "inside another", "among the top steps"),
        ("- wave: {name: a, steps: [delete_mirror]}", 7, "share one mirror", "Move it out"),
        ("- wave: {name: a, steps: [stop_mirror]}\n- verify_data", 8, "after waves", "each wave"),
        ("- fence_source\n- wave: {name: a, steps: [stop_mirror]}", 7, "outside the", "each wave"),
        ("- pause_mirror\n- stop_mirror", 8, "while paused (line 7)", "resume_mirror"),
        ("- fence_sorce", 7, "unknown step", "Did you mean `fence_source`?"),
        ("- fence_source: {method: acl}", 7, "unknown method", "Did you mean `acls`?"),
        ("- throttle: 100Mbps", 7, "is not a rate", "bytes a second"),
        ("- run:./stop.sh", 7, "unexpected text after the step `run`", "a space after the colon"),
        ("- run", 7, "`run` needs a command", "- run: ./script.sh"),
        ("- confirm", 7, "`confirm` needs a question", "- confirm: "),
        ("- confirm: Now: sure?", 7, "not valid YAML", "in quotes"),
        ("- run: ! false", 7, "takes for a tag", "in quotes"),
        ("- sync_groups: now", 7, "takes no options", "alone"),
        ("- wait_for_lag:\n    bellow: 1", 8, "unknown key `bellow`", "Did you mean `below`?"),
        ("- wait_for_lag:\n  below: 1", 8, "stands beside", "Indent"),
        (
            "- wait_for_lag:\n    below: 1\n    below: 2",
            9,
            "duplicate key `below`, first on line 8",
            "Keep one",
        ),
        ("- wait_for_lag: {below: lots}", 7, "a whole number, not `lots`", "like 10000"),
        ("- wait_for_lag: {below: 0}", 7, "never below 0", "wait_for_zero_lag"),
        ("- wait_for_lag: {timeout: 30}", 7, "a duration, not `30`", "like 500ms"),
        ("- wait_for_lag: {timeout: 9999999y}", 7, "at most a year", "like 500ms"),
        ("- wait_for_lag: {timeout: 0s}", 7, "is zero", "Allow some time"),
        ("- wait_for_zero_lag: {timeout: 1s}", 7, "not shorter than `timeout`", "Raise"),
        ("- stop_mirror: {force: maybe}", 7, "true or false", "Write `true`"),
        ("- create_mirror: {config: {fetch.max.byte: 1}}", 7, "refuses", "fetch.max.bytes"),
        ("- create_mirror: {config: {groups.include: a}}", 7, "playbook's `groups`", "Remove it"),
        ("- discover_topics\n- create_mirror", 7, "needs `create_mirror` first", "(line 8)"),
        (
            "- create_mirror\n- stop_mirror",
            8,
            "needs `discover_topics` first",
            "Add `- discover_topics`",
        ),
        (
            "- stop_mirror\n- wait_for_lag",
            8,
            "cannot come after `stop_mirror` (line 7)",
            "Move it above",
        ),
        ("- stop_mirror\n- stop_mirror", 8, "comes twice", "Remove one"),
        ("- delete_mirror\n- stop_mirror", 7, "needs `stop_mirror` first", "Move it below"),
        ("", 6, "from 1 to", "create_mirror"),
    ];
    assert_refused(cases.map(|(steps, line, problem, remedy)| {
        (format!("{HEAD}steps:\n{steps}\n").into_bytes(), line, problem, remedy)
    }));
}

#[test]
fn a_bad_setting_is_named_with_its_line_and_a_remedy() {
    let good = format!("{HEAD}steps: [verify_data]\n");
    let cases = [
        ("name: m", "nmae: m", 1, "unknown key `nmae`", "Did you mean `name`?"),
        ("name: m", "name: ../m", 1, "cannot be a mirror's name", "letters, digits"),
        ("name: m", "", 2, "has no `name`", "Add `name: "),
        ("steps", "name: n\nsteps", 6, "duplicate key `name`, first on line 1", "Keep one"),
        ("${DESTINATION}", "${NO_SUCH_VARIABLE}", 5, "NO_SUCH_VARIABLE is not set", "export"),
        ("${DESTINATION}", "${EMPTY}", 5, "EMPTY is empty", "export"),
        ("${DESTINATION}", "${A:-b:1}", 5, "not a variable", "no default"),
        ("${DESTINATION}", "${SOURCE}", 5, "both the source and the destination", "new cluster"),
        ("${DESTINATION}", "localhost", 5, "localhost is not host:port", "Write it like"),
        ("\n  bootstrap: ${SOURCE}", " {bootstrap: ${SOURCE}}", 2, "not valid YAML", "in quotes"),
        ("\n  bootstrap: ${SOURCE}", " localhost:1", 2, "takes keys", "`bootstrap: ...`"),
        ("  bootstrap: ${SOURCE}", "\tbootstrap: x", 3, "not valid YAML", "not tabs"),
        (
            "destination",
            "  config: none.properties\ndestination",
            4,
            "none.properties",
            "playbook's folder",
        ),
        (
            "destination",
            "  config: tls.properties\ndestination",
            4,
            "security.protocol",
            "PLAINTEXT",
        ),
        (
            "destination",
            "  zookeeper: localhost\ndestination",
            4,
            "not a list of host:port",
            "zookeeper.connect",
        ),
        (
            "steps",
            "topics:\n  include:\n  - a\n  - '(b'\nsteps",
            9,
            "`(b` is not a regular",
            "`.*`",
        ),
        ("steps", "topics: {include: [*]}\nsteps", 6, "not valid YAML", "\".*\""),
        ("steps", "topics: {include: []}\nsteps", 6, "no topic would be migrated", "List some"),
        ("steps", "groups: {exlude: a}\nsteps", 6, "in `groups`", "Did you mean `exclude`?"),
        ("steps", "topics: {exclude: “tmp”}\nsteps", 6, "curly quotes", "plain quotes"),
        ("name", "```yaml\nname", 1, "not valid YAML", "Remove the ```"),
        ("destination", "  config: quoted.properties\ndestination", 4, "quotes are part", "Remove"),
        ("steps", "---\nsteps", 6, "more than one YAML document", "Keep one"),
    ];
    assert_refused(cases.map(|(old, new, line, problem, remedy)| {
        (good.replacen(old, new, 1).into_bytes(), line, problem, remedy)
    }));
}

#[test]
fn a_bad_zookeeper_config_is_named_by_its_key_and_shows_no_secret() {
    let (work, _listeners) = silent_sides();
    let source = |keys: &str| {
        let head = HEAD.replace("destination", &format!("{keys}destination"));
        work.write("p.yaml", format!("{head}steps: [copy_users]"));
    };
    source("  zookeeper_config: zk.properties\n");
    work.migrate(&["check", "p.yaml"]).exits(2).says("`source` has no `zookeeper`");

    source("  zookeeper: 127.0.0.1:1\n  zookeeper_config: zk.properties\n");
    let check = |config: &str| {
        work.write("zk.properties", config.replace("TLS", "zookeeper.ssl.client.enable=true\n"));
        work.migrate(&["check", "p.yaml"]).never_says("hunter2")
    };
    let login = "zookeeper.sasl.jaas.config=DigestLoginModule required password=\"hunter2\"";
    check(&format!("{login} username=\"kafka\";")).exits(0);
    for (config, expected) in [
        ("ssl.keystore.password=hunter2", "neither TLS nor a login"),
        ("zookeeper.ssl.keystore.password=hunter2", "client.enable: it is missing"),
        ("zookeeper.ssl.client.enable=hunter2", "Write true or false"),
        ("TLSzookeeper.ssl.keystore.pasword=hunter2", "Write zookeeper.ssl.keystore.password"),
        ("TLSzookeeper.ssl.truststore.location=none.jks", "zookeeper.ssl.truststore.location: "),
        ("TLSzookeeper.ssl.crl.enable=true", "does not check for revoked certificates"),
        ("zookeeper.sasl.jaas.config=Krb5LoginModule required;", "cannot use Kerberos"),
        (login, "zookeeper.sasl.jaas.config: it does not end in a semicolon"),
        (&format!("{login};"), "it has no username"),
    ] {
        check(config).exits(2).says("p.yaml:5: ").says(expected);
    }
}

#[test]
fn size_nesting_and_aliases_are_bounded() {
    let laughs = (1..10).map(|n| format!("&a{n} [{}],", format!("*a{},", n - 1).repeat(9)));
    let long_text = format!("[&a {}, {}]", "x".repeat(500_000), "*a,".repeat(1_000));
    assert_refused([
        (vec![b'#'; 9 << 20], 1, "larger than 8 MiB", "Check the path"),
        (vec![b'['; 1 << 20], 1, "too deep", "brackets"),
        (b"- ".repeat(10_000), 1, "too deep", "indentation"),
        (b"&a [*a]".to_vec(), 1, "too deep", "aliases"),
        (
            format!("[&a0 x, {}]", laughs.collect::<String>()).into_bytes(),
            1,
            "expands to more",
            "fewer aliases",
        ),
        (long_text.into_bytes(), 1, "expands to more", "fewer aliases"),
        (b"name: m\n# caf\xe9\n".to_vec(), 2, "not UTF-8", "Save the file"),
        (b"name: m\n\0\n".to_vec(), 2, "control character", "Remove it"),
        (Vec::new(), 1, "has no `name`", "Add `name: "),
    ]);
}

/// 200 waves with `size` patterns each, in which `N` stands for a number of its own.
fn many_waves(size: usize, pattern: &str) -> String {
    let wave = |wave: usize| {
        let numbers = (wave * size..).take(size).map(|it| it.to_string());
        let list = Vec::from_iter(numbers.map(|it| pattern.replace('N', &it))).join(",");
        format!("- wave: {{name: w{wave}, topics: '{list}', steps: [stop_mirror]}}\n")
    };
    format!("{HEAD}steps:\n{}", String::from_iter((0..200).map(wave)))
}

#[test]
fn patterns_are_taken_by_the_thousand_and_refused_past_their_limits() {
    let (work, _listeners) = silent_sides();
    work.write("p.yaml", many_waves(100, "team-N-.*"));
    work.migrate(&["check", "p.yaml"]).exits(0);

    let with = |filter: &str| format!("{HEAD}steps: [verify_data]\n{filter}").into_bytes();
    let explodes = with("groups:\n  exclude:\n  - a\n  - '((a{999}){999}){999}'");
    let long = with(&format!("topics: {{include: '{}'}}", "a,".repeat(100_001)));
    assert_refused([
        (many_waves(501, "N").into_bytes(), 206, "over 100000 names", "wider patterns"),
        (many_waves(6, "x.{0,N}").into_bytes(), 7, "the same fixed text", "Join them"),
        (explodes, 10, "is too complex", "large counts"),
        (long, 7, "may have 100000 names", "Use patterns"),
        (with("topics: {include: ['(a', 'b)']}"), 7, "`(a` is not a regular", "`.*`"),
    ]);
}

#[test]
fn a_bad_command_line_exits_2() {
    let (work, _listeners) = silent_sides();
    work.run().exits(2).says("cannot read the playbook p.yaml");
    work.playbook("confirm: Go?");
    work.migrate(&["check", "p.yaml"]).exits(0).says("is valid");
    work.migrate(&["verfy", "p.yaml"]).exits(2).says("'verify'");
    work.migrate(&["run"]).exits(2).says("<PLAYBOOK>");
    work.run().exits(2).says("p.yaml:6: `confirm` has no terminal").says("--yes");
    work.migrate(&["init", "--source", "a", "--destination", "b:1"])
        .exits(2)
        .says("error: `bootstrap`");
    work.migrate(&["rehearse", "p.yaml", "--sample", "lots"]).exits(2).says("a size like");
    work.migrate(&["status", "p.yaml", "--serve", "8080"]).exits(2).says("like 127.0.0.1:8080");
    work.migrate(&["run", "p.yaml", "--yes"]).exits(0).says("confirmed by --yes");
}

#[test]
fn an_unreachable_cluster_exits_1_before_any_hook_runs() {
    let (mut work, _old, _new) = shop();
    let (silent, _listeners) = silent_sides();
    work.source = silent.source;
    work.write("quick.properties", "default.api.timeout.ms=2000");
    work.playbook(&format!("run: touch stopped, {START}"));
    work.write(
        "p.yaml",
        work.read("p.yaml").replace("destination:", "  config: quick.properties\ndestination:"),
    );
    work.run().exits(1).says("error: source: ").says(&work.source).says("No step has run");
    assert!(!work.path("stopped").exists());
}

#[test]
fn one_cluster_under_two_addresses_is_refused() {
    let (mut work, old, _new) = shop();
    work.destination = old.address.replace("127.0.0.1", "[::ffff:127.0.0.1]");
    work.playbook(START).run().exits(2).says("are the same cluster");
}
