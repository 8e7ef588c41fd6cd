//! The reports and the status pages, in Chromium at a phone's width.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Playbook, Port, Process, curl, eventually};
use ferry_wire::{Offset, TopicPartition};
use regex::Regex;
use rustix::process::Signal;
use serde_json::json;
use tokio::process::Command;

use super::chromium::Tab;

const MARKUP: &str = "</td><img src=x onerror=alert(1)><script>document.title=1</script>&amp;";
const WAVES: usize = 30;
const IS_STALE: &str = "document.querySelector('#stale').checkVisibility()";

/// Nothing is off the screen, and no text has become an element.
async fn check_layout(tab: &mut Tab) -> Result<()> {
    tab.value("document.querySelectorAll('details').forEach(it => it.open = true)").await?;
    let is_out = "it.getBoundingClientRect().right > innerWidth || it.scrollWidth > innerWidth";
    let out = format!(
        "[...document.querySelectorAll('body *')].filter(it => {is_out}).map(it => it.outerHTML)"
    );
    assert_eq!(tab.value(&out).await?, json!([]));
    assert_eq!(tab.value("document.querySelectorAll('body img, body script').length").await?, 0);
    Ok(())
}

async fn serve(playbook: &Playbook, port: &Port) -> Result<(Process, String)> {
    let status = playbook.spawn_migrate(&["status", "--serve", &port.address()])?;
    let url = format!("http://{}/", port.address());
    eventually("the first look", async || curl(&url, &[]).await).await?;
    Ok((status, url))
}

#[tokio::test]
async fn a_team_finds_its_wave_and_keeps_its_place_while_the_page_changes() -> Result<()> {
    let (old, new) = tokio::try_join!(Ferry::start(), Ferry::start())?;
    let topic = |wave| format!("team_{wave}_{}", "events_of_a_long_name_".repeat(4));
    let (client, orders) = (old.client(), TopicPartition::new(topic(17).as_str(), 0));
    for wave in 0..WAVES {
        client.create_topic(&topic(wave), 1, &[]).await?;
    }
    client.writer(&[])?.write(&orders, ["a", "b", "c"]).await?;
    client.commit(MARKUP, &orders, Offset(2)).await?;
    let waves = Vec::from_iter((0..WAVES).map(|wave| {
        let steps = format!("[confirm: 'Gone? {MARKUP}', wait_for_zero_lag: {{ quiet_for: 0s }}, verify_data, stop_mirror]");
        format!("wave: {{ name: w{wave}, owner: '{wave} {MARKUP}', topics: [team_{wave}_.*], steps: {steps} }}")
    }));
    let steps =
        ["create_mirror", "discover_topics"].into_iter().chain(waves.iter().map(String::as_str));
    let playbook = Playbook::new(&old.bootstrap(), &new.bootstrap(), &Vec::from_iter(steps))?;
    let (run, port) = (playbook.spawn_migrate(&["run", "--wave", "w17"])?, Port::claim()?);
    let ((_status, url), mut tab) = tokio::try_join!(serve(&playbook, &port), Tab::open())?;
    tab.go_to(&url).await?;
    tab.shows(&format!("an answer: Gone? {MARKUP}")).await?;
    tab.shows("migrate approve playbook.yaml --wave w17").await?;
    tab.until("!!document.querySelector('polyline')").await?;
    check_layout(&mut tab).await?;
    check_metrics(&playbook, &url).await?;

    tab.value("document.querySelector('#q').focus()").await?;
    tab.call("Input.insertText", json!({ "text": "team_17" })).await?;
    tab.until("document.querySelector('#topics-found').innerText.includes('w17 (17 </td>')")
        .await?;
    let row = "document.getElementById('wave/w25')";
    tab.value(&format!(
        "document.querySelector('#shared-steps').open = false; {row}.scrollIntoView()"
    ))
    .await?;
    let place = format!(
        "[document.activeElement.id, document.querySelector('#q').value, \
         document.querySelector('#shared-steps').open, Math.abs({row}.getBoundingClientRect().top) < 50]"
    );
    playbook.migrate(&["approve", "--wave", "w17"]).await?.success()?;
    run.wait().await?.success()?;
    tab.shows("1 of 30 waves finished").await?;
    assert_eq!(tab.value(&place).await?, json!(["q", "team_17", false, true]));
    tab.value("window.isOld = true; location.reload()").await?;
    tab.until(&format!("!window.isOld && {place}.join() === 'q,team_17,false,true'")).await?;

    tab.value("document.querySelector('#topics-found a[href^=\"/waves\"]').click()").await?;
    for text in
        ["Change it now", &format!("bootstrap.servers={}", new.bootstrap()), &topic(17), "Not done"]
    {
        tab.shows(text).await?;
    }
    tab.until(&format!("document.querySelector('#groups').innerText.includes({})", json!(MARKUP)))
        .await?;
    check_layout(&mut tab).await?;
    tab.value("document.querySelector('#report').click()").await?;
    tab.shows("Migration report: move, wave w17").await?;

    playbook.migrate(&["status", "--wave", "w17", "--html", "w17.html"]).await?.success()?;
    for file in ["w17.html", ".migrate/move/waves/w17/report.html", ".migrate/move/report.html"] {
        tab.go_to(&format!("file://{}", playbook.folder().file(file))).await?;
        check_layout(&mut tab).await?;
        tab.shows("3 records in 1 partition equal").await?;
        tab.shows(MARKUP).await?;
        assert_eq!(
            tab.value("document.querySelectorAll('script, [src], [href]').length").await?,
            0
        );
    }
    Ok(())
}

