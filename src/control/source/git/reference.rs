//! Decides which of the remote's refs `--git-ref` means.
//!
//! git's own rules (gitrevisions(7)) prefer a tag to a branch, and expand even a full name:
//! `refs/heads/main` also matches `refs/tags/refs/heads/main`. Anyone who may push a tag could then
//! replace a protected branch, so the name is resolved here, against the remote's list of refs.

use std::collections::HashMap;

use super::repository::ObjectFormat;

/// The value of `--git-ref`.
pub struct Reference {
    given: String,
    /// The full names that it may mean, in order of preference.
    candidates: Vec<String>,
}

/// The output of `git ls-remote`, as a map from each ref's name to its object id.
#[derive(Default)]
pub struct RemoteRefs(HashMap<String, String>);

pub struct ResolvedRef {
    /// The full name, such as `refs/heads/main`.
    pub name: String,
    /// The id of the commit or annotated tag that the ref points to.
    pub id: String,
}

#[derive(Debug, thiserror::Error)]
pub enum RefError {
    #[error(
        "{given} is ambiguous: it has meant {followed}, and now {new} exists too. Delete one of \
         them, or set --git-ref to the full name"
    )]
    Ambiguous { given: String, followed: String, new: String },
    #[error(
        "the remote's HEAD is missing or names a branch that does not exist. Push that branch, or \
         set --git-ref"
    )]
    NoHead,
    #[error("the remote no longer has {0}. Restore it, or set --git-ref to another full name")]
    Deleted(String),
    #[error("the remote has no branch or tag named {0}. Check --git-ref")]
    NoSuchShortName(String),
    #[error("the remote has no {0}. Check --git-ref")]
    NoSuchFullName(String),
}

impl RemoteRefs {
    pub fn parse(output: &[u8]) -> Self {
        let mut refs = HashMap::new();
        for line in String::from_utf8_lossy(output).lines() {
            if let Some((id, name)) = line.split_once('\t')
                && ObjectFormat::of(id).is_some()
            {
                refs.insert(name.into(), id.into());
            }
        }
        Self(refs)
    }

    /// Returns the commit of a ref. An annotated tag's commit is listed under `NAME^{}`.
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
            _ => {
                let mut names = vec![format!("refs/heads/{given}")];
                // This covers names such as `pull/7/head`. `main` never means `refs/main`.
                if given.contains('/') {
                    names.push(format!("refs/{given}"));
                }
                names.push(format!("refs/remotes/{given}"));
                names.push(format!("refs/remotes/{given}/HEAD"));
                names.push(format!("refs/tags/{given}"));
                names
            }
        };
        Self { given: given.into(), candidates }
    }

    /// Returns the object to fetch, if an object id was given instead of a name.
    pub fn as_object_id(&self) -> Option<ResolvedRef> {
        let id = self.candidates.first().filter(|id| ObjectFormat::of(id).is_some())?;
        Some(ResolvedRef { name: id.clone(), id: id.clone() })
    }

    /// Returns whether this is a name such as `main`, which does not say what kind of ref it is.
    pub fn is_short(&self) -> bool {
        self.candidates.len() > 1
    }

    /// Returns the patterns for `git ls-remote`, which compares them with the end of each name.
    pub fn patterns(&self) -> [String; 3] {
        let name = if self.given == "@" { "HEAD" } else { &self.given };
        [name.into(), format!("{name}^{{}}"), format!("{name}/HEAD")]
    }

    /// Picks the ref to fetch. `followed` is the one that was picked last time.
    pub fn resolve(
        &self,
        refs: &RemoteRefs,
        followed: Option<&str>,
    ) -> Result<ResolvedRef, RefError> {
        // A name never moves down the order of preference, so a tag never replaces a deleted branch.
        let (followed, eligible) =
            match self.candidates.iter().position(|name| Some(name.as_str()) == followed) {
                Some(index) => (followed, &self.candidates[..=index]),
                None => (None, &self.candidates[..]),
            };
        let found = eligible.iter().find_map(|name| refs.0.get_key_value(name));
        match (found, followed) {
            // A new branch must not replace a protected tag either.
            (Some((name, _)), Some(old)) if name != old && refs.0.contains_key(old) => {
                Err(RefError::Ambiguous {
                    given: self.given.clone(),
                    followed: old.into(),
                    new: name.clone(),
                })
            }
            (Some((name, id)), _) => Ok(ResolvedRef { name: name.clone(), id: id.clone() }),
            (None, _) if self.candidates == ["HEAD"] => Err(RefError::NoHead),
            (None, Some(old)) => Err(RefError::Deleted(old.into())),
            (None, None) if self.is_short() => Err(RefError::NoSuchShortName(self.given.clone())),
            (None, None) => Err(RefError::NoSuchFullName(self.candidates.concat())),
        }
    }

    /// Returns whether `commit` is at another ref that git's own rules could take for `target`.
    pub fn has_lookalike_at(&self, refs: &RemoteRefs, target: &ResolvedRef, commit: &str) -> bool {
        ["refs", "refs/tags", "refs/heads"].iter().any(|prefix| {
            let name = format!("{prefix}/{}", self.given);
            name != target.name && refs.commit_of(&name) == Some(commit)
        })
    }
}
