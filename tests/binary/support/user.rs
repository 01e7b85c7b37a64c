//! An ordinary user with a home, who runs `sandgate`. Under root, that is `nobody`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{NameServer, requires, text_of};

const NOBODY: u32 = 65534;

pub struct User {
    pub dns: NameServer,
    home: TempDir,
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl User {
    /// None if this machine gives ordinary users no namespaces.
    #[track_caller]
    pub fn new() -> Option<Self> {
        let user = Self { dns: NameServer::start(), home: TempDir::new().unwrap() };
        fs::set_permissions(&user.home, Permissions::from_mode(0o755)).unwrap();
        user.give("");
        // The checkout may be closed to the user. `cp`, since our own write would be inherited
        // by other tests' children and make the file busy.
        fs::create_dir(user.path("bin")).unwrap();
        let (binary, copy) = (env!("CARGO_BIN_EXE_sandgate"), user.path("bin/sandgate"));
        if fs::hard_link(binary, &copy).is_err() {
            assert!(Command::new("cp").arg(binary).arg(copy).status().unwrap().success());
        }
        user.has("unshare -rnmp true").then_some(user)
    }

    /// Whether the user can run this, as a condition of the test.
    #[track_caller]
    pub fn has(&self, script: &str) -> bool {
        requires(
            &format!("`{script}` to work for an ordinary user"),
            self.shell(script).output().unwrap().status.success(),
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        let folder = std::path::Path::new(name).parent().unwrap();
        fs::create_dir_all(self.home.path().join(folder)).unwrap();
        fs::write(self.path(name), text).unwrap();
        for path in std::path::Path::new(name).ancestors() {
            self.give(path.to_str().unwrap());
        }
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn give(&self, name: &str) {
        if is_root() {
            chown(self.path(name), Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    pub fn command(&self, program: &str) -> Command {
        let path = format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.env_clear().env("PATH", path).env("HOME", self.home.path()).current_dir(&self.home);
        command.env("SANDGATE_RESOLVER", self.dns.address.to_string()).stdin(Stdio::null());
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        } else {
            // Where rustup finds the user's real cargo.
            command.envs(std::env::vars().filter(|(name, _)| name.starts_with("RUSTUP_")));
        }
        command
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }

    /// `sandgate run` with a log, for a shell script.
    pub fn confined(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.command("sandgate");
        command
            .args(["run", "--audit-log", "audit.log"])
            .args(flags)
            .args(["--", "bash", "-c", script]);
        command
    }

    pub fn run(&self, flags: &[&str], script: &str) -> Output {
        self.confined(flags, script).output().unwrap()
    }

    /// The standard output of a script that must succeed.
    #[track_caller]
    pub fn stdout(&self, flags: &[&str], script: &str) -> String {
        let output = self.run(flags, script);
        assert!(output.status.success(), "{script}: {}\n{}", output.status, text_of(&output));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn logged(&self, event: &str) -> Vec<Value> {
        super::lines_of(&self.read("audit.log"), event)
    }
}
