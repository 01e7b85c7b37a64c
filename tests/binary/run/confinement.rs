//! The command cannot undo its confinement, change its policy or interfere with the proxy.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::seccomp::block_syscall;
use crate::support::*;

/// A shell under `sandgate run`, which runs one line at a time and reports its exit status.
struct Session {
    child: Child,
    statuses: BufReader<ChildStdout>,
}

impl Session {
    fn start(user: &User, flags: &[&str]) -> Self {
        let mut child = user
            .confined(flags, "while read -r line; do (eval \"$line\") >&2; echo $?; done")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let statuses = BufReader::new(child.stdout.take().unwrap());
        Self { child, statuses }
    }

    fn succeeds(&mut self, line: &str) -> bool {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        let mut status = String::new();
        assert!(self.statuses.read_line(&mut status).unwrap() > 0, "the shell has exited");
        status == "0\n"
    }

    fn finish(self) {
        assert!(self.child.wait_with_output().unwrap().status.success());
    }
}

#[test]
fn the_command_has_no_privileges_and_only_the_standard_descriptors() {
    let Some(user) = User::new() else { return };
    let script = "grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | cut -f2 | sed 's/^0*$/0/'; ls /proc/$$/fd; true";
    // The second run is as root, who must not regain capabilities through `exec`.
    for wrapper in ["", "unshare -r"] {
        let output = user
            .shell(&format!("exec 7</dev/null; {wrapper} sandgate run -- bash -c \"$SCRIPT\""))
            .env("SCRIPT", script)
            .output();
        assert_eq!(text_of(&output.unwrap()).replace('\n', " "), "0 0 0 0 0 1 2 0 1 2 ");
    }
}

#[test]
fn seccomp_blocks_vsock_terminal_injection_and_io_uring() {
    let Some(user) = User::new().filter(|user| user.has("python3 --version")) else { return };
    user.write(
        "try.py",
        "import ctypes, fcntl, pty, socket, termios
def errno(call):
    try: call()
    except OSError as error: return error.errno
print(errno(lambda: socket.socket(socket.AF_VSOCK)), errno(lambda: fcntl.ioctl(0, termios.TIOCSTI, b'x')))
print(ctypes.CDLL(None, use_errno=True).syscall(425, 1, None), ctypes.get_errno())",
    );
    assert_eq!(user.stdout(&[], "python3 try.py"), "1 1\n-1 1\n");
}

#[test]
fn the_hosts_sockets_are_hidden() {
    let Some(user) = User::new() else { return };
    let _listeners =
        ["agent.sock", "any.sock"].map(|name| UnixListener::bind(user.path(name)).unwrap());
    let script = "test ! -S agent.sock && test ! -S any.sock && test -z \"$SSH_AUTH_SOCK\"";
    assert!(!user.shell(script).status().unwrap().success());
    assert!(
        user.confined(&[], script)
            .env("SSH_AUTH_SOCK", user.path("agent.sock"))
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn the_command_cannot_change_the_policy_or_the_audit_log() {
    let Some(user) = User::new() else { return };
    user.write("conf/team/p.yaml", "allow: []");
    let mut session = Session::start(&user, &["--policy", "conf/team/p.yaml"]);
    for file in ["conf/team/p.yaml", "audit.log"] {
        for attempt in [
            "echo x >> F",
            "rm F",
            "mv F gone",
            "touch new; mv new F",
            "ln F link",
            "chmod 0 F",
            "umount F",
            "unshare -rm umount F",
        ] {
            assert!(!session.succeeds(&attempt.replace('F', file)), "{attempt} on {file}");
        }
    }
    assert!(!session.succeeds("mv conf/team conf/gone") && !session.succeeds("mv conf gone"));
    assert!(session.succeeds("touch own && ln own conf/team/own"), "other files stay writable");

    // Without `--watch`, even a change from outside the sandbox has no effect.
    user.write("conf/team/p.yaml", "allow: [late.test]");
    assert!(!session.succeeds("sleep 1; getent hosts late.test"));
    session.finish();
}

#[test]
fn a_watched_folder_can_be_changed_by_the_user_but_not_by_the_command() {
    let Some(user) = User::new() else { return };
    user.write("rules/p.yaml", "profiles: {ci: {}}");
    let mut session = Session::start(
        &user,
        &["--policy", "rules", "--watch", "--profile", "ci", "--allow", "flag.test"],
    );
    assert!(!session.succeeds("getent hosts late.test"));
    let change = |text, count| {
        user.write("new.yaml", text);
        std::fs::rename(user.path("new.yaml"), user.path("rules/p.yaml")).unwrap();
        eventually("the change", || (user.logged("policy").len() == count).then_some(()));
    };
    change("profiles: {ci: {allow: [late.test]}}", 2);
    assert!(session.succeeds("getent hosts late.test && getent hosts flag.test"));
    assert!(!session.succeeds("echo >> rules/p.yaml || touch rules/more.yaml || mv rules gone"));
    change("allow: [late.test]", 3);
    assert!(!session.succeeds("getent hosts late.test"));
    session.finish();
    assert_eq!(user.logged("deny").last().unwrap()["reason"], "unknown_profile");
    assert_eq!(user.logged("selftest").iter().filter(|run| run["result"] == "pass").count(), 6);
}

#[test]
fn a_path_that_the_command_could_change_is_not_watched() {
    let Some(user) = User::new() else { return };
    user.write("p.yaml", "allow: []");
    assert!(user.has("mkdir soft hard && ln -s ../p.yaml soft && ln p.yaml hard"));
    for path in ["p.yaml", "soft", "hard"] {
        let output = user.run(&["--policy", path, "--watch"], "echo ran");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{path}");
        assert_contains(&text_of(&output), "a folder of its own");
    }
    if requires("root, to own a file that the user does not", user::is_root()) {
        let owned_by_root = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))
            .tempfile()
            .unwrap();
        std::fs::write(&owned_by_root, "allow: [good.test]").unwrap();
        user.stdout(
            &["--policy", owned_by_root.path().to_str().unwrap(), "--watch"],
            "getent hosts good.test",
        );
    }
}

