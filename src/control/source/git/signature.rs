//! Checks that a commit is signed by a listed key, and by no other that this machine trusts.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::repository::Repository;

pub enum Signers {
    /// In the format of `ssh-keygen`'s allowed signers.
    Ssh(String),
    OpenPgp(String),
}

pub fn read_signers(path: &Path) -> Result<Signers, String> {
    let failed = |why: &dyn std::fmt::Display| {
        format!(
            "cannot use {}: {why}: give --git-verify SSH public keys, or armoured OpenPGP ones",
            path.display()
        )
    };
    let text = fs::read_to_string(path).map_err(|error| failed(&error))?;
    if text.contains("-----BEGIN PGP PUBLIC KEY BLOCK-----") {
        return Ok(Signers::OpenPgp(text));
    }
    let is_key = |word: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| word.starts_with(kind));
    let mut signers = String::new();
    for line in text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
    {
        match line.split_whitespace().position(is_key) {
            // A bare key, as in `id_ed25519.pub`, names no principal.
            Some(0) => signers += &format!("signer {line}\n"),
            Some(_) => signers += &format!("{line}\n"),
            None if line.is_empty() => {}
            None => return Err(failed(&"a line of it holds no public key")),
        }
    }
    if signers.is_empty() { Err(failed(&"it lists no key")) } else { Ok(Signers::Ssh(signers)) }
}

pub fn verify(repository: &Repository, commit: &str, signers: &Path) -> Result<(), String> {
    let listed = read_signers(signers)?;
    let check = || {
        let home = repository.temporary_folder()?;
        // git writes the signature to a file in TMPDIR, and `/tmp` may be read-only.
        let folders = [("GNUPGHOME", home.path()), ("TMPDIR", home.path())];
        let allowed = home.path().join("allowed_signers");
        fs::write(&allowed, if let Signers::Ssh(keys) = &listed { keys } else { "" })?;
        if let Signers::OpenPgp(keys) = &listed {
            let mut import = Command::new("gpg");
            import.envs(folders).args(["--batch", "--no-autostart", "--import"]);
            repository.feed(&mut import, keys.as_bytes())?;
        }
        let mut git = repository.git();
        git.envs(folders).env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
        git.arg("-c").arg(format!("gpg.ssh.allowedSignersFile={}", allowed.display()));
        repository.feed(git.args(["verify-commit", commit]), b"")
    };
    check().map(drop).map_err(|error| {
        let said = Some(error.to_string()).filter(|said| !said.is_empty());
        format!(
            "commit {commit} is not signed by a key in {}: {}",
            signers.display(),
            said.unwrap_or("it has no signature".into())
        )
    })
}
