//! A Git remote on disk, and a clone from which to push to it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

use super::{Proxy, requires_program, text_of};

pub struct Repository(TempDir);

impl Repository {
    #[track_caller]
    pub fn new(policy: &str) -> Option<Self> {
        let repository =
            requires_program(&["git", "--version"]).then(|| Self(TempDir::new().unwrap()))?;
        fs::create_dir(repository.path("work")).unwrap();
        repository.shell(
            "git init -q --bare -b main ../remote.git && git init -q -b main
             git remote add origin ../remote.git
             git config user.name test && git config user.email test@example.com",
        );
        repository.push(policy);
        Some(repository)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn url(&self) -> String {
        format!("file://{}", self.path("remote.git").display())
    }

    /// Runs a script in the clone, with the built binary on its path.
    pub fn run(&self, script: &str) -> Output {
        let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_sandgate")).parent().unwrap();
        let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell
            .env_clear()
            .env("PATH", path)
            .env("HOME", self.0.path())
            .current_dir(self.path("work"));
        shell.args(["-ec", script]).output().unwrap()
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(output.status.success(), "{script}: {}", text_of(&output));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Commits what the script changes, pushes it, and returns the commit.
    #[track_caller]
    pub fn push_after(&self, script: &str) -> String {
        self.shell(&format!(
            "{script}\ngit add -A && git commit -q --allow-empty -m change && git push -qf origin HEAD && git rev-parse HEAD"
        ))
    }

    #[track_caller]
    pub fn push(&self, policy: &str) -> String {
        fs::write(self.path("work/policy.yaml"), policy).unwrap();
        self.push_after("")
    }

    pub fn follower(&self, flags: &[&str]) -> Proxy {
        Proxy::custom(|command, _| {
            command
                .args(["--policy-git", &self.url()])
                .env("SANDGATE_GIT_INTERVAL", "100ms")
                .args(flags);
        })
    }
}
