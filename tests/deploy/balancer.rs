//! Tests that two replicas behind HAProxy can be reloaded and restarted without a failed request.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;

use crate::support::*;
use crate::{Daemon, until};

const HAPROXY_CONFIG: &str = "
defaults
  mode tcp
  retries 0
  timeout connect 5s
  timeout client 30s
  timeout server 30s
listen proxies
  bind 127.0.0.1:3128
  balance roundrobin
  option httpchk GET /readyz
  default-server check port 9128 inter 200ms fall 1 rise 1
  server one 127.0.1.1:3128
  server two 127.0.1.2:3128
";

#[test]
fn a_policy_change_and_a_rolling_restart_fail_no_request() {
    if !(requires_program(&["haproxy", "-v"]) && isolate()) {
        return;
    }
    let origin = Origin::mirror();
    let policy = policy_allowing(origin.port, "http");
    let is_done = AtomicBool::new(false);
    let mut replicas = ["127.0.1.1", "127.0.1.2"].map(|address| {
        let listen = format!("{address}:3128");
        let admin = format!("{address}:9128");
        Proxy::with_flags(
            &policy,
            &["--listen", &listen, "--admin", &admin, "--shutdown-delay", "2s"],
        )
    });
    fs::write(replicas[0].path("haproxy.cfg"), HAPROXY_CONFIG).unwrap();
    let _balancer = Daemon::start(replicas[0].folder.path(), "haproxy -db -f haproxy.cfg");
    until(&format!("curl -fsS --noproxy '' -x 127.0.0.1:3128 http://{}/", origin.target()));

    let await_traffic = |replica: &Proxy| {
        let count = || replica.metric("sandgate_requests_total", &[("decision", "allow")]);
        let before = count();
        eventually("requests at the replica", || (count() > before + 20.0).then_some(()));
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in (0..20_000).take_while(|_| !is_done.load(SeqCst)) {
                    let mut tunnel =
                        Client::to(([127, 0, 0, 1], 3128).into()).tunnel(&origin.target());
                    assert_eq!(
                        tunnel.send("GET / HTTP/1.1\r\nHost: good.test\r\n\r\n").response().status,
                        200
                    );
                    std::thread::sleep(std::time::Duration::from_millis(5));
                }
            });
        }
        for replica in &replicas {
            replica.apply(&format!("{policy}  - new.test"));
        }
        for replica in &mut replicas {
            await_traffic(replica);
            replica.signal(Signal::TERM);
            assert!(replica.exit_status().success());
            replica.restart_after(|_| {});
            await_traffic(replica);
        }
        is_done.store(true, SeqCst);
    });
}
