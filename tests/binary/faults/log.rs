//! Tests the audit log under load, and when it cannot be written.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use rustix::process::Signal;

use super::{capped, deny_many};
use crate::support::*;

fn dropped(proxy: &Proxy) -> usize {
    proxy.metric("sandgate_audit_dropped_total", &[]) as usize
}

/// Returns whether every denial has its own line or is counted in a `dropped` line.
fn is_every_denial_reported(log: &str, denials: usize) -> bool {
    let reported: u64 =
        audit_lines_of(log, "dropped").iter().map(|line| line["lines"].as_u64().unwrap()).sum();
    audit_lines_of(log, "deny").len() + reported as usize == denials
}

/// Starts a proxy whose audit log is a pipe, and returns it with the pipe's read end.
fn start_with_piped_log(policy: &str, flags: &[&str]) -> (Proxy, File) {
    let proxy = capped(
        "mkfifo pipe; timeout 5 sh -c 'exec sleep 2 < pipe' & true",
        policy,
        &[&["--audit-log", "pipe"], flags].concat(),
    );
    let reader = File::open(proxy.path("pipe")).unwrap();
    (proxy, reader)
}

#[test]
fn no_line_is_lost_in_a_hundred_thousand_denials_across_rotations() {
    let proxy = capped("true", "allow: []", &[]);
    let names = ["audit.1", "audit.2", "audit.3"];
    std::thread::scope(|scope| {
        scope.spawn(|| deny_many(&proxy, 100_000, ""));
        for name in names {
            eventually("more lines", || {
                fs::metadata(proxy.path("audit.log")).ok().filter(|file| file.len() > 500_000)
            });
            fs::rename(proxy.path("audit.log"), proxy.path(name)).unwrap();
            proxy.signal(Signal::HUP);
        }
    });
    let rotated = names.map(|name| {
        fs::read_to_string(proxy.path(name)).unwrap().matches(r#""event":"deny""#).count()
    });
    proxy.events("deny", 100_000 - rotated.iter().sum::<usize>());
    assert_eq!((proxy.metric("sandgate_denied_total", &[]), dropped(&proxy)), (100_000.0, 0));
    assert!(
        proxy.admin_get("/metrics").body.matches("\nsandgate_denied_hosts_total").count() <= 500
    );
}

#[test]
fn on_a_full_disk_denials_are_enforced_and_lost_lines_are_reported() {
    if !isolate() {
        return;
    }
    let origin = Origin::echo();
    let disk =
        "mkdir disk; mount -t tmpfs -o size=64k tmpfs disk; head -c 48k /dev/zero > disk/filler";
    for (flags, status) in [(&[][..], 200), (&["--audit-required"], 503)] {
        let proxy = capped(
            disk,
            &policy_allowing(origin.port, "tcp"),
            &[&["--audit-log", "disk/log"], flags].concat(),
        );
        deny_many(&proxy, 500, "");
        eventually("a loss", || (dropped(&proxy) > 0).then_some(()));
        assert_eq!(proxy.metric("sandgate_denied_total", &[]), 500.0);
        assert_eq!(proxy.admin_get("/readyz").status, status);
        let log = || fs::read_to_string(proxy.path("disk/log")).unwrap();
        eventually("no incomplete line", || log().ends_with('\n').then_some(()));
        if status == 503 {
            proxy.connect(&origin.target()).assert_refused(503, "audit_unavailable");
        }

        shell(&format!("mount -o remount,size=1m {}", proxy.path("disk").display()));
        eventually("the report", || {
            is_every_denial_reported(&log(), 500 + flags.len()).then_some(())
        });
        eventually("traffic", || (proxy.connect(&origin.target()).status == 200).then_some(()));
        shell(&format!("umount --lazy {}", proxy.path("disk").display()));
    }
}

#[test]
fn a_file_size_limit_does_not_kill_the_proxy() {
    let proxy = capped("ulimit -f 8", "allow: []", &[]);
    deny_many(&proxy, 200, "");
    eventually("a loss", || (dropped(&proxy) > 0 && proxy.log().ends_with('\n')).then_some(()));
}

#[test]
fn a_stalled_reader_costs_bounded_memory_and_gets_a_summary_of_the_other_denials() {
    let origin = Origin::echo();
    let (proxy, reader) =
        start_with_piped_log(&policy_allowing(origin.port, "tcp"), &["--audit-required"]);
    let memory = proxy.memory_kib("VmHWM");
    deny_many(&proxy, 20_000, &"x".repeat(500));
    assert!(proxy.memory_kib("VmHWM") < memory + 32 * 1024);
    eventually("a stall", || (proxy.admin_get("/readyz").status == 503).then_some(()));
    proxy.connect(&origin.target()).assert_refused(503, "audit_unavailable");

    let mut counted = 0;
    for line in BufReader::new(reader).lines() {
        let line: serde_json::Value = line.unwrap().parse().unwrap();
        counted += line["count"].as_u64().unwrap_or((line["event"] == "deny").into());
        if counted == 20_001 {
            break;
        }
    }
    assert_eq!((counted, dropped(&proxy)), (20_001, 0));
}

#[test]
fn with_a_closed_pipe_the_proxy_keeps_serving_and_exits_on_sigterm() {
    let (mut proxy, reader) = start_with_piped_log("allow: []", &[]);
    drop(reader);
    eventually("a loss", || {
        deny_many(&proxy, 4, "");
        (dropped(&proxy) > 0).then_some(())
    });
    proxy.signal(Signal::HUP);
    proxy.signal(Signal::TERM);
    assert!(proxy.exit_status().success());
}
