//! Summarises the samples of a workload, and formats them as a table for `docs/performance.md`.

use std::fmt;

use crate::measure::Sample;
use crate::proxies::Program;
use crate::workloads::{Entry, Workload};

pub struct Results {
    pub workload: &'static Workload,
    /// The workload's entries that are measured.
    pub entries: Vec<&'static Entry>,
    /// The samples of each entry, with one from each round.
    pub samples: Vec<Vec<Sample>>,
}

pub struct Quartiles {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Results {
    pub fn of(workload: &'static Workload, has_peers: bool) -> Self {
        let is_measured = |entry: &&Entry| has_peers || entry.program == Program::Sandgate;
        let entries: Vec<_> = workload.entries.iter().filter(is_measured).collect();
        Self { workload, samples: vec![Vec::new(); entries.len()], entries }
    }

    pub fn quartiles(&self, entry: usize, column: usize) -> Quartiles {
        Quartiles::of(self.samples[entry].iter().map(|sample| sample[column]))
    }

    /// Divides the first entry's figure by this entry's. Each round has its own ratio, so that
    /// changes in the machine's speed cancel out.
    fn ratio(&self, entry: usize) -> Quartiles {
        Quartiles::of(
            self.samples[0]
                .iter()
                .zip(&self.samples[entry])
                .map(|(ours, theirs)| ours[0] / theirs[0]),
        )
    }
}

impl Quartiles {
    fn of(figures: impl Iterator<Item = f64>) -> Self {
        let mut figures: Vec<_> = figures.collect();
        figures.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| figures[figures.len() * quarter / 4]);
        Self { low, median, high }
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { title, columns: [first, second], .. } = self.workload;
        writeln!(f, "| {title} | {first} | {second} | ratio |\n| --- | ---: | ---: | ---: |")?;
        for (index, entry) in self.entries.iter().enumerate() {
            let [first, second] = [0, 1].map(|column| self.quartiles(index, column));
            let ratio = if index > 0 { format!("{} ", self.ratio(index)) } else { String::new() };
            writeln!(f, "| {} | {first} | {second} | {ratio}|", entry.label)?;
        }
        Ok(())
    }
}

impl fmt::Display for Quartiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, low, high] = [self.median, self.low, self.high].map(three_digits);
        write!(f, "{median} ({low}–{high})")
    }
}

/// Formats a figure with three significant digits.
pub fn three_digits(figure: f64) -> String {
    match figure {
        ..10.0 => format!("{figure:.2}"),
        ..100.0 => format!("{figure:.1}"),
        ..999.5 => format!("{figure:.0}"),
        _ => {
            let step = 10f64.powf(figure.log10().floor() - 2.0);
            let rounded = ((figure / step).round() * step) as u64;
            format!("{},{:03}", rounded / 1000, rounded % 1000)
        }
    }
}
