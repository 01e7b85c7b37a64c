//! Draws `docs/performance.svg`: a bar chart of the workloads that compare sandgate with its peers.

use std::fmt::Write;

use crate::proxies::Program;
use crate::report::{Results, three_digits};
use crate::workloads::Measurement;

const PANEL_WIDTH: usize = 440;
const PANEL_HEIGHT: usize = 160;
const LABEL_WIDTH: f64 = 80.0;
const LONGEST_BAR: f64 = 270.0;
const PANELS: [&str; 8] = [
    "tunnels",
    "denials",
    "requests",
    "inspected",
    "inspected-h2",
    "bulk",
    "round-trips",
    "memory",
];

pub fn draw(all: &[Results]) -> String {
    let shown: Vec<_> =
        all.iter().filter(|results| PANELS.contains(&results.workload.name)).collect();
    let width = 2 * PANEL_WIDTH;
    let height = shown.len().div_ceil(2) * PANEL_HEIGHT + 16;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    for (index, results) in shown.iter().enumerate() {
        let x = index % 2 * PANEL_WIDTH + 20;
        let y = index / 2 * PANEL_HEIGHT + 28;
        writeln!(svg, "<g transform='translate({x} {y})'>\n{}</g>", panel(results)).unwrap();
    }
    svg + "</svg>\n"
}

/// Draws one workload. Each bar is a median, and its whisker spans the middle half of the samples.
fn panel(results: &Results) -> String {
    let workload = results.workload;
    let entries = &results.entries;
    let better =
        if matches!(entries[0].measurement, Measurement::Rate(_)) { "more" } else { "less" };
    let mut svg = format!(
        "<text font-size='14' font-weight='bold'>{}</text>\n<text y='16' fill='#555'>{}; {better} is better</text>\n",
        workload.title, workload.columns[0]
    );
    let all_quartiles: Vec<_> =
        (0..entries.len()).map(|index| results.quartiles(index, 0)).collect();
    let scale =
        LONGEST_BAR / all_quartiles.iter().map(|quartiles| quartiles.high).fold(0.0, f64::max);
    for (index, (entry, quartiles)) in entries.iter().zip(&all_quartiles).enumerate() {
        let colour = if entry.program == Program::Sandgate { "#d9822b" } else { "#a9b4bf" };
        let [low, median, high] =
            [quartiles.low, quartiles.median, quartiles.high].map(|f| f * scale);
        writeln!(
            svg,
            "<g transform='translate({LABEL_WIDTH} {})'><text x='-{LABEL_WIDTH}' y='12'>{}</text>\
             <rect width='{median:.1}' height='16' fill='{colour}'/>\
             <path d='M{low:.1} 8H{high:.1}' stroke='#333'/><text x='{:.1}' y='12'>{}</text></g>",
            26 + 21 * index,
            entry.label,
            high + 6.0,
            three_digits(quartiles.median)
        )
        .unwrap();
    }
    svg
}
