//! `confirm`: the step that waits for a person, at the terminal or through `migrate approve`.

use std::io::{self, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{QueueSelector, tcflush};
use tokio::time::sleep;

use crate::clusters::Migration;
use crate::failure::{Failure, Result};
use crate::journal::{Approval, Entry, History, How, Journal, Outcome};
use crate::report::Reporter;
use crate::words;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Whoever answers a question for this process.
pub trait Operator {
    const HOW: How;

    /// Returns how the answer came about, or an error for "no".
    async fn confirm(&mut self, question: &str, reporter: &Reporter) -> Result<String>;

    /// The question has been answered from elsewhere.
    fn withdraw(&mut self) {}
}

/// `--yes`
pub struct Yes;

impl Operator for Yes {
    const HOW: How = How::YesFlag;

    async fn confirm(&mut self, question: &str, reporter: &Reporter) -> Result<String> {
        reporter.note(question);
        Ok("confirmed by --yes".to_owned())
    }
}

/// There is no terminal, so only `migrate approve` can answer.
pub struct Approver;

impl Operator for Approver {
    const HOW: How = How::Approve;

    async fn confirm(&mut self, question: &str, reporter: &Reporter) -> Result<String> {
        reporter.note(format!("{question} Waiting for `migrate approve`."));
        std::future::pending().await
    }
}

pub struct Terminal;

impl Operator for Terminal {
    const HOW: How = How::Terminal;

    /// Only a clear answer counts: an Enter pressed hours ago must not end the run.
    async fn confirm(&mut self, question: &str, reporter: &Reporter) -> Result<String> {
        loop {
            reporter.ask(question);
            // A read cannot be cancelled, and one left behind would take a later question's answer.
            while !has_line() {
                sleep(POLL_INTERVAL).await;
            }
            let line = io::stdin().lines().next().and_then(io::Result::ok);
            match line.map(|line| line.trim().to_lowercase()).as_deref() {
                Some("y" | "yes") => return Ok("confirmed".to_owned()),
                Some("n" | "no") | None => return Err(Failure::unfinished("not confirmed")),
                Some(_) => {}
            }
        }
    }

    /// What was typed for this question must not answer the next.
    fn withdraw(&mut self) {
        _ = tcflush(io::stdin(), QueueSelector::IFlush);
        _ = writeln!(io::stderr());
    }
}

/// Whether a read of the terminal would return at once.
fn has_line() -> bool {
    let stdin = io::stdin();
    poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|n| n > 0)
}

/// A "yes" from the account that runs this process.
pub fn approval(step: Option<usize>, question: &str, how: How) -> Approval {
    let id = || rustix::process::getuid().as_raw().to_string();
    let user = whoami::username().unwrap_or_else(|_| id());
    let user = format!("{user}@{}", rustix::system::uname().nodename().to_string_lossy());
    Approval { step, question: question.to_owned(), user, by: None, how }
}

pub async fn confirm<O: Operator>(
    migration: &Migration<'_>,
    journal: &mut Journal,
    operator: &mut O,
    number: usize,
    question: &str,
    limit: Duration,
) -> Result<Outcome> {
    journal.record(Entry::Asked { question: question.to_owned() })?;
    let unanswered = || Failure::unfinished(format!("no answer within {}", words::duration(limit)));
    let answer = tokio::select! {
        biased;
        answer = operator.confirm(question, migration.reporter) => Some(answer?),
        approved = until_approved(journal) => approved.map(|()| None)?,
        () = sleep(limit) => return Err(unanswered()),
    };
    if let Some(message) = answer {
        let own = Entry::Approved(approval(Some(number), question, O::HOW));
        journal.decide(|history| Ok(given(history).is_none().then_some(own)))?;
        return Ok(Outcome::new(message));
    }
    operator.withdraw();
    let approval = given(journal.history()).expect("the wait has ended with an approval");
    Ok(Outcome::new(format!("approved by {}", approval.who())))
}

fn given(history: &History) -> Option<&Approval> {
    history.cutover().progress.attempt.as_ref()?.approval.as_ref()
}

async fn until_approved(journal: &mut Journal) -> Result<()> {
    while given(journal.history()).is_none() {
        sleep(POLL_INTERVAL).await;
        journal.refresh()?;
    }
    Ok(())
}
