//! One machine: its clock, its disks, and the process that runs on it.

mod clock;
mod disk;
mod log;
mod tasks;

use std::rc::Rc;
use std::time::Duration;

use ferry_metadata::Record;
use ferry_raft::{Input, LogView, Quorum, QuorumConfig, Request, RequestId, Response};
use ferry_wire::NodeId;

pub use self::clock::Clock;
pub use self::disk::{Disk, PowerCut};
pub use self::log::{Entry, Log, Mark};
pub use self::tasks::{Scheduler, Task};
use crate::checks::QuorumChecks;
use crate::drivers::{self, Folder, Host, Member, Outside, Turn};
use crate::network::Packet;

type Work = Rc<dyn Fn(&Rc<Host>)>;

#[derive(Clone)]
pub enum Payload {
    Request(RequestId, Request),
    /// None if the connection was refused.
    Response(RequestId, Option<Response>),
    /// Any other request or response, as the work that it causes where it arrives.
    Work(Work),
}

/// What a process is woken for.
pub enum Stimulus {
    Alarm,
    Retire,
    Packet(Packet<Payload>),
    /// Only the quorum's leader takes it.
    Write(Vec<Record>),
}

pub struct Node {
    pub config: QuorumConfig,
    pub clock: Clock,
    pub disk: Disk,
    pub folder: Rc<Folder>,
    pub process: Option<Process>,
    /// Small, so that logs and snapshots arrive in pieces.
    pub fetch_bytes: usize,
    /// As after SIGSTOP: its clock runs on.
    pub frozen_until: Duration,
}

pub struct Process {
    pub member: Member,
    pub wakes_at: Duration,
    /// Absent where the quorum runs alone.
    pub host: Option<Rc<Host>>,
    tasks: Vec<Task>,
}

impl Node {
    pub fn id(&self) -> NodeId {
        self.config.id
    }

    pub fn leads(&self) -> bool {
        self.member().is_some_and(|member| member.quorum.leader() == Some(self.id()))
    }

    pub fn member(&self) -> Option<&Member> {
        self.process.as_ref().map(|process| &process.member)
    }

    pub fn host(&self) -> Option<&Rc<Host>> {
        self.process.as_ref()?.host.as_ref()
    }

    pub fn boot(&mut self, seed: u64, time: Duration, outside: Option<&Rc<Outside>>) {
        let (config, stored) = (self.config.clone(), self.disk.election.clone());
        let now = self.clock.read(time);
        let member = Member::new(self.id(), Quorum::new(config, stored, &self.disk, seed, now));
        let start = |outside| drivers::start(self.id(), &self.folder, outside, seed, now);
        self.process =
            Some(Process { member, wakes_at: time, host: outside.map(start), tasks: Vec::new() });
    }

    pub fn wake(
        &mut self,
        stimulus: Stimulus,
        time: Duration,
        outbox: &mut Vec<Packet<Payload>>,
        checks: &mut QuorumChecks,
    ) -> Result<(), PowerCut> {
        let Some(Process { member, wakes_at, host, tasks }) = &mut self.process else {
            return Ok(());
        };
        let (now, fetch_bytes) = (self.clock.read(time), self.fetch_bytes);
        let turn = &mut Turn { now, disk: &mut self.disk, outbox, checks, fetch_bytes };
        let mut has_work = false;
        match stimulus {
            Stimulus::Alarm => member.step(Input::Tick, turn)?,
            Stimulus::Retire => member.step(Input::Retire, turn)?,
            Stimulus::Write(records) => {
                member.append(((member.quorum.epoch(), turn.disk.end().offset), records), turn)?;
            }
            Stimulus::Packet(Packet { from, payload, .. }) => match payload {
                Payload::Request(id, request) => {
                    let input = member.accept(from, id, request);
                    member.step(input, turn)?;
                }
                Payload::Response(id, answer) => member.step(Input::Response(id, answer), turn)?,
                Payload::Work(work) => {
                    host.iter().for_each(|host| work(host));
                    has_work = true;
                }
            },
        }
        let mut deadline = member.quorum.next_deadline();
        if let Some(host) = host {
            while host.learn_from(member) || has_work || host.tasks.is_due(now.instant) {
                host.tasks.run(tasks, now);
                turn.outbox.append(&mut host.outbox.borrow_mut());
                has_work = false;
                if let Some(append) = host.to_append.take() {
                    member.append(append, turn)?;
                }
            }
            deadline = member.quorum.next_deadline().min(host.tasks.alarm());
        }
        *wakes_at = self.clock.time_of(deadline);
        Ok(())
    }

    pub fn take_snapshot(&mut self, keep_previous: bool) {
        if let Some(process) = &self.process {
            process.member.take_snapshot(&mut self.disk, keep_previous);
        }
    }
}
