//! Taking a classic group from one generation to the next, and removing members.

use std::time::Duration;

use kafka_protocol::ResponseError;

use super::{ClassicGroup, InitialDelay, Member, State, sync_refusal};
use crate::group::GroupReply;
use crate::group::operation::{GroupOperation, Timer, millis};

impl ClassicGroup {
    /// Starts a rebalance, or moves the running one on, after a change among the members.
    pub(super) fn rebalance(&mut self, reason: &str, operation: &mut GroupOperation<'_>) {
        if !matches!(self.state, State::PreparingRebalance(_)) {
            let generation = self.generation;
            tracing::info!(group = operation.group_id, generation, "rebalancing because {reason}");
            self.prepare(operation);
        }
        self.complete_join_if_all_are_back(operation);
    }

    fn prepare(&mut self, operation: &mut GroupOperation<'_>) {
        operation.cancel(Timer::Sync);
        for (member_id, member) in &mut self.members {
            member.waiting.owes_sync = false;
            if let Some(ticket) = member.waiting.sync.take() {
                operation.reply(ticket, sync_refusal(ResponseError::RebalanceInProgress));
                member.keep_alive(member_id, operation);
            }
        }
        let (delay, timeout) = (operation.config.initial_rebalance_delay, self.rebalance_timeout());
        if self.is_empty() && !delay.is_zero() {
            let remaining = timeout.saturating_sub(delay);
            self.state =
                State::PreparingRebalance(Some(InitialDelay { remaining, member_added: false }));
            operation.start(Timer::Join, delay);
        } else {
            self.state = State::PreparingRebalance(None);
            operation.start(Timer::Join, timeout);
        }
    }

    fn rebalance_timeout(&self) -> Duration {
        millis(self.members.values().map(|member| member.rebalance_timeout_ms).max().unwrap_or(0))
    }

    fn complete_join_if_all_are_back(&mut self, operation: &mut GroupOperation<'_>) {
        if self.state == State::PreparingRebalance(None)
            && self.expected.is_empty()
            && self.members.values().all(|member| member.waiting.join.is_some())
        {
            self.complete_join(operation);
        }
    }

    /// Starts the next generation with those who have joined. Static members stay regardless.
    fn complete_join(&mut self, operation: &mut GroupOperation<'_>) {
        assert!(matches!(self.state, State::PreparingRebalance(_)), "no rebalance is running");
        operation.cancel(Timer::Join);
        self.remove_where("did not rejoin in time", operation, |member| {
            member.waiting.join.is_none() && member.instance_id.is_none()
        });
        let has_joined =
            |id: &&String| self.members.get(*id).is_some_and(|it| it.waiting.join.is_some());
        let leader = self.leader.iter().chain(self.members.keys()).find(has_joined).cloned();
        if leader.is_none() && !self.members.is_empty() {
            // Only absent static members are left: one comes back, or their sessions run out.
            self.state = State::PreparingRebalance(None);
            return operation
                .start(Timer::Join, self.rebalance_timeout().max(Duration::from_secs(1)));
        }
        self.leader = leader;
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.elect_protocol();
        if self.members.is_empty() {
            return operation.write([self.record(operation)]);
        }
        self.state = State::CompletingRebalance;
        let mut parked = Vec::new();
        for (member_id, member) in &mut self.members {
            member.waiting.is_new = false;
            member.waiting.owes_sync = true;
            member.keep_alive(member_id, operation);
            parked.extend(member.waiting.join.take().map(|ticket| (ticket, member_id.clone())));
        }
        for (ticket, member_id) in parked {
            operation.reply(ticket, GroupReply::Join(self.join_response(&member_id)));
        }
        operation.start(Timer::Sync, self.rebalance_timeout());
    }

    pub(super) fn all_support(&self, protocol: &str) -> bool {
        self.members.values().all(|member| member.metadata_for(protocol).is_some())
    }

