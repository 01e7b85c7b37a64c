//! Samples as a Markdown table.

use std::fmt;

use crate::measure::Sample;
use crate::workloads::Workload;

pub struct Results {
    pub workload: &'static Workload,
    /// For each entry, one from each round.
    pub samples: Vec<Vec<Sample>>,
}

pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Results {
    pub fn of(workload: &'static Workload) -> Self {
        Self { workload, samples: vec![Vec::new(); workload.entries.len()] }
    }

    pub fn spread(&self, entry: usize, column: usize) -> Spread {
        let mut figures: Vec<_> = self.samples[entry].iter().map(|sample| sample[column]).collect();
        figures.sort_by(f64::total_cmp);
        Spread {
            least: figures[0],
            median: figures[figures.len() / 2],
            most: figures[figures.len() - 1],
        }
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { title, columns: [first, second], entries, .. } = self.workload;
        writeln!(f, "| {title} | {first} | {second} | ratio |\n| --- | ---: | ---: | ---: |")?;
        for (place, entry) in entries.iter().enumerate() {
            let [first, second] = [0, 1].map(|column| self.spread(place, column));
            let ratio = Some(self.spread(0, 0).median / first.median).filter(|_| place > 0);
            let ratio = ratio.map(|ratio| format!("{ratio:.2} ")).unwrap_or_default();
            writeln!(f, "| {} | {first} | {second} | {ratio}|", entry.label)?;
        }
        Ok(())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] = [self.median, self.least, self.most].map(three_digits);
        write!(f, "{median} ({least}–{most})")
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
