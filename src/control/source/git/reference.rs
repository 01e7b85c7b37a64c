//! Decides which of the remote's refs `--git-ref` means.
//!
//! git's own rules (gitrevisions(7)) prefer a tag to a branch, and expand even a full name:
//! `refs/heads/main` also matches `refs/tags/refs/heads/main`. Whoever may push a tag could then
//! replace a protected branch, so the name is looked up here, in the remote's list of refs.

use std::collections::HashMap;

use super::repository::ObjectFormat;

pub struct Reference {
    given: String,
    /// The full names that it may mean, in order of preference.
    candidates: Vec<String>,
}

/// The output of `git ls-remote`: the object id of each ref.
#[derive(Default)]
pub struct Listing(HashMap<String, String>);

/// A ref's full name, and the commit or annotated tag that it points to.
pub struct Target {
    pub name: String,
    pub id: String,
}

impl Listing {
    pub fn parse(output: &[u8]) -> Self {
        let text = String::from_utf8_lossy(output);
        let refs = text.lines().filter_map(|line| line.split_once('\t'));
        let refs = refs.filter(|(id, _)| ObjectFormat::of(id).is_some());
        Self(refs.map(|(id, name)| (name.into(), id.into())).collect())
    }

    fn commit_of(&self, name: &str) -> Option<&str> {
        self.0.get(&format!("{name}^{{}}")).or(self.0.get(name)).map(String::as_str)
    }
}

impl Reference {
    pub fn new(given: &str) -> Self {
        let candidates = match given.split_once('/') {
            None if matches!(given, "HEAD" | "@") => vec!["HEAD".into()],
            None if ObjectFormat::of(given).is_some() => vec![given.to_ascii_lowercase()],
            Some(("refs", _)) => vec![given.into()],
            Some(("heads" | "tags" | "remotes", _)) => vec![format!("refs/{given}")],
            parts => [
                Some(format!("refs/heads/{given}")),
                // This is for names such as `pull/7/head`. `refs/main` is never meant.
                parts.map(|_| format!("refs/{given}")),
                Some(format!("refs/remotes/{given}")),
                Some(format!("refs/remotes/{given}/HEAD")),
                Some(format!("refs/tags/{given}")),
            ]
            .into_iter()
            .flatten()
            .collect(),
        };
        Self { given: given.into(), candidates }
    }

    /// The target, if an object id was given in place of a name.
    pub fn fixed(&self) -> Option<Target> {
        let id = self.candidates.first().filter(|id| ObjectFormat::of(id).is_some())?;
        Some(Target { name: id.clone(), id: id.clone() })
    }

    /// Whether it is a name such as `main`, which does not say what kind of ref it is.
    pub fn is_short(&self) -> bool {
        self.candidates.len() > 1
    }

    /// The patterns for `git ls-remote`, which compares them with the end of each name.
    pub fn patterns(&self) -> [String; 3] {
        let name = if self.given == "@" { "HEAD" } else { &self.given };
        [name.into(), format!("{name}^{{}}"), format!("{name}/HEAD")]
    }

    /// Picks the ref to fetch. `followed` is the one that was picked last time.
    pub fn resolve(&self, listing: &Listing, followed: Option<&str>) -> Result<Target, String> {
        let given = &self.given;
        let followed = followed.filter(|name| self.candidates.iter().any(|other| other == name));
        // A name never moves down the order of preference, so a branch never becomes a tag.
        let last = self.candidates.iter().position(|name| Some(&**name) == followed);
        let eligible = self.candidates.iter().take(last.map_or(usize::MAX, |last| last + 1));
        let found = eligible.filter_map(|name| listing.0.get_key_value(name)).next();
        match (found, followed) {
            // A new branch must not replace a protected tag either.
            (Some((name, _)), Some(old)) if name != old && listing.0.contains_key(old) => {
                Err(format!(
                    "{given} has meant {old}, and now {name} exists too: delete one of them, or \
                     give --git-ref the full name"
                ))
            }
            (Some((name, id)), _) => Ok(Target { name: name.clone(), id: id.clone() }),
            (None, _) if self.candidates == ["HEAD"] => {
                Err("the remote's HEAD is missing or names a branch that does not exist: push \
                     that branch, or give --git-ref"
                    .into())
            }
            (None, Some(old)) => Err(format!(
                "the remote no longer has {old}: restore it, or give --git-ref the full name of \
                 another ref"
            )),
            (None, None) if self.is_short() => {
                Err(format!("the remote has no branch or tag named {given}: check --git-ref"))
            }
            (None, None) => {
                Err(format!("the remote has no {}: check --git-ref", self.candidates.concat()))
            }
        }
    }

    /// Whether `commit` is at a ref that git's own rules could take for `target`.
    pub fn has_lookalike_at(&self, listing: &Listing, target: &Target, commit: &str) -> bool {
        ["refs", "refs/tags", "refs/heads"]
            .map(|prefix| format!("{prefix}/{}", self.given))
            .iter()
            .any(|name| *name != target.name && listing.commit_of(name) == Some(commit))
    }
}
