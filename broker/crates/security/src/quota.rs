//! Counts what clients use, and says how long one that is over its quota must pause.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ferry_wire::security::{QuotaEntity, QuotaKind};

/// Clients choose their ids, so accounts that owe nothing are dropped beyond this many.
const SWEEP_ABOVE: usize = 1024;

/// An account's use is paid off as time passes, at the rate of its limit.
#[derive(Debug)]
pub struct QuotaLedger {
    /// How far ahead of its limit a client may run, as with Kafka's window.
    burst: Duration,
    accounts: HashMap<(QuotaKind, QuotaEntity), Account>,
    sweep_above: usize,
}

#[derive(Debug)]
struct Account {
    used: f64,
    as_of: Instant,
    per_second: f64,
}

impl Account {
    fn unpaid(&self, now: Instant) -> f64 {
        (self.used - now.saturating_duration_since(self.as_of).as_secs_f64() * self.per_second)
            .max(0.0)
    }
}

impl QuotaLedger {
    pub fn new(burst: Duration) -> Self {
        Self { burst, accounts: HashMap::new(), sweep_above: SWEEP_ABOVE }
    }

    /// Adds `amount` to the account, and returns the pause that brings it back within its limit.
    pub fn charge(
        &mut self,
        account: (QuotaKind, QuotaEntity),
        per_second: f64,
        amount: f64,
        now: Instant,
    ) -> Duration {
        if self.accounts.len() > self.sweep_above {
            self.accounts.retain(|_, account| account.unpaid(now) > 0.0);
            self.sweep_above = SWEEP_ABOVE.max(2 * self.accounts.len());
        }
        let used = self.accounts.get(&account).map_or(0.0, |it| it.unpaid(now)) + amount;
        self.accounts.insert(account, Account { used, as_of: now, per_second });
        let to_pay_off = Duration::try_from_secs_f64(used / per_second).unwrap_or(Duration::MAX);
        to_pay_off.saturating_sub(self.burst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn account(user: &str) -> (QuotaKind, QuotaEntity) {
        (QuotaKind::Fetch, QuotaEntity::user(user))
    }

    #[test]
    fn a_client_that_pauses_as_told_gets_its_limit_after_one_burst() {
        let (mut ledger, start) = (QuotaLedger::new(Duration::from_secs(10)), Instant::now());
        let mut now = start;
        for _ in 0..100 {
            now += ledger.charge(account("a"), 1000.0, 500.0, now);
        }
        assert_eq!((now - start).as_secs_f64().round(), 40.0);
        assert_eq!(ledger.charge(account("b"), 1000.0, 500.0, now), Duration::ZERO);
        assert_eq!(ledger.charge(account("a"), 1e6, 500.0, now), Duration::ZERO);
    }

    #[test]
    fn paid_accounts_are_forgotten() {
        let (mut ledger, mut now) = (QuotaLedger::new(Duration::ZERO), Instant::now());
        for user in 0..10 * SWEEP_ABOVE {
            now += ledger.charge(account(&user.to_string()), 1.0, 1.0, now);
        }
        assert!(ledger.accounts.len() <= SWEEP_ABOVE + 1);
    }
}
