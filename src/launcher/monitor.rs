//! The process that the user started: it makes the namespaces, and waits.

use std::os::fd::AsFd;
use std::path::Path;
use std::{fs, io};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    DumpableBehavior, Pid, WaitOptions, {self},
};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use super::channel::{Channel, readable};
use super::init::{Order, Surroundings};
use super::link::{MonitorClient, Request, lend_socket};
use super::signals::Pending;
use super::{Ending, Job, SETUP_FAILED, host_sockets, init, signals, sys};
use crate::netns::IoContext;
use crate::telemetry::console;

/// Runs the job, with `proxy` in a process of its own, and returns the exit status. If a signal
/// killed the command, it kills this process too.
pub fn launch(job: &Job, proxy: impl FnOnce(MonitorClient) -> u8) -> u8 {
    match keep(job, proxy) {
        Ok(Ending::Status(status)) => status,
        Ok(Ending::Signal(signal)) => {
            signals::die_of(signal);
            128 + signal as u8
        }
        Err(error) => {
            console::error(format_args!("the command was not run: {error}"));
            SETUP_FAILED
        }
    }
}

fn keep(job: &Job, proxy: impl FnOnce(MonitorClient) -> u8) -> io::Result<Ending> {
    let mask = signals::block()?;
    let ((to_proxy, to_monitor), (lifeline, held)) =
        (Channel::pair()?, pipe_with(PipeFlags::CLOEXEC)?);
    let (proxy_id, (to_proxy, held)) = sys::fork((to_proxy, held), move || {
        // Out of the command's process group, which the command can signal.
        let _ = process::setsid();
        let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        proxy(MonitorClient { monitor: to_monitor.into(), lifeline })
    })
    .context("start the proxy")?;

    let trust_folder =
        job.is_inspected.then(|| tempfile::TempDir::with_prefix("sandgate-")).transpose();
    let trust_folder =
        trust_folder.context("make a temporary folder")?.map(tempfile::TempDir::keep);
    let ending = confine(job, mask, trust_folder.as_deref(), to_proxy);
    if let Some(folder) = trust_folder {
        let _ = rustix::mount::unmount(&folder, rustix::mount::UnmountFlags::DETACH);
        let _ = fs::remove_dir(folder);
    }
    drop(held);
    let proxy_status = wait_for(proxy_id).filter(|&status| status != 0);
    Ok(ending?.unwrap_or(Ending::Status(proxy_status.unwrap_or(SETUP_FAILED))))
}

/// Returns `None` if the command never started, for a reason that has been given already.
fn confine(
    job: &Job,
    mask: SigSet,
    trust_folder: Option<&Path>,
    to_proxy: Channel,
) -> io::Result<Option<Ending>> {
    let host = Surroundings { sockets: &host_sockets::bound(), trust_folder };
    let terminal =
        fs::File::open("/dev/tty").ok().filter(|tty| tcgetpgrp(tty) == Ok(process::getpgrp()));
    enter_namespaces().map_err(|error| io::Error::other(format!("{error}\n{}", remedy())))?;
    let (to_init, to_monitor) = Channel::pair()?;
    let (init_id, (to_init, to_proxy)) =
        sys::fork((to_init, to_proxy), move || init::run(job, mask, &host, &to_monitor))
            .context("start the sandbox's first process")?;

    let ending = mediate(&to_init, Some(to_proxy));
    // Once process 1 is gone, the kernel has ended everything else in its namespace.
    let _ = process::kill_process(init_id, process::Signal::KILL);
    wait_for(init_id);
    terminal.iter().for_each(reclaim);
    ending
}

fn enter_namespaces() -> io::Result<()> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let kinds = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID;
    unshare(kinds).context("make the namespaces")?;
    // The command keeps its own ids.
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
        .context("map the user into the namespaces")?;
    // AppArmor lets the namespaces be made, and then denies their use. This is the first use.
    let private =
        rustix::mount::MountPropagationFlags::PRIVATE | rustix::mount::MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).context("use the namespaces")?;
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

fn remedy() -> &'static str {
    let is = |setting: &str, value| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|text| text.trim() == value)
    };
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts user namespaces here: install the profile in sandgate's deploy/apparmor"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "user namespaces are switched off here: `sysctl kernel.unprivileged_userns_clone=1` allows them"
    } else if is("user/max_user_namespaces", "0") {
        "user namespaces are switched off here: `sysctl user.max_user_namespaces=10000` allows them"
    } else {
        "`run` needs user namespaces: a container's seccomp and AppArmor profiles must allow them, \
         or else put `sandgate serve` beside the container"
    }
}

/// Serves the proxy and passes signals on, until the command has ended.
fn mediate(init: &Channel, mut proxy: Option<Channel>) -> io::Result<Option<Ending>> {
    let (pending, mut has_started) = (Pending::to_pass_on()?, false);
    loop {
        let mut watched = vec![init.as_fd(), pending.as_fd()];
        watched.extend(proxy.as_ref().map(Channel::as_fd));
        let is_ready = readable(&watched, None)?;
        if is_ready[0] {
            let killed = has_started.then_some(Ending::Signal(libc::SIGKILL));
            return Ok(init.receive().map_or(killed, |(ending, _)| Some(ending)));
        }
        while let Some(signal) = pending.take() {
            let _ = init.send(&Order::Signal(signal), None);
        }
        let Some(channel) = proxy.as_ref().filter(|_| is_ready[2]) else { continue };
        match channel.receive() {
            Ok((Request::Socket(kind), _)) => drop(lend_socket(channel, kind)),
            Ok((Request::Start(access), _)) => {
                has_started = init.send(&Order::Start(access), None).is_ok()
            }
            Err(_) if has_started => {
                console::error("the proxy has died, so the command is offline");
                proxy = None;
            }
            Err(_) => return Ok(None),
        }
    }
}

fn wait_for(child: Pid) -> Option<u8> {
    let (_, status) =
        rustix::io::retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()))
            .ok()??;
    status.exit_status()?.try_into().ok()
}

/// A shell in the sandbox takes the terminal, and cannot name our process group to give it back.
fn reclaim(terminal: &fs::File) {
    let holder = tcgetpgrp(terminal).map(process::test_kill_process_group);
    if holder == Ok(Err(rustix::io::Errno::SRCH)) {
        let _ = SigSet::from(Signal::SIGTTOU).thread_block();
        let _ = tcsetpgrp(terminal, process::getpgrp());
    }
}
