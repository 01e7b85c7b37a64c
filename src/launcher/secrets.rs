//! Puts a placeholder wherever the command would find one of the policy's secrets.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{
    Path, PathBuf, {self},
};
use std::{env, fs, io};

use memchr::memmem;

use super::mounts::{cover, replace};
use crate::netns::IoContext;
use crate::policy::SecretSource;
use crate::secrets::read_secret;

/// For an SDK that insists on a key.
const PLACEHOLDER: &str = "sandgate-placeholder";
/// A shorter one would turn up in variables that have nothing to do with it.
const MIN_SOUGHT_LEN: usize = 8;

/// The variables to overwrite: those that are named, and any other that holds a secret.
pub fn placeholders(sources: &[SecretSource]) -> Vec<(OsString, OsString)> {
    let values = sources.iter().filter_map(|source| match source {
        SecretSource::Variable(name) => Some(env::var_os(name)?.as_bytes().trim_ascii().to_vec()),
        SecretSource::File(path) => read_secret(path).ok(),
    });
    let values: Vec<_> = values.filter(|value| value.len() >= MIN_SOUGHT_LEN).collect();
    let is_secret = |(name, text): &(OsString, OsString)| {
        sources
            .iter()
            .any(|source| matches!(source, SecretSource::Variable(named) if **named == *name))
            || values.iter().any(|value| memmem::find(text.as_bytes(), value).is_some())
    };
    env::vars_os().filter(is_secret).map(|(name, _)| (name, PLACEHOLDER.into())).collect()
}

pub fn files(sources: &[SecretSource]) -> Vec<PathBuf> {
    let paths = sources
        .iter()
        .filter_map(|source| if let SecretSource::File(path) = source { Some(path) } else { None });
    paths.filter_map(|path| path::absolute(path).ok()).collect()
}

/// A mount on a file falls off when another is renamed over it. So a folder that holds nothing
/// but secrets is covered whole.
pub fn hide(files: &[PathBuf], stage: &Path) -> io::Result<()> {
    let holds_only_secrets = |folder: &&Path| {
        // Kubernetes keeps the files of a mounted secret in folders whose names begin so.
        let is_secret = |entry: fs::DirEntry| {
            files.contains(&entry.path()) || entry.file_name().as_bytes().starts_with(b"..")
        };
        fs::read_dir(folder).is_ok_and(|mut all| all.all(|entry| entry.is_ok_and(is_secret)))
            && !env::current_dir().is_ok_and(|working| working == *folder)
    };
    let mut folders: Vec<_> =
        files.iter().filter_map(|file| file.parent()).filter(holds_only_secrets).collect();
    folders.sort();
    folders.dedup();
    for (place, file) in files.iter().enumerate() {
        replace(file, &stage.join(format!("secret-{place}")), PLACEHOLDER)
            .context(format_args!("hide {}", file.display()))?;
    }
    for folder in folders {
        cover(folder)?;
        files
            .iter()
            .filter(|file| file.parent() == Some(folder))
            .try_for_each(|file| fs::write(file, PLACEHOLDER))?;
    }
    Ok(())
}
