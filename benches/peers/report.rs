//! Samples as a Markdown table.

use std::fmt;

use crate::measure::Sample;
use crate::workloads::Workload;

pub struct Results {
    pub workload: &'static Workload,
    /// For each entry, one from each round.
    pub samples: Vec<Vec<Sample>>,
}

/// The quartiles.
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Results {
    pub fn of(workload: &'static Workload) -> Self {
        Self { workload, samples: vec![Vec::new(); workload.entries.len()] }
    }

    pub fn spread(&self, entry: usize, column: usize) -> Spread {
        Spread::of(self.samples[entry].iter().map(|sample| sample[column]))
    }

    /// The first entry over this one, round by round, so that the machine's moods cancel out.
    fn ratio(&self, entry: usize) -> Spread {
        Spread::of(
            self.samples[0]
                .iter()
                .zip(&self.samples[entry])
                .map(|(ours, theirs)| ours[0] / theirs[0]),
        )
    }
}

impl Spread {
    fn of(figures: impl Iterator<Item = f64>) -> Self {
        let mut figures: Vec<_> = figures.collect();
        figures.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| figures[figures.len() * quarter / 4]);
        Self { low, median, high }
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { title, columns: [first, second], entries, .. } = self.workload;
        writeln!(f, "| {title} | {first} | {second} | ratio |\n| --- | ---: | ---: | ---: |")?;
        for (place, entry) in entries.iter().enumerate() {
            let [first, second] = [0, 1].map(|column| self.spread(place, column));
            let ratio = if place > 0 { format!("{} ", self.ratio(place)) } else { String::new() };
            writeln!(f, "| {} | {first} | {second} | {ratio}|", entry.label)?;
        }
        Ok(())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, low, high] = [self.median, self.low, self.high].map(three_digits);
        write!(f, "{median} ({low}–{high})")
    }
}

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
