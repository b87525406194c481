//! A run's samples, and the tables and the chart that are drawn from them.

mod chart;
mod tables;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::contenders::Contender;
use crate::job::Sample;

pub use chart::chart;
pub use tables::tables;

#[derive(Serialize, Deserialize)]
pub struct Results {
    machine: String,
    versions: Vec<String>,
    rounds: u32,
    pub rows: BTreeMap<String, RowResults>,
}

#[derive(Serialize, Deserialize)]
pub struct RowResults {
    pub outcomes: BTreeMap<Contender, Outcome>,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Samples(Vec<Sample>),
    /// A sample was stopped after this many seconds.
    TimedOut(u32),
    Failed,
}

impl Results {
    pub fn new(machine: String, versions: Vec<String>, rounds: u32) -> Self {
        Self { machine, versions, rounds, rows: BTreeMap::new() }
    }

    pub fn has_failures(&self) -> bool {
        let mut outcomes = self.rows.values().flat_map(|row| row.outcomes.values());
        outcomes.any(|outcome| matches!(outcome, Outcome::Failed))
    }
}

impl RowResults {
    fn summary(&self, contender: Contender) -> Option<Summary> {
        self.outcomes.get(&contender)?.summary()
    }

    fn fastest_peer(&self) -> Option<(Contender, Summary)> {
        // A peer that failed might have been the fastest.
        if self.outcomes.values().any(|outcome| matches!(outcome, Outcome::Failed)) {
            return None;
        }
        let peers = self.outcomes.keys().filter(|contender| contender.is_peer());
        let times = peers.filter_map(|&peer| Some((peer, self.summary(peer)?)));
        times.min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds))
    }
}

#[derive(Clone, Copy)]
struct Summary {
    /// The median.
    seconds: f64,
    /// Half of the interquartile range, as a share of the median.
    spread: f64,
    /// The highest of any sample.
    peak: u64,
}

impl Outcome {
    fn summary(&self) -> Option<Summary> {
        let Self::Samples(samples) = self else { return None };
        let peak = samples.iter().map(|sample| sample.peak).max()?;
        let mut times: Vec<_> = samples.iter().map(|sample| sample.seconds).collect();
        times.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let at = share * (times.len() - 1) as f64;
            let (below, above) = (times[at.floor() as usize], times[at.ceil() as usize]);
            below + (above - below) * at.fract()
        };
        let seconds = quantile(0.5);
        Some(Summary { seconds, spread: (quantile(0.75) - quantile(0.25)) / 2.0 / seconds, peak })
    }

    /// `show` of the summary, or why there is none.
    fn describe(&self, show: impl FnOnce(Summary) -> String) -> String {
        match self {
            Self::TimedOut(seconds) => format!("over {seconds} s"),
            _ => self.summary().map_or_else(|| "failed".into(), show),
        }
    }
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{} µs", three_digits(seconds * 1e6)),
        ..1.0 => format!("{} ms", three_digits(seconds * 1e3)),
        _ => format!("{} s", three_digits(seconds)),
    }
}

fn three_digits(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(seconds: &[f64]) -> Outcome {
        Outcome::Samples(seconds.iter().map(|&seconds| Sample { seconds, peak: 100 }).collect())
    }

    fn results(row: &str, outcomes: impl Into<BTreeMap<Contender, Outcome>>) -> Results {
        let mut results = Results::new("a machine".into(), Vec::new(), 1);
        results.rows.insert(row.into(), RowResults { outcomes: outcomes.into() });
        results
    }

    #[test]
    fn one_slow_sample_moves_neither_the_median_nor_the_spread() {
        let summary = samples(&[5.0, 900.0, 3.0, 4.0, 2.0]).summary().unwrap();
        assert_eq!((summary.seconds, summary.spread), (4.0, 0.25));
    }

    #[test]
    fn a_lead_is_over_the_fastest_peer_that_finished() {
        let results = results(
            "load-small",
            [
                (Contender::Paramtree, samples(&[1.0])),
                (Contender::Safetensors, samples(&[6.0])),
                (Contender::Candle, samples(&[5.0])),
                (Contender::Burn, Outcome::TimedOut(30)),
                (Contender::Limit, samples(&[0.5])),
            ],
        );
        let text = tables(&results);
        assert!(text.contains("| candle | 5.00 | 2.00 |"), "{text}");
        assert!(text.contains("over 30 s") && chart(&results).unwrap().contains("over 30 s"));
    }
}
