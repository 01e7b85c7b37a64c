//! Finds out whether one commit descends from another, even in a shallow repository.
//!
//! `fetch` uses this to tell a normal push from a force-push.

use std::collections::HashSet;
use std::{fs, io};

use super::repository::{GitError, Repository};

#[derive(PartialEq)]
pub enum Ancestry {
    Descends,
    Diverged,
    /// Commits that could connect the two are missing, because the remote is shallow.
    Unknown,
}

pub fn ancestry(repository: &Repository, older: &str, newer: &str) -> Result<Ancestry, GitError> {
    let shallow = match fs::read_to_string(repository.path().join("shallow")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        other => other?,
    };
    let boundary: HashSet<_> = shallow.lines().collect();
    let mut pending = vec![newer.to_owned()];
    let mut visited = HashSet::new();
    let mut ancestry = Ancestry::Diverged;
    while let Some(tip) = pending.pop() {
        // The output is empty if the history of `tip` contains `older`.
        if repository
            .run_for_text(&["rev-list", "-n1", older, &format!("^{tip}"), "--"])?
            .is_empty()
        {
            return Ok(Ancestry::Descends);
        }
        // git treats a commit at a shallow boundary as having no parents. The commit still names
        // them, and an earlier fetch may have downloaded them.
        let added = repository.run_for_text(&["rev-list", &tip, &format!("^{older}"), "--"])?;
        for commit in added.lines().filter(|commit| boundary.contains(commit)) {
            for parent in parents(repository, commit)? {
                if repository.peel(&parent).is_err() {
                    ancestry = Ancestry::Unknown;
                } else if visited.insert(parent.clone()) {
                    pending.push(parent);
                }
            }
        }
    }
    Ok(ancestry)
}

fn parents(repository: &Repository, commit: &str) -> Result<Vec<String>, GitError> {
    let text = repository.run_for_text(&["cat-file", "commit", commit])?;
    // The `parent` lines come directly after the `tree` line.
    let parents = text.lines().skip(1).map_while(|line| line.strip_prefix("parent "));
    Ok(parents.map(String::from).collect())
}
