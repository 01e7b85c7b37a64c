//! Implements `--git-verify`: checks that a commit is signed by one of the listed keys.
//!
//! The check runs with an empty keyring and without the machine's Git configuration, so that no
//! other key that the machine trusts is accepted.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use super::repository::{GitError, Repository};

const SSH_KEY_TYPE_PREFIXES: [&str; 3] = ["ssh-", "ecdsa-", "sk-"];

pub enum Signers {
    /// Keys in the "allowed signers" format of ssh-keygen(1).
    Ssh(String),
    /// Keys in ASCII armour.
    OpenPgp(String),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use {path}: {problem}. --git-verify takes a file of SSH public keys or armoured \
     OpenPGP public keys"
)]
pub struct SignersError {
    path: PathBuf,
    problem: SignersProblem,
}

#[derive(Debug, thiserror::Error)]
enum SignersProblem {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("line {0} is not a public key")]
    NotAKey(usize),
    #[error("it contains no key")]
    Empty,
}

#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    #[error(transparent)]
    Signers(#[from] SignersError),
    #[error("commit {commit} is not signed by a key in {signers}: it has no signature")]
    Unsigned { commit: String, signers: PathBuf },
    #[error("commit {commit} is not signed by a key in {signers}: {source}")]
    NotVerified { commit: String, signers: PathBuf, source: GitError },
}

pub fn read_signers(path: &Path) -> Result<Signers, SignersError> {
    let text = fs::read_to_string(path).map_err(SignersProblem::Io);
    text.and_then(parse_signers).map_err(|problem| SignersError { path: path.into(), problem })
}

fn parse_signers(text: String) -> Result<Signers, SignersProblem> {
    if text.contains("-----BEGIN PGP PUBLIC KEY BLOCK-----") {
        return Ok(Signers::OpenPgp(text));
    }
    let is_key_type = |word: &str| SSH_KEY_TYPE_PREFIXES.iter().any(|kind| word.starts_with(kind));
    let mut signers = String::new();
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        match line.split_whitespace().position(is_key_type) {
            // A bare key, as in `id_ed25519.pub`, lacks the principal that the format requires.
            Some(0) => signers += &format!("signer {line}\n"),
            Some(_) => signers += &format!("{line}\n"),
            None => return Err(SignersProblem::NotAKey(index + 1)),
        }
    }
    if signers.is_empty() {
        return Err(SignersProblem::Empty);
    }
    Ok(Signers::Ssh(signers))
}

/// Checks the commit against the keys that are in the file `signers` now.
pub fn verify(repository: &Repository, commit: &str, signers: &Path) -> Result<(), VerifyError> {
    let keys = read_signers(signers)?;
    verify_commit(repository, commit, &keys).map_err(|source| {
        let commit = commit.to_owned();
        let signers = signers.to_owned();
        // `git verify-commit` fails without a message if there is no signature.
        if matches!(&source, GitError::Failed { stderr } if stderr.is_empty()) {
            VerifyError::Unsigned { commit, signers }
        } else {
            VerifyError::NotVerified { commit, signers, source }
        }
    })
}

fn verify_commit(repository: &Repository, commit: &str, keys: &Signers) -> Result<(), GitError> {
    let home = repository.temporary_folder()?;
    // git writes the signature to a file in TMPDIR, and `/tmp` may be read-only.
    let variables = [("GNUPGHOME", home.path()), ("TMPDIR", home.path())];
    let allowed_signers = home.path().join("allowed_signers");
    match keys {
        Signers::Ssh(keys) => fs::write(&allowed_signers, keys)?,
        Signers::OpenPgp(keys) => {
            fs::write(&allowed_signers, "")?;
            let mut import = Command::new("gpg");
            import.envs(variables).args(["--batch", "--no-autostart", "--import"]);
            repository.execute_local(&mut import, keys.as_bytes())?;
        }
    }
    let mut git = repository.git();
    git.envs(variables).env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    git.arg("-c").arg(format!("gpg.ssh.allowedSignersFile={}", allowed_signers.display()));
    repository.execute_local(git.args(["verify-commit", commit]), b"")?;
    Ok(())
}
