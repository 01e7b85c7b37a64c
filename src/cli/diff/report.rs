//! A comparison, for a terminal or for a pull request.

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use crate::cli::{counted, table};
use crate::review::Impact;
use crate::review::diff::{Change, Diff};
use crate::telemetry::printable;

/// Of each table, since GitHub refuses a comment of over 65,536 characters.
const MAX_MARKDOWN_LEN: usize = 15_000;

#[derive(Serialize)]
pub struct Report {
    pub changed: bool,
    #[serde(flatten)]
    pub diff: Diff,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<Replayed>,
}

#[derive(Serialize)]
pub struct Replayed {
    pub attempts: u64,
    pub skipped_lines: u64,
    pub let_in: Vec<Impact>,
    pub cut_off: Vec<Impact>,
}

struct Section {
    title: &'static str,
    is_widening: bool,
    heading: [&'static str; 4],
    rows: Vec<[String; 4]>,
}

impl Report {
    pub fn text(&self) -> String {
        let mut text = String::new();
        for Section { title, is_widening, rows, .. } in self.sections() {
            let colour = if is_widening { AnsiColor::Red } else { AnsiColor::Green };
            let style = Style::new().bold().fg_color(Some(colour.into()));
            let rows: Vec<_> =
                rows.iter().map(|row| row.each_ref().map(|cell| printable(cell))).collect();
            text += &format!("{style}{title}{style:#}\n{}\n\n", table(&rows, "  "));
        }
        text + &self.summary()
    }

    pub fn markdown(&self) -> String {
        let mut text = format!("### Egress policy\n\n{}\n", self.summary());
        for Section { title, heading, rows, .. } in self.sections() {
            text += &format!(
                "\n#### {title}\n\n| {} |\n| --- | --- | --- | --- |\n",
                heading.join(" | ")
            );
            let (limit, mut left) = (text.len() + MAX_MARKDOWN_LEN, rows.len());
            for [profile, subject, words, more] in rows {
                if text.len() > limit {
                    break;
                }
                text += &format!(
                    "| {} | {} | {} | {} |\n",
                    code(&profile),
                    code(&subject),
                    prose(&words),
                    code(&more)
                );
                left -= 1;
            }
            text.extend(
                (left > 0).then(|| format!("\n**And {left} more, which do not fit here.**\n")),
            );
        }
        text
    }

    fn summary(&self) -> String {
        let (opens, closes) = (self.diff.opens.len(), self.diff.closes.len());
        let mut text = match self.changed {
            true => format!(
                "Access changes: {}, {}.",
                counted(opens, "opening"),
                counted(closes, "closing")
            ),
            false => "No change in access.".into(),
        };
        if let Some(Replayed { attempts, let_in, cut_off, .. }) = &self.replay {
            let [let_in, cut_off] =
                [let_in, cut_off].map(|impacts| impacts.iter().map(|i| i.attempts).sum::<u64>());
            let attempts = counted(*attempts as usize, "attempt");
            text += &format!(
                " Of {attempts} in the log, {let_in} would be let in and {cut_off} cut off."
            );
        }
        text
    }

    fn sections(&self) -> impl Iterator<Item = Section> {
        let changes = |title, is_widening, changes: &[Change]| Section {
            title,
            is_widening,
            heading: ["profile", "what", "change", "rule"],
            rows: changes.iter().map(change_row).collect(),
        };
        let impacts = |title, is_widening, impacts: Option<&Vec<Impact>>| Section {
            title,
            is_widening,
            heading: ["profile", "destination", "how often", "sandboxes"],
            rows: impacts.into_iter().flatten().map(impact_row).collect(),
        };
        let sections = [
            changes("Opens", true, &self.diff.opens),
            changes("Closes", false, &self.diff.closes),
            impacts("Would be let in", true, self.replay.as_ref().map(|replay| &replay.let_in)),
            impacts("Would be cut off", false, self.replay.as_ref().map(|replay| &replay.cut_off)),
        ];
        sections.into_iter().filter(|section| !section.rows.is_empty())
    }
}

fn change_row(change: &Change) -> [String; 4] {
    let through = change.through.as_ref().map(|parent| format!(" (extends {parent})"));
    let words = change.description.clone() + &through.unwrap_or_default();
    [
        change.profile.to_string(),
        change.subject.clone(),
        words,
        change.source.clone().unwrap_or_default(),
    ]
}

fn impact_row(impact: &Impact) -> [String; 4] {
    let more = impact.has_more_sandboxes.then_some("and more");
    let sandboxes: Vec<_> = impact.sandboxes.iter().map(String::as_str).chain(more).collect();
    let attempts = counted(impact.attempts as usize, "attempt");
    [impact.profile.clone(), impact.destination.clone(), attempts, sandboxes.join(", ")]
}

/// In a code span nothing is a link, a mention or HTML. Only these two could end it.
fn code(text: &str) -> String {
    let text = printable(text).replace('`', "\\u{60}").replace('|', "\\u{7c}");
    if text.is_empty() { text } else { format!("`{text}`") }
}

/// Our own words, with whatever came from a policy in code spans.
fn prose(text: &str) -> String {
    let is_word =
        |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "(),:'-/".contains(c));
    let words = text.split(' ').map(|word| if is_word(word) { word.into() } else { code(word) });
    words.collect::<Vec<_>>().join(" ")
}
