//! Matches one DNS label against globs such as `logs-*`, using `globset`.
//!
//! A rule set compiles all its globs together, because a regex for each rule would make a large
//! policy slow to load. Globs are matched one label at a time, so `*` never matches a dot, and
//! `globset` needs no regex at all for a glob whose only `*` is at the start or the end.

use globset::{Candidate, Glob, GlobBuilder, GlobSet};

/// The number of globs in one `GlobSet`. It refuses to compile a regex of over 10 MiB, so a long
/// list is split into batches that always fit.
const BATCH_LEN: usize = 512;

/// A compiled list of label globs. `*` matches any characters, and all else matches only itself.
#[derive(Debug, Default)]
pub struct LabelGlobs {
    batches: Vec<GlobSet>,
}

impl LabelGlobs {
    /// Compiles the globs, each of which is at most as long as a DNS label.
    #[expect(clippy::expect_used, reason = "a test compiles a full batch of the largest globs")]
    pub fn new(globs: &[&str]) -> Self {
        let compile_batch = |batch: &[&str]| {
            let globs = batch.iter().map(|glob| compile(glob)).collect::<Result<Vec<_>, _>>()?;
            GlobSet::new(globs)
        };
        let batches = globs.chunks(BATCH_LEN).map(compile_batch).collect::<Result<_, _>>();
        Self { batches: batches.expect("escaped globs of bounded size") }
    }

    /// Returns the indexes of the globs that match the label, in ascending order.
    pub fn matching(&self, label: &str) -> Vec<usize> {
        let candidate = Candidate::from_bytes(label);
        let mut indexes = Vec::new();
        for (number, batch) in self.batches.iter().enumerate() {
            let matches = batch.matches_candidate(&candidate);
            indexes.extend(matches.into_iter().map(|index| number * BATCH_LEN + index));
        }
        indexes
    }
}

/// Escapes everything but `*`, so that `?`, brackets and braces have no special meaning.
fn compile(glob: &str) -> Result<Glob, globset::Error> {
    let literals: Vec<_> = glob.split('*').map(globset::escape).collect();
    GlobBuilder::new(&literals.join("*")).backslash_escape(false).build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_asterisk_is_special() {
        let globs = LabelGlobs::new(&["a?*", "[ab]*", "{a,b}*", r"\a*", "a*"]);
        assert_eq!(globs.matching("ab"), [4]);
        assert_eq!(globs.matching("a?"), [0, 4]);
        assert_eq!(globs.matching("[ab]"), [1]);
        assert_eq!(globs.matching("{a,b}"), [2]);
        assert_eq!(globs.matching(r"\a"), [3]);
    }

    #[test]
    fn a_full_batch_of_the_largest_globs_compiles_and_indexes_continue_after_it() {
        let largest = "*a".repeat(31) + "*";
        let mut globs = vec![largest.as_str(); BATCH_LEN];
        globs.extend(["b*", "*c"]);
        assert_eq!(LabelGlobs::new(&globs).matching("bc"), [BATCH_LEN, BATCH_LEN + 1]);
    }
}
