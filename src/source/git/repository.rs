//! A bare repository of our own, and the `git` processes that work on it.

use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::source::StateDir;

/// For commands that touch no network.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(60);
/// A hook that starts us would otherwise point git at its own repository.
const INHERITED: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_NAMESPACE"];
const SETTINGS: [&str; 6] = [
    "core.fsync=committed",
    "core.hooksPath=/dev/null",
    "core.useReplaceRefs=false",
    "fetch.recurseSubmodules=no",
    "gc.autoDetach=false",
    "maintenance.autoDetach=false",
];

/// Where the repository is. Dropping it ends the commands that are still running.
pub struct Workspace {
    repository: Repository,
    _temporary: Option<TempDir>,
}

#[derive(Clone)]
pub struct Repository {
    path: PathBuf,
    running: Arc<Mutex<Vec<Pid>>>,
}

impl Workspace {
    pub fn new(state: Option<&StateDir>) -> Result<Self, String> {
        let (path, temporary) = match state {
            Some(state) => (state.path().join("git"), None),
            None => {
                let folder = TempDir::with_prefix("sandgate-");
                let folder = folder
                    .map_err(|error| format!("{error}: give --state-dir a writable folder"))?;
                (folder.path().join("git"), Some(folder))
            }
        };
        Ok(Self { repository: Repository { path, running: Arc::default() }, _temporary: temporary })
    }

    pub(super) fn repository(&self) -> Result<Repository, String> {
        let repository = self.repository.clone();
        for name in ["config", "HEAD", "packed-refs"] {
            repository.break_lock(name);
        }
        let made = repository.run(&["init", "--quiet", "--bare", "--template="]);
        made.map_err(|error| {
            format!("cannot make a repository at {}: {error}", repository.path.display())
        })?;
        Ok(repository)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        for &group in &*self.repository.running.lock() {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Repository {
    /// Returns the commit that `reference` names there.
    pub fn fetch(
        &self,
        url: &str,
        reference: &str,
        into: &str,
        patience: Duration,
    ) -> io::Result<String> {
        self.break_lock(into);
        let mut fetch = self.git();
        fetch.args(["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--", url]);
        self.execute(fetch.arg(format!("+{reference}:{into}")), b"", patience)?;
        self.commit_at(into)
    }

    pub fn commit_at(&self, reference: &str) -> io::Result<String> {
        let id = self.run(&["rev-parse", "--verify", &format!("{reference}^{{commit}}")])?;
        Ok(String::from_utf8_lossy(id.trim_ascii()).into())
    }

    pub fn set_ref(&self, reference: &str, commit: &str) -> io::Result<()> {
        self.break_lock(reference);
        self.run(&["update-ref", reference, commit]).map(drop)
    }

    pub fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        older == newer || self.run(&["merge-base", "--is-ancestor", older, newer]).is_ok()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn run(&self, arguments: &[&str]) -> io::Result<Vec<u8>> {
        self.feed(self.git().args(arguments), b"")
    }

    pub fn feed(&self, command: &mut Command, input: &[u8]) -> io::Result<Vec<u8>> {
        self.execute(command, input, LOCAL_TIMEOUT)
    }

    pub fn git(&self) -> Command {
        let mut git = Command::new("git");
        INHERITED.iter().fold(&mut git, |git, name| git.env_remove(name));
        git.env("GIT_TERMINAL_PROMPT", "0").arg("--git-dir").arg(&self.path);
        git.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        git
    }

    /// The command's output, or its complaint on one line.
    fn execute(
        &self,
        command: &mut Command,
        input: &[u8],
        patience: Duration,
    ) -> io::Result<Vec<u8>> {
        let program = command.get_program().display().to_string();
        // In a group of its own, so that a time-out ends its helpers too.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            io::Error::other(format!("cannot run {program}: {error}: is it installed?"))
        })?;
        let (group, input, (report, ending)) =
            (Pid::from_child(&child), input.to_vec(), mpsc::channel());
        self.running.lock().push(group);
        let waiter = thread::Builder::new().spawn(move || {
            let _ = child.stdin.take().map(|mut pipe| pipe.write_all(&input));
            report.send(child.wait_with_output())
        });
        let ending = waiter.map(|_| ending.recv_timeout(patience).ok());
        if !matches!(ending, Ok(Some(_))) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        self.running.lock().retain(|&other| other != group);

        let late = || io::Error::new(ErrorKind::TimedOut, format!("no answer within {patience:?}"));
        let output = ending?.ok_or_else(late)??;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let said = String::from_utf8_lossy(&output.stderr).replace(char::is_control, " ");
        Err(io::Error::other(said.split_whitespace().take(80).collect::<Vec<_>>().join(" ")))
    }

    /// Only one thread of one process changes each of these, so a lock was left by a kill.
    fn break_lock(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(format!("{name}.lock")));
    }
}
