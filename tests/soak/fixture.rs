//! The sandbox, the proxy and the origins of the `churn` test, and the counts of what has happened.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use crate::support::netns::Netns;
use crate::support::origin::{echo, serve_http};
use crate::support::tls::TestCa;
use crate::support::{Origin, Proxy, rule, shell};

/// This word is in every name and request that must not get out.
pub const FORBIDDEN: &str = "forbidden";

pub struct Fixture {
    pub netns: Netns,
    pub proxy: Proxy,
    pub web: Origin,
    pub inspected: Origin,
    /// This origin echoes, or resets the connection if it is sent `reset`.
    pub echo: Origin,
    /// Tunnels to this origin open, but their first bytes are always denied.
    pub unreachable: Origin,
    rules: String,
    pub leaks: Arc<AtomicUsize>,
    pub allowed: AtomicUsize,
    pub denied: AtomicUsize,
    pub reset: AtomicUsize,
    pub unresolved: AtomicUsize,
}

impl Fixture {
    pub fn new() -> Self {
        // These names are in the hosts file, so that a DNS outage affects only the others.
        shell(
            "echo '127.0.0.1 good.test flicker.test' > /run/netns/.hosts
             mount --bind /run/netns/.hosts /etc/hosts",
        );
        let (ca, leaks) = (TestCa::new(), Arc::new(AtomicUsize::new(0)));
        let [plain_leaks, tls_leaks] = [leaks.clone(), leaks.clone()];
        let web = Origin::start(move |client| {
            mirror_and_count_leaks(client.0.into_inner(), &plain_leaks)
        });
        let inspected =
            ca.origin(&["good.test"], move |stream| mirror_and_count_leaks(stream, &tls_leaks));
        let echo = Origin::start(|mut client| match client.read_until("\n").as_str() {
            "reset\n" => client.reset(),
            line => {
                let _ = client.0.get_mut().write_all(line.as_bytes());
                echo(client);
            }
        });
        let unreachable = Origin::echo();
        let rules = [
            rule("good.test", web.port, "http"),
            rule("*.new.test", web.port, "http"),
            rule("good.test", inspected.port, "tls").replace('}', ", paths: /open}"),
            rule("good.test", echo.port, "tcp"),
            rule("good.test", unreachable.port, "tls"),
        ]
        .join(", ");
        let proxy = Proxy::inspecting(&ca, |_, _| format!("allow: [{rules}]"));
        let netns = Netns::add("job");
        proxy.register("job", json!({"profile": "default", "netns": netns.path()}));
        Self {
            netns,
            proxy,
            web,
            inspected,
            echo,
            unreachable,
            rules,
            leaks,
            allowed: 0.into(),
            denied: 0.into(),
            reset: 0.into(),
            unresolved: 0.into(),
        }
    }

    /// Each reload is a real change: it opens or closes `flicker.test`.
    pub fn reload(&self, opens_flicker: bool) {
        let flicker =
            rule(if opens_flicker { "flicker.test" } else { "other.test" }, self.web.port, "http");
        self.proxy.replace_policy(&format!("allow: [{}, {flicker}]", self.rules));
        let reply = self.proxy.api("POST", "/v1/reload", "");
        assert_eq!(reply.status, 200, "{}", reply.body);
    }
}

/// Answers each request with the request itself, and counts those that should not have come.
fn mirror_and_count_leaks(stream: impl Read + Write, leaks: &AtomicUsize) {
    serve_http(stream, |request| {
        leaks.fetch_add(request.contains(FORBIDDEN).into(), SeqCst);
        ("200 OK".into(), request.into())
    });
}