#[test]
fn the_proxy_is_invisible_and_survives_a_kill_of_the_process_group() {
    let Some(user) = User::new() else { return };
    assert_eq!(
        user.stdout(&[], "kill -KILL 1; cat /proc/[0-9]*/comm; ! cat /proc/1/environ"),
        "init\nbash\n"
    );
    let script = "for n in 1 2 3 4 5; do getent ahostsv4 n$n.test; done; kill -KILL 0";
    assert!(!user.confined(&[], script).process_group(0).output().unwrap().status.success());
    assert_eq!(user.logged("deny").len(), 5);
}

#[test]
fn if_the_proxy_dies_the_command_is_offline() {
    let Some(user) = User::new() else { return };
    let origin = Origin::echo();
    let mut session = Session::start(&user, &["--allow", &rule("good.test", origin.port, "tcp")]);
    assert!(session.succeeds("getent hosts good.test | cut -d' ' -f1 > address"));
    let connect = format!("echo > /dev/tcp/$(cat address)/{}", origin.port);
    assert!(session.succeeds(&connect));

    let children = shell(&format!(
        "grep -ls '^PPid:.{}$' /proc/[0-9]*/status | xargs grep -l '^Name:.sandgate'",
        session.child.id()
    ));
    let proxy = children.split('/').nth(2).unwrap().parse().unwrap();
    kill_process(Pid::from_raw(proxy).unwrap(), Signal::KILL).unwrap();
    eventually("the command to be offline", || (!session.succeeds(&connect)).then_some(()));
    let mut stderr =
        BufReader::new(session.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(session.succeeds("(sleep 20; kill $$) > /dev/null 2>&1 &"));
    assert!(stderr.any(|line| line.contains("the command is offline")));
    session.finish();
}

#[test]
fn without_namespaces_the_command_does_not_run() {
    let Some(user) = User::new() else { return };
    let switched_off =
        "unshare -r sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; sandgate run -- echo ran'";
    assert_contains(
        &text_of(&user.shell(switched_off).output().unwrap()),
        "sysctl user.max_user_namespaces=",
    );
    block_syscall(libc::SYS_unshare, &[]);
    let output = user.run(&[], "echo ran");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(125), 0));
    assert_eq!(
        text_of(&output).lines().count(),
        2,
        "expected a cause and a fix: {}",
        text_of(&output)
    );
}

#[test]
fn the_documented_bubblewrap_command_also_confines_the_filesystem() {
    let Some(user) = User::new().filter(|user| user.has("bwrap --version && curl --version"))
    else {
        return;
    };
    let origin = Origin::mirror();
    user.write("secret", "hunter2");
    user.write(
        "work/agent.sh",
        format!(
            "curl -fs --noproxy '*' http://{}/ > got && ! cat ~/secret && ! getent hosts bad.test",
            origin.target()
        ),
    );
    let manual = include_str!("../../../docs/run.md");
    let command = manual
        .split("```sh\n")
        .map(|block| block.split("```").next().unwrap())
        .find(|block| block.contains("-- bwrap"));
    let flags =
        format!("--audit-log ~/audit.log --allow \"{}\"", rule("good.test", origin.port, "http"));
    let command = command
        .unwrap()
        .replace("--allow api.example.com", &flags)
        .replace("python3 agent.py", "sh agent.sh");
    let output = user.shell(&command).current_dir(user.path("work")).output().unwrap();
    assert!(output.status.success(), "{}", text_of(&output));
    assert!(user.read("work/got").starts_with("GET / "));
    assert_eq!(user.logged("deny")[0]["host"], "bad.test");
}
