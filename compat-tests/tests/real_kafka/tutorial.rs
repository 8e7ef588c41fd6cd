//! The tutorial's commands print what the tutorial says that they print.

use anyhow::{Context, Result, bail};
use ferry_compat_tests::{Port, Process, Scratch, binary};
use regex::Regex;
use tokio::process::Command;

const TUTORIAL: &str = include_str!("../../../docs/tutorial.md");
const EXAMPLE: [(&str, &str); 2] = [
    ("old.properties", include_str!("../../../docker/example/old.properties")),
    ("zookeeper.properties", include_str!("../../../docker/example/zookeeper.properties")),
];
const PORTS: [&str; 3] = ["12181", "19092", "19192"];
const END_OF_BLOCK: &str = "END-OF-BLOCK";

/// Stands in for the reader, who has a terminal, answers no, and is slower than the mirror. The
/// label is the one by which `compat-tests/run` removes containers.
const READER: &str = r#"
exec 2>&1
migrate() { script --quiet --return --command "stty cols 100 rows 50; migrate $*" /dev/null <<< n; }
kafka-cluster-mirrors() {
    for _ in {1..100}; do
        [[ $(command kafka-cluster-mirrors "$@" | grep -cE ' 400 +400 ') == 3 ]] && break
        sleep 0.2
    done
    command kafka-cluster-mirrors "$@"
}
docker() {
    [[ $1 != run ]] || set -- run --label "ferry.scratch=$TMPDIR_OF_RUN/ferry-compat-$UID" "${@:2}"
    command docker "$@"
}
trap 'docker rm --force $kafka $zookeeper &> /dev/null; kill $(jobs -p) 2> /dev/null; true' EXIT
"#;

/// Each block of commands after the installation, with the output that is shown below it.
fn blocks(page: &str) -> Result<Vec<(&str, &str)>> {
    let (_, steps) = page.split_once("\n## 1. ").context("the tutorial has no first step")?;
    let mut blocks = Vec::new();
    for block in steps.split("```").skip(1).step_by(2) {
        match (block.split_once('\n'), blocks.last_mut()) {
            (Some(("sh", commands)), _) => blocks.push((commands, "")),
            (Some(("text", output)), Some((_, shown))) => *shown = output,
            _ => bail!("this block is neither commands nor their output: {block}"),
        }
    }
    Ok(blocks)
}

#[tokio::test]
async fn each_command_prints_what_the_page_shows() -> Result<()> {
    let ports = [Port::claim()?, Port::claim()?, Port::claim()?];
    let with_free_ports = |text: &str| {
        let pairs = PORTS.iter().zip(&ports);
        pairs.fold(text.to_owned(), |text, (old, new)| text.replace(old, &new.number().to_string()))
    };
    let clone = Scratch::new()?;
    std::fs::create_dir_all(clone.file("docker/example"))?;
    for (name, text) in EXAMPLE {
        clone.write(&format!("docker/example/{name}"), with_free_ports(text))?;
    }
    let page = with_free_ports(TUTORIAL);
    let blocks = blocks(&page)?;
    let script = blocks.iter().map(|(commands, _)| format!("{commands}echo {END_OF_BLOCK}\n"));

    let programs = binary("migrate")?.with_file_name("");
    let mut bash = Command::new("bash");
    bash.args(["-c", &format!("{READER}{}", String::from_iter(script))])
        .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH")?))
        .env("TMPDIR_OF_RUN", std::env::temp_dir())
        .env("TMPDIR", clone.path())
        .env("NO_COLOR", "1")
        .current_dir(clone.path());
    let output = Process::run(bash).await?.success()?.stdout;

    // Times and sizes differ from run to run.
    let varying = Regex::new(r"\d{4}-\d\d-\d\dT[\d:]+Z|\b(\d+m )?[\d.]+s\b|[\d.]+ kB")?;
    let outputs = Vec::from_iter(output.split_terminator(&format!("{END_OF_BLOCK}\n")));
    assert_eq!(outputs.len(), blocks.len(), "{output}");
    for ((commands, shown), printed) in blocks.into_iter().zip(outputs) {
        let (shown, printed) = (varying.replace_all(shown, "#"), varying.replace_all(printed, "#"));
        let mut rest = &*printed;
        for line in shown.lines().map(str::trim).filter(|line| *line != "...") {
            let found = rest.split_once(line);
            rest = found.with_context(|| format!("no {line:?} after\n{commands}in\n{printed}"))?.1;
        }
    }
    Ok(())
}
