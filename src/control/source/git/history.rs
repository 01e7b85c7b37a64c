//! Finds out whether one commit descends from another, also in a shallow repository.

use std::collections::HashSet;
use std::{fs, io};

use super::repository::Repository;

#[derive(PartialEq)]
pub enum Ancestry {
    Descends,
    Diverged,
    /// Commits that could connect the two are missing, because the remote is shallow.
    Unknown,
}

pub fn ancestry(repository: &Repository, older: &str, newer: &str) -> io::Result<Ancestry> {
    let shallow = match fs::read_to_string(repository.path().join("shallow")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        other => other?,
    };
    let boundary: HashSet<_> = shallow.lines().collect();
    let (mut pending, mut visited) = (vec![newer.to_owned()], HashSet::new());
    let mut ancestry = Ancestry::Diverged;
    while let Some(tip) = pending.pop() {
        if repository.text(&["rev-list", "-n1", older, &format!("^{tip}"), "--"])?.is_empty() {
            return Ok(Ancestry::Descends);
        }
        // git treats a commit at a shallow boundary as having no parents. The commit still names
        // them, and an earlier fetch may have brought them.
        let added = repository.text(&["rev-list", &tip, &format!("^{older}"), "--"])?;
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

fn parents(repository: &Repository, commit: &str) -> io::Result<Vec<String>> {
    let text = repository.text(&["cat-file", "commit", commit])?;
    // They come directly after the `tree` line.
    let parents = text.lines().skip(1).map_while(|line| line.strip_prefix("parent "));
    Ok(parents.map(String::from).collect())
}