/// Prometheus takes them, and the shipped alerts name no others.
async fn check_metrics(playbook: &Playbook, url: &str) -> Result<()> {
    let metrics = curl(&format!("{url}metrics"), &[]).await?;
    let mut check = Command::new("sh");
    check.args([
        "-c",
        r#"promtool check metrics <"$0""#,
        &playbook.folder().write("metrics", &metrics)?,
    ]);
    Process::run(check).await?.success()?;
    let alerts = include_str!("../../../../packaging/monitoring/alerts.yaml");
    for name in Regex::new(r"migrate_\w+")?.find_iter(alerts) {
        ensure!(
            metrics.contains(&format!("\n{}{{", name.as_str())),
            "there is no {}",
            name.as_str()
        );
    }
    Ok(())
}

#[tokio::test]
async fn an_open_page_shows_that_the_source_or_status_itself_hangs() -> Result<()> {
    let (old, new) = tokio::try_join!(Ferry::start(), Ferry::start())?;
    old.client().create_topic("orders", 1, &[]).await?;
    let steps = ["create_mirror", "discover_topics"];
    let (playbook, port) =
        (Playbook::new(&old.bootstrap(), &new.bootstrap(), &steps)?, Port::claim()?);
    playbook.migrate(&["run"]).await?.success()?;
    let ((mut status, url), mut tab) = tokio::try_join!(serve(&playbook, &port), Tab::open())?;
    tab.go_to(&url).await?;
    tab.until("!!document.querySelector('.banner.good')").await?;

    old.pause().await?;
    tab.shows("The source has not answered since").await?;
    tab.shows("The lag is unknown").await?;
    assert_eq!(tab.value("!!document.querySelector('.banner.bad')").await?, true);
    assert!(!curl(&format!("{url}metrics"), &[]).await?.contains("lag_offsets"));
    check_layout(&mut tab).await?;
    old.resume()?;

    status.signal(Signal::STOP)?;
    tab.until(IS_STALE).await?;
    tab.shows("STALE: migrate status has not answered since").await?;
    status.signal(Signal::CONT)?;
    tab.until(&format!("!{IS_STALE} && !!document.querySelector('.banner.good')")).await?;
    status.kill().await?;
    tab.until(IS_STALE).await
}
