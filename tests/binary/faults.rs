//! Under load and faults it stays closed, serves the others, and loses no denial in silence.

mod exhaustion;
mod files;
mod log;
mod stalls;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

/// All of these run under a cap on memory.
fn capped(limits: &str, policy: &str, flags: &[&str]) -> Proxy {
    Proxy::after_script(&format!("ulimit -d 524288; {limits}"), policy, flags)
}

#[track_caller]
fn requires_descriptors(count: u64) -> bool {
    let limit = getrlimit(Resource::Nofile);
    let raised = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    requires(
        &format!("{count} descriptors"),
        raised.is_ok() && limit.maximum.is_none_or(|most| most >= count),
    )
}

#[track_caller]
fn await_descriptors(proxy: &Proxy, at_rest: usize) {
    eventually("the descriptors to be closed", || (proxy.descriptors() <= at_rest).then_some(()));
}

/// Sends this many denied requests, each for a new name, from four clients at once.
fn deny_many(proxy: &Proxy, count: usize, path: &str) {
    std::thread::scope(|scope| {
        for first in 0..4 {
            scope.spawn(move || {
                for number in (first..count).step_by(4) {
                    let reply = match path {
                        "" => proxy.connect(&format!("host-{number}.test:443")),
                        _ => proxy.get(&format!("http://host-{number}.test/{path}")),
                    };
                    assert_eq!(reply.status, 403);
                }
            });
        }
    });
}
