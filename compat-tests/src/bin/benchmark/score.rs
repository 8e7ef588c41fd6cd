//! One row of the results: a figure of Ferry's, its peer's, and the target for their ratio.

use std::fmt;
use std::time::Duration;

pub const HEADING: &str =
    "| Work | Ferry | Peer | | Ratio | Target | |\n|---|--:|--:|---|--:|--:|---|";

#[derive(Debug, Clone, Copy)]
pub struct Figure {
    pub value: f64,
    unit: &'static str,
}

impl Figure {
    pub fn new(value: f64, unit: &'static str) -> Self {
        Self { value, unit }
    }

    pub fn seconds(time: Duration) -> Self {
        Self::new(time.as_secs_f64(), "s")
    }

    pub fn millis(time: Duration) -> Self {
        Self::new(time.as_secs_f64() * 1e3, "ms")
    }

    pub fn memory(bytes: u64) -> Self {
        Self::new(bytes as f64 / f64::from(1 << 20), "MiB")
    }

    pub fn speed(bytes: usize, time: Duration) -> Self {
        Self::new(bytes as f64 / 1e6 / time.as_secs_f64(), "MB/s")
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", rounded(self.value), self.unit)
    }
}

/// To three digits, but never coarser than a whole number.
fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

/// For Ferry's figure divided by its peer's.
#[derive(Debug, Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// It is no further than this from 1.
    Within(f64),
    None,
}

#[derive(Debug, Clone)]
pub struct Score {
    pub work: String,
    pub ferry: Figure,
    pub peer: &'static str,
    pub theirs: Figure,
    target: Target,
}

impl Score {
    pub fn new(
        work: impl Into<String>,
        ferry: Figure,
        (peer, theirs): (&'static str, Figure),
        target: Target,
    ) -> Self {
        Self { work: work.into(), ferry, peer, theirs, target }
    }

    fn ratio(&self) -> f64 {
        if self.ferry.value == self.theirs.value {
            1.0
        } else {
            self.ferry.value / self.theirs.value
        }
    }

    pub fn is_met(&self) -> Option<bool> {
        match self.target {
            Target::AtLeast(least) => Some(self.ratio() >= least),
            Target::AtMost(most) => Some(self.ratio() <= most),
            Target::Within(margin) => Some((self.ratio() - 1.0).abs() <= margin),
            Target::None => None,
        }
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = match self.target {
            Target::AtLeast(least) => format!("≥ {least}"),
            Target::AtMost(most) => format!("≤ {most}"),
            Target::Within(margin) => format!("1 ± {margin}"),
            Target::None => String::new(),
        };
        let verdict = self.is_met().map_or("", |met| if met { "met" } else { "**missed**" });
        let (Self { work, ferry, peer, theirs, .. }, ratio) = (self, rounded(self.ratio()));
        write!(f, "| {work} | {ferry} | {theirs} | {peer} | {ratio} | {target} | {verdict} |")
    }
}

/// The value that `share` of the samples do not exceed.
pub fn percentile(samples: &mut [Duration], share: f64) -> Duration {
    samples.sort_unstable();
    let rank = (samples.len() as f64 * share).ceil() as usize;
    samples.get(rank.saturating_sub(1)).copied().unwrap_or_default()
}
