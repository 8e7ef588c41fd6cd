//! What a process has cost so far, as Linux accounts for it.

use std::ops::Add;
use std::time::Duration;

use anyhow::{Context, Result};

/// The unit of CPU time in `/proc`, which Linux fixes at 100 Hz.
const CLOCK_TICK: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// User and system time of all threads.
    pub cpu: Duration,
    /// The most resident memory at any time, in bytes.
    pub peak_memory: u64,
}

impl Usage {
    pub fn of_process(pid: u32) -> Result<Self> {
        let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}"));
        Self::parse(&(read("stat")? + &read("status")?))
    }

    /// Reads `/proc/PID/stat` followed by `/proc/PID/status`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let parse = || {
            // The program's name, in brackets, may hold spaces.
            let (_, after_name) = text.lines().next()?.rsplit_once(')')?;
            let mut times = after_name.split_whitespace().skip(11).map(str::parse::<u32>);
            let ticks = times.next()?.ok()? + times.next()?.ok()?;
            let peak = text.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
            let kibibytes: u64 = peak.split_whitespace().next()?.parse().ok()?;
            Some(Self { cpu: CLOCK_TICK * ticks, peak_memory: kibibytes * 1024 })
        };
        parse().with_context(|| format!("cannot find CPU time and peak memory in {text:?}"))
    }

    /// Leaves out the CPU time spent before `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self { cpu: self.cpu.saturating_sub(earlier.cpu), ..self }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { cpu: self.cpu + other.cpu, peak_memory: self.peak_memory + other.peak_memory }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_cpu_time_and_peak_memory() {
        let text = "7 (a (b) c) S 1 7 7 0 -1 4194560 900 0 3 0 150 25 8 9 20 0 4 0\n\
                    Name:\ta\nVmPeak:\t 9999 kB\nVmHWM:\t    2048 kB\nVmRSS:\t 1024 kB\n";
        let expected = Usage { cpu: Duration::from_millis(1750), peak_memory: 2 << 20 };
        assert_eq!(Usage::parse(text).unwrap(), expected);
    }
}
