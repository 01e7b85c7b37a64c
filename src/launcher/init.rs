//! Process 1 of the sandbox: it prepares the mounts, gives up its privileges, and runs the
//! command. Nothing inside can stop or kill it, and when it exits everything inside is killed.

use std::io::{
    ErrorKind, {self},
};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, getpgid, getpgrp};
use rustix::process::{
    WaitOptions, {self},
};
use serde::{Deserialize, Serialize};

use super::channel::{Channel, readable};
use super::signals::Pending;
use super::{
    Access, Ending, Job, SETUP_FAILED, environment, mounts, privileges, secrets, sys, trust,
};
use crate::telemetry::console;

const TIMED_OUT: u8 = 124;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// Between SIGTERM and SIGKILL, on a time-out.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub enum Order {
    Start(Access),
    Signal(i32),
}

/// What the keeper has found or made on the host.
pub struct Surroundings<'a> {
    pub sockets: &'a [PathBuf],
    /// An empty folder for the lists of roots.
    pub trust_folder: Option<&'a Path>,
}

pub fn run(job: &Job, mask: SigSet, host: &Surroundings<'_>, monitor: &Channel) -> u8 {
    let ending = settle().and_then(|()| match monitor.receive() {
        Ok((Order::Start(access), _)) => start(prepare(job, host, &access)?, job, mask, monitor),
        Ok((Order::Signal(signal), _)) => Ok(Ending::Signal(signal)),
        Err(_monitor_has_gone) => Ok(Ending::Status(SETUP_FAILED)),
    });
    let ending = ending.unwrap_or_else(|error| {
        console::error(format_args!("the sandbox failed: {error}"));
        Ending::Status(SETUP_FAILED)
    });
    monitor.send(&ending, None).map_or(SETUP_FAILED, |()| 0)
}

fn settle() -> io::Result<()> {
    process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
    // Or `pkill sandgate` would look like a signal that the command has had already.
    rustix::thread::set_name(c"init")?;
    // With no capability, not even root could otherwise run its own server on port 80.
    let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    Ok(())
}

fn prepare(job: &Job, host: &Surroundings<'_>, access: &Access) -> io::Result<Command> {
    let mut command = Command::new(&job.program);
    command.args(&job.arguments).envs(secrets::placeholders(&job.secrets));
    environment::prepare(&mut command, access);
    if let (Some(ca), Some(folder)) = (&access.ca, host.trust_folder) {
        command.envs(trust::install(ca, folder)?);
    }
    mounts::arrange(&job.protected, &secrets::files(&job.secrets), host.sockets)?;
    sys::close_descriptors_on_exec()?;
    privileges::renounce()?;
    Ok(command)
}

fn start(mut command: Command, job: &Job, mask: SigSet, monitor: &Channel) -> io::Result<Ending> {
    sys::with_signal_mask(&mut command, mask);
    match command.spawn() {
        Ok(child) => supervise(Pid::from_raw(child.id() as i32), job.timeout, monitor),
        Err(error) => {
            console::error(format_args!("cannot run {}: {error}", job.program.display()));
            Ok(Ending::Status(if error.kind() == ErrorKind::NotFound {
                NOT_FOUND
            } else {
                CANNOT_EXECUTE
            }))
        }
    }
}

fn supervise(command: Pid, timeout: Option<Duration>, monitor: &Channel) -> io::Result<Ending> {
    let deaths = Pending::of(&[Signal::SIGCHLD])?;
    let mut deadline = timeout.map(|timeout| Instant::now() + timeout);
    let mut has_timed_out = false;
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_ready = readable(&[deaths.as_fd(), monitor.as_fd()], left)?;
        deaths.take();
        let (ending, is_alone) = reap(command);
        if let Some(ending) = ending.filter(|_| !has_timed_out) {
            return Ok(ending);
        }
        if is_ready[1]
            && let (Order::Signal(signal), _) = monitor.receive()?
        {
            pass_on(Signal::try_from(signal)?, command)?;
        }
        let is_due = left.is_some_and(|left| left.is_zero());
        if has_timed_out && (is_due || is_alone) {
            return Ok(Ending::Status(TIMED_OUT));
        } else if is_due {
            console::error("the command has timed out");
            let everyone_inside = Pid::from_raw(-1);
            let _ =
                kill(everyone_inside, Signal::SIGTERM).and(kill(everyone_inside, Signal::SIGCONT));
            (has_timed_out, deadline) = (true, Some(Instant::now() + GRACE));
        }
    }
}

/// Collects the dead, orphans too. Returns the command's ending, and whether nobody is left.
fn reap(command: Pid) -> (Option<Ending>, bool) {
    let mut ending = None;
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((child, status))) if child.as_raw_pid() == command.as_raw() => {
                let exited = status.exit_status().map(|code| Ending::Status(code as u8));
                ending = exited.or(status.terminating_signal().map(Ending::Signal));
            }
            Ok(Some(_orphan)) => {}
            Ok(None) => return (ending, false),
            Err(_no_children) => return (ending, true),
        }
    }
}

/// A signal to the whole process group, as from Ctrl-C, has reached the command already, and a
/// second one would mean more than the user said. We are in that group, so we can tell.
fn pass_on(signal: Signal, command: Pid) -> io::Result<()> {
    let went_to_group = Pending::of(&[signal])?.take().is_some();
    if !(went_to_group && getpgid(Some(command)) == Ok(getpgrp())) {
        let _ = kill(command, signal);
    }
    Ok(())
}