    /// Each member votes for its favourite among the protocols that all of them support.
    pub(super) fn elect_protocol(&self) -> Option<String> {
        let names = self.members.values().next()?.protocols.iter().map(|it| &it.name);
        let mut votes: Vec<_> =
            names.filter(|name| self.all_support(name)).map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let choice = (member.protocols.iter())
                .find_map(|protocol| votes.iter().position(|(name, _)| **name == protocol.name));
            if let Some((_, count)) = choice.and_then(|choice| votes.get_mut(choice)) {
                *count += 1;
            }
        }
        // A tie keeps the present protocol.
        let rank =
            |(name, count): &(&String, usize)| (*count, self.protocol.as_ref() == Some(name));
        votes.into_iter().max_by_key(rank).map(|(name, _)| name.clone())
    }

    /// The caller has to [`rebalance`](Self::rebalance) if this returns true.
    pub(super) fn remove(&mut self, member_id: &str, operation: &mut GroupOperation<'_>) -> bool {
        operation.cancel(Timer::Session(member_id.to_owned()));
        self.expected.remove(member_id);
        let Some(mut member) = self.members.remove(member_id) else { return false };
        member.refuse_parked("", ResponseError::UnknownMemberId, operation);
        true
    }

    fn remove_where(
        &mut self,
        why: &str,
        operation: &mut GroupOperation<'_>,
        doomed: impl Fn(&Member) -> bool,
    ) -> bool {
        let doomed = self.members.iter().filter(|(_, member)| doomed(member));
        let member_ids: Vec<_> = doomed.map(|(member_id, _)| member_id.clone()).collect();
        for member_id in &member_ids {
            tracing::info!(group = operation.group_id, "removing {member_id}, which {why}");
            self.remove(member_id, operation);
        }
        !member_ids.is_empty()
    }

    /// Takes member ids with their instance ids, and answers for each in turn. An administrator
    /// removes a static member by its instance id alone.
    pub fn leave(
        &mut self,
        leavers: &[(&str, Option<&str>)],
        operation: &mut GroupOperation<'_>,
    ) -> Vec<Result<(), ResponseError>> {
        let mut changed = false;
        let outcomes = leavers.iter().map(|&(member_id, instance_id)| {
            let member_id = match instance_id.filter(|_| member_id.is_empty()) {
                Some(instance_id) => {
                    self.static_member(instance_id).ok_or(ResponseError::UnknownMemberId)?.clone()
                }
                None if self.expected.contains(member_id) => member_id.to_owned(),
                None => self.check_member(member_id, instance_id).map(|_| member_id.to_owned())?,
            };
            changed |= self.remove(&member_id, operation);
            Ok(())
        });
        let outcomes = outcomes.collect();
        if changed {
            self.rebalance("a member left", operation);
        } else {
            self.complete_join_if_all_are_back(operation);
        }
        outcomes
    }

    pub fn time_out(&mut self, timer: Timer, operation: &mut GroupOperation<'_>) {
        match (timer, self.state) {
            (Timer::Session(member_id), _) => self.end_session(&member_id, operation),
            (Timer::Join, State::PreparingRebalance(Some(delay)))
                if delay.member_added && !delay.remaining.is_zero() =>
            {
                let extension = operation.config.initial_rebalance_delay.min(delay.remaining);
                let remaining = delay.remaining - extension;
                let delay = InitialDelay { remaining, member_added: false };
                self.state = State::PreparingRebalance(Some(delay));
                operation.start(Timer::Join, extension);
            }
            (Timer::Join, State::PreparingRebalance(_)) => self.complete_join(operation),
            (Timer::Sync, State::CompletingRebalance | State::Stable) => {
                let why = "did not ask for its assignment in time";
                if self.remove_where(why, operation, |member| member.waiting.owes_sync) {
                    self.rebalance("a member timed out", operation);
                }
            }
            (Timer::Downgraded, State::Stable) => self.resume(operation),
            _ => {}
        }
    }

    fn end_session(&mut self, member_id: &str, operation: &mut GroupOperation<'_>) {
        // A parked member cannot send heartbeats. Its session starts again with the reply.
        let excused = self.members.get(member_id).is_some_and(|Member { waiting, .. }| {
            !waiting.is_new && (waiting.join.is_some() || waiting.sync.is_some())
        });
        if excused {
            return;
        }
        if self.remove(member_id, operation) {
            self.rebalance(&format!("the session of {member_id} timed out"), operation);
        } else {
            self.complete_join_if_all_are_back(operation);
        }
    }
}
