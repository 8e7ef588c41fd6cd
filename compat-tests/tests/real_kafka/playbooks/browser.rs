//! The report and the status page, as Chromium builds them.

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Ferry, Playbook, Port, Process, Scratch, eventually};
use ferry_wire::{Offset, TopicPartition};
use tokio::process::Command;

const GROUP: &str = "</td><img src=x onerror=alert(1)><script>document.title=1</script>&amp;";
const AS_TEXT: &str = "&lt;/td&gt;&lt;img src=x onerror=alert(1)&gt;\
                       &lt;script&gt;document.title=1&lt;/script&gt;&amp;amp;";

/// The document once it has loaded.
async fn document(url: &str) -> Result<String> {
    let (profile, mut command) = (Scratch::new()?, Command::new("chromium"));
    command.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--dump-dom",
    ]);
    // Chromium refuses to start its sandbox as root.
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    command.arg(format!("--user-data-dir={}", profile.path().display())).arg(url);
    Ok(Process::run(command).await.context("install chromium")?.success()?.stdout)
}

#[track_caller]
fn assert_shows(document: &str, texts: &[&str]) {
    for text in texts.iter().chain([&AS_TEXT]) {
        assert!(document.contains(text), "no {text:?} in\n{document}");
    }
    assert!(!document.contains("<img") && !document.contains("<script"), "{document}");
}

#[tokio::test]
async fn markup_in_a_groups_name_stays_text_in_both_pages() -> Result<()> {
    let (old, new) = tokio::try_join!(Ferry::start(), Ferry::start())?;
    let (client, orders) = (old.client(), TopicPartition::new("orders", 0));
    client.create_topic("orders", 1, &[]).await?;
    client.writer(&[])?.write(&orders, ["a", "b", "c"]).await?;
    client.commit(GROUP, &orders, Offset(2)).await?;
    let hold = Playbook::wait_for_file("go");
    let steps =
        ["create_mirror", "discover_topics", "move_groups", &hold, "verify_data", "stop_mirror"];
    let playbook = Playbook::new(&old.bootstrap(), &new.bootstrap(), &steps)?;

    let (run, port) = (playbook.spawn_migrate(&["run"])?, Port::claim()?);
    let status =
        playbook.spawn_migrate(&["status", "--json", "--watch", "--serve", &port.address()])?;
    eventually("two looks at the fourth step", async || {
        ensure!(status.stdout().matches("is running step 4").count() >= 2, "{}", run.stderr());
        Ok(())
    })
    .await?;
    let page = document(&format!("http://{}/", port.address())).await?;
    assert_shows(&page, &["<title>Migration: move</title>", "<polyline", "<td>orders-0</td>"]);

    playbook.folder().write("go", "")?;
    run.wait().await?.success()?;
    let report = playbook.folder().file(".migrate/move/report.html");
    let page = document(&format!("file://{report}")).await?;
    assert_shows(
        &page,
        &["<title>Migration report: move</title>", "3 records in 1 partition equal"],
    );
    Ok(())
}
