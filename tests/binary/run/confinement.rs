//! The command cannot undo its confinement.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::network::disable;
use crate::support::*;

/// A confined shell that runs one line at a time.
struct Session(Child, BufReader<std::process::ChildStdout>);

impl Session {
    fn start(user: &User, flags: &[&str]) -> Self {
        let mut command =
            user.confined(flags, "while read -r line; do (eval \"$line\") >&2; echo $?; done");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let statuses = BufReader::new(child.stdout.take().unwrap());
        Self(child, statuses)
    }

    fn succeeds(&mut self, line: &str) -> bool {
        writeln!(self.0.stdin.as_ref().unwrap(), "{line}").unwrap();
        let mut status = String::new();
        assert!(self.1.read_line(&mut status).unwrap() > 0, "the shell has ended");
        status == "0\n"
    }

    fn finish(self) {
        assert!(self.0.wait_with_output().unwrap().status.success());
    }
}

#[test]
fn it_has_no_privilege_and_no_descriptor_but_the_standard_three() {
    let Some(user) = User::new() else { return };
    let script = "grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | cut -f2 | sed 's/^0*$/0/'; ls /proc/$$/fd; true";
    // The second time as root, who must get nothing back from `exec`.
    for wrapper in ["", "unshare -r"] {
        let output = user
            .shell(&format!("exec 7</dev/null; {wrapper} sandgate run -- bash -c \"$SCRIPT\""))
            .env("SCRIPT", script)
            .output();
        assert_eq!(text_of(&output.unwrap()).replace('\n', " "), "0 0 0 0 0 1 2 0 1 2 ");
    }
}

#[test]
fn the_ways_out_that_no_namespace_covers_are_closed() {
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
fn it_can_alter_neither_the_policy_nor_the_log() {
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
    assert!(session.succeeds("touch own && ln own conf/team/own"), "all else is as it was");

    // Without `--watch`, not even the user's own change counts.
    user.write("conf/team/p.yaml", "allow: [late.test]");
    assert!(!session.succeeds("sleep 1; getent hosts late.test"));
    session.finish();
}

#[test]
fn a_watched_folder_reloads_for_the_user_and_not_for_the_command() {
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
fn a_path_that_the_command_could_alter_is_not_watched() {
    let Some(user) = User::new() else { return };
    user.write("p.yaml", "allow: []");
    assert!(user.has("mkdir soft hard && ln -s ../p.yaml soft && ln p.yaml hard"));
    for path in ["p.yaml", "soft", "hard"] {
        let output = user.run(&["--policy", path, "--watch"], "echo ran");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{path}");
        assert_contains(&text_of(&output), "a folder of its own");
    }
    if requires("root, to own a file that the user does not", user::is_root()) {
        let theirs = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))
            .tempfile()
            .unwrap();
        std::fs::write(&theirs, "allow: [good.test]").unwrap();
        user.stdout(
            &["--policy", theirs.path().to_str().unwrap(), "--watch"],
            "getent hosts good.test",
        );
    }
}

#[test]
fn the_proxy_is_out_of_reach_and_outlives_a_kill_of_the_whole_group() {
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
        session.0.id()
    ));
    let proxy = children.split('/').nth(2).unwrap().parse().unwrap();
    kill_process(Pid::from_raw(proxy).unwrap(), Signal::KILL).unwrap();
    eventually("the command to be offline", || (!session.succeeds(&connect)).then_some(()));
    let mut said = BufReader::new(session.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(session.succeeds("(sleep 20; kill $$) > /dev/null 2>&1 &"));
    assert!(said.any(|line| line.contains("the command is offline")));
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
    disable(libc::SYS_unshare, &[]);
    let output = user.run(&[], "echo ran");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(125), 0));
    assert_eq!(text_of(&output).lines().count(), 2, "a cause and a fix: {}", text_of(&output));
}

#[test]
fn the_manuals_bubblewrap_command_confines_the_files_too() {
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
