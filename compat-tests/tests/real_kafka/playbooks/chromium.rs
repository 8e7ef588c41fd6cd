//! One tab of Chromium, driven through its DevTools protocol.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Scratch, eventually};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

pub struct Tab {
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    last_id: u64,
    session: Option<Value>,
    _browser: Child,
    _profile: Scratch,
}

impl Tab {
    /// It is as wide as a small phone.
    pub async fn open() -> Result<Self> {
        let (profile, mut command) = (Scratch::new()?, Command::new("sh"));
        // Chromium reads requests from descriptor 3, and writes replies to descriptor 4.
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null"#, "sh"]);
        command.args([
            "--headless",
            "--remote-debugging-pipe",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]);
        // Chromium refuses to start its sandbox as root.
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut browser = command.kill_on_drop(true).spawn()?;
        let mut tab = Self {
            requests: browser.stdin.take().context("no pipe")?,
            replies: BufReader::new(browser.stdout.take().context("no pipe")?),
            last_id: 0,
            session: None,
            _browser: browser,
            _profile: profile,
        };
        let target = tab.call("Target.createTarget", json!({ "url": "about:blank" })).await;
        let target =
            json!({ "targetId": target.context("install chromium")?["targetId"], "flatten": true });
        tab.session = Some(tab.call("Target.attachToTarget", target).await?["sessionId"].take());
        let phone = json!({ "width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": false });
        tab.call("Emulation.setDeviceMetricsOverride", phone).await?;
        Ok(tab)
    }

    pub async fn call(&mut self, method: &str, parameters: Value) -> Result<Value> {
        self.last_id += 1;
        let mut request = json!({ "id": self.last_id, "method": method, "params": parameters });
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.requests.write_all(format!("{request}\0").as_bytes()).await?;
        loop {
            let mut reply = Vec::new();
            self.replies.read_until(0, &mut reply).await?;
            ensure!(reply.pop() == Some(0), "Chromium has ended");
            let mut reply: Value = serde_json::from_slice(&reply)?;
            if reply["id"] == self.last_id {
                ensure!(reply["error"].is_null(), "{method}: {reply}");
                return Ok(reply["result"].take());
            }
        }
    }

    pub async fn go_to(&mut self, url: &str) -> Result<()> {
        self.call("Page.navigate", json!({ "url": url })).await?;
        self.until(&format!(
            "location.href === {} && document.readyState === 'complete'",
            json!(url)
        ))
        .await
    }

    /// The value of a JavaScript expression in the page.
    pub async fn value(&mut self, expression: &str) -> Result<Value> {
        let request = json!({ "expression": expression, "returnByValue": true });
        let mut reply = self.call("Runtime.evaluate", request).await?;
        ensure!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        Ok(reply["result"]["value"].take())
    }

    pub async fn until(&mut self, condition: &str) -> Result<()> {
        eventually(condition, async || {
            let is_met = self.value(condition).await? == true;
            ensure!(is_met, "the page says {}", self.value("document.body.innerText").await?);
            Ok(())
        })
        .await
    }

    /// Waits until a reader can see this text.
    pub async fn shows(&mut self, text: &str) -> Result<()> {
        self.until(&format!("document.body.innerText.includes({})", json!(text))).await
    }
}
