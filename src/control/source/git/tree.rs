//! Reads a policy's files from a commit. Nothing is checked out, so a link has no filesystem to
//! lead into.

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path};
use std::rc::Rc;

use super::repository::Repository;
use crate::control::source::files::{MAX_POLICY_MIB, is_hidden, is_yaml};
use crate::policy::Source;

/// Links can make a small tree endless.
const MAX_DEPTH: usize = 32;
const MAX_FOLDERS_AND_LINKS: usize = 2000;

struct Reader<'a> {
    repository: &'a Repository,
    listings: HashMap<String, Rc<BTreeMap<String, Entry>>>,
    sources: Vec<Source>,
    room: u64,
    steps: usize,
}

struct Entry {
    mode: String,
    id: String,
    size: u64,
}

enum Object {
    File {
        id: String,
        size: u64,
    },
    /// The id of each folder from the root down to this one.
    Folder(Vec<String>),
}

pub fn read(repository: &Repository, commit: &str, path: &Path) -> Result<Vec<Source>, String> {
    let path = path.strip_prefix("/").or(path.strip_prefix(".")).unwrap_or(path);
    let (listings, sources, steps) = Default::default();
    let mut reader = Reader { repository, listings, sources, room: MAX_POLICY_MIB << 20, steps };
    let root = reader.resolve(vec![commit.into()], path, 0);
    reader.take(path, root.map_err(|why| format!("--git-path {}: {why}", shown(path)))?)?;
    if reader.sources.is_empty() {
        return Err(format!("/{} holds no .yaml or .yml file: check --git-path", shown(path)));
    }
    Ok(reader.sources)
}

impl Reader<'_> {
    fn take(&mut self, path: &Path, object: Object) -> Result<(), String> {
        let failed = |path: &Path, why| format!("{}: {why}", shown(path));
        match object {
            Object::File { id, size } => {
                let bytes = self.blob(&id, size).map_err(|why| failed(path, why))?;
                self.sources.push(Source::decode(&shown(path), &bytes)?);
            }
            Object::Folder(trail) => {
                self.step(path.components().count()).map_err(|why| failed(path, why))?;
                for name in
                    self.listing(&trail)?.keys().map(Path::new).filter(|name| !is_hidden(name))
                {
                    let path = path.join(name);
                    let object =
                        self.resolve(trail.clone(), name, 0).map_err(|why| failed(&path, why))?;
                    if matches!(object, Object::Folder(_)) || is_yaml(&path) {
                        self.take(&path, object)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// What a path leads to from a folder, with links followed as far as they stay in the commit.
    fn resolve(&mut self, from: Vec<String>, path: &Path, links: usize) -> Result<Object, String> {
        const MISSING: &str = "it is not in the commit, or is a broken link";
        let mut object = Object::Folder(from);
        for part in path.components() {
            let Object::Folder(mut trail) = object else { return Err(MISSING.into()) };
            match part {
                Component::CurDir => {}
                Component::ParentDir if trail.len() > 1 => drop(trail.pop()),
                Component::Normal(name) => {
                    let listing = self.listing(&trail)?;
                    let entry = listing.get(&*name.to_string_lossy()).ok_or(MISSING)?;
                    object = self.open(trail, entry, links)?;
                    continue;
                }
                _ => return Err("it leads out of the repository: put the file in it".into()),
            }
            object = Object::Folder(trail);
        }
        Ok(object)
    }

    fn open(&mut self, trail: Vec<String>, entry: &Entry, links: usize) -> Result<Object, String> {
        match &*entry.mode {
            "040000" => Ok(Object::Folder([trail, vec![entry.id.clone()]].concat())),
            "160000" => Err("it is a submodule, whose rules would be missed: remove it".into()),
            "120000" => {
                self.step(links)?;
                let target = self.blob(&entry.id, entry.size)?;
                self.resolve(trail, Path::new(&*String::from_utf8_lossy(&target)), links + 1)
            }
            _ => Ok(Object::File { id: entry.id.clone(), size: entry.size }),
        }
    }

    fn listing(&mut self, trail: &[String]) -> Result<Rc<BTreeMap<String, Entry>>, String> {
        let id = trail.last().map_or("", String::as_str);
        if let Some(listing) = self.listings.get(id) {
            return Ok(listing.clone());
        }
        let text = self.git(&["ls-tree", "-z", "--long", id])?;
        let text = String::from_utf8_lossy(&text);
        let entries = text.split_terminator('\0').map(|line| {
            let (facts, name) = line.split_once('\t')?;
            let [mode, _, id, size] = facts.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((
                name.into(),
                Entry { mode: mode.into(), id: id.into(), size: size.parse().unwrap_or(0) },
            ))
        });
        let listing = Rc::new(
            entries.collect::<Option<BTreeMap<_, _>>>().ok_or("git's listing cannot be read")?,
        );
        self.listings.insert(id.into(), listing.clone());
        Ok(listing)
    }

    fn blob(&mut self, id: &str, size: u64) -> Result<Vec<u8>, String> {
        let too_large = || format!("the policy is over {MAX_POLICY_MIB} MiB: check --git-path");
        self.room = self.room.checked_sub(size).ok_or_else(too_large)?;
        self.git(&["cat-file", "blob", id])
    }

    fn step(&mut self, depth: usize) -> Result<(), String> {
        self.steps += 1;
        if self.steps > MAX_FOLDERS_AND_LINKS || depth > MAX_DEPTH {
            return Err("a link loops, or there are too many folders: check --git-path".into());
        }
        Ok(())
    }

    fn git(&self, arguments: &[&str]) -> Result<Vec<u8>, String> {
        self.repository.run(arguments).map_err(|error| format!("cannot read the commit: {error}"))
    }
}

fn shown(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "?")
}
