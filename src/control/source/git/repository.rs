//! Our own bare repositories, and the `git` processes that work on them.

use std::io::{
    ErrorKind, Write, {self},
};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::control::state_dir::StateDir;

/// For commands that touch no network.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(60);
/// A hook that starts us would otherwise point git at its own repository.
const INHERITED: [&str; 7] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
    "GIT_SHALLOW_FILE",
    "GIT_GRAFT_FILE",
];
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

/// A repository holds objects of one format, so there is one for each. The last good commit then
/// survives a change of the remote's format.
#[derive(Clone)]
pub struct Repositories {
    main: Repository,
    main_format: ObjectFormat,
    /// It is created when the remote first has the other format.
    other: Repository,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ObjectFormat {
    Sha1,
    Sha256,
}

impl ObjectFormat {
    /// The format of a full object id.
    pub fn of(id: &str) -> Option<Self> {
        match id.len() {
            _ if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
            40 => Some(Self::Sha1),
            64 => Some(Self::Sha256),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Sha1 => "sha1",
            Self::Sha256 => "sha256",
        }
    }
}

impl Repositories {
    pub fn main(&self) -> &Repository {
        &self.main
    }

    /// The repository for objects with ids like this one.
    pub fn holding(&self, id: &str) -> io::Result<&Repository> {
        match ObjectFormat::of(id) {
            Some(format) if format == self.main_format => Ok(&self.main),
            Some(_) if self.other.exists() => Ok(&self.other),
            Some(format) => self.other.create(format).map(|()| &self.other),
            None => Err(io::Error::other(format!("{id} is not an object id"))),
        }
    }

    pub fn existing(&self) -> impl Iterator<Item = &Repository> {
        [&self.main, &self.other].into_iter().filter(|repository| repository.exists())
    }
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

    pub(super) fn open(&self) -> Result<Repositories, String> {
        let main = self.repository.clone();
        // An existing repository has whichever format was git's default when it was made.
        let (main_format, other_format) =
            match main.text(&["rev-parse", "--show-object-format"]).as_deref() {
                Ok("sha256") => (ObjectFormat::Sha256, ObjectFormat::Sha1),
                _ => (ObjectFormat::Sha1, ObjectFormat::Sha256),
            };
        let path = main.path.with_file_name(format!("git-{}", other_format.name()));
        let other = Repository { path, running: main.running.clone() };
        // Creating a repository again completes one whose creation was interrupted.
        main.create(main_format).map_err(|error| error.to_string())?;
        if other.path.exists() {
            other.create(other_format).map_err(|error| error.to_string())?;
        }
        Ok(Repositories { main, main_format, other })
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
    fn exists(&self) -> bool {
        // `git init` makes this folder last.
        self.path.join("objects").exists()
    }

    fn create(&self, format: ObjectFormat) -> io::Result<()> {
        for name in ["config", "HEAD", "packed-refs"] {
            self.break_lock(name);
        }
        let _ = fs::remove_dir_all(self.temporary_path());
        let format = format!("--object-format={}", format.name());
        self.run(&["init", "--quiet", "--bare", "--template=", &format]).map(drop).map_err(
            |error| {
                io::Error::other(format!(
                    "cannot make a repository at {}: {error}",
                    self.path.display()
                ))
            },
        )
    }

    /// The object at exactly this ref. `rev-parse` would also try the name as a tag's.
    pub fn read_ref(&self, reference: &str) -> Option<String> {
        self.text(&["show-ref", "--verify", "--hash", reference]).ok()
    }

    /// The commit that an object id names, directly or through annotated tags.
    pub fn peel(&self, id: &str) -> io::Result<String> {
        self.text(&["rev-parse", "--verify", &format!("{id}^{{commit}}")])
    }

    pub fn set_ref(&self, reference: &str, commit: &str) -> io::Result<()> {
        self.break_lock(reference);
        self.run(&["update-ref", reference, commit]).map(drop)
    }

    pub fn delete_ref(&self, reference: &str) -> io::Result<()> {
        self.break_lock(reference);
        self.run(&["update-ref", "-d", reference]).map(drop)
    }

    /// A folder for temporary files. In a read-only container there is no other place for them.
    pub fn temporary_folder(&self) -> io::Result<TempDir> {
        fs::create_dir_all(self.temporary_path())?;
        TempDir::new_in(self.temporary_path())
    }

    fn temporary_path(&self) -> PathBuf {
        self.path.join("tmp")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn run(&self, arguments: &[&str]) -> io::Result<Vec<u8>> {
        self.feed(self.git().args(arguments), b"")
    }

    pub fn text(&self, arguments: &[&str]) -> io::Result<String> {
        Ok(String::from_utf8_lossy(self.run(arguments)?.trim_ascii()).into())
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
    pub fn execute(
        &self,
        command: &mut Command,
        input: &[u8],
        timeout: Duration,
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
        let ending = waiter.map(|_| ending.recv_timeout(timeout).ok());
        if !matches!(ending, Ok(Some(_))) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        self.running.lock().retain(|&other| other != group);

        let late = || io::Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
        let output = ending?.ok_or_else(late)??;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let said = String::from_utf8_lossy(&output.stderr).replace(char::is_control, " ");
        Err(io::Error::other(said.split_whitespace().take(80).collect::<Vec<_>>().join(" ")))
    }

    /// Only one thread of one process changes each of these, so a lock was left by a kill.
    pub fn break_lock(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(format!("{name}.lock")));
    }
}
