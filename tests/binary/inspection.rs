//! Hosts whose TLS the proxy ends.

mod ca;
mod confined;
mod http2;
mod requests;
mod secrets;

use std::fs;
use std::io::BufReader;

use crate::support::origin::mirror;
use crate::support::tls::{self, ClientStream, TestCa};
use crate::support::*;

const SECRET: &str = "sk-live/0123456789abcdef";
const INJECT: &str = "inject: {header: Authorization, value: 'Bearer {secret}', secret: key}";

/// An origin with a real certificate, and a proxy with a CA and a secret.
struct World {
    ca: TestCa,
    origin: Origin,
    proxy: Proxy,
}

/// A policy that opens `good.test` with more keys on its rule.
fn policy(port: u16, keys: &str) -> String {
    let rule = rule("good.test", port, "tls").replace('}', &format!(", {keys}}}"));
    format!("secrets: {{key: {{file: key}}}}\nallow:\n  - {rule}\n")
}

impl World {
    fn mirroring(keys: &str) -> Self {
        Self::new(keys, |ca| ca.origin(&["good.test"], |stream| mirror(stream)))
    }

    fn new(keys: &str, origin: impl FnOnce(&TestCa) -> Origin) -> Self {
        let ca = TestCa::new();
        let origin = origin(&ca);
        let proxy = Proxy::inspecting(&ca, |_, folder| {
            fs::write(folder.join("key"), format!("{SECRET}\n")).unwrap();
            policy(origin.port, keys)
        });
        Self { ca, origin, proxy }
    }

    /// A client that trusts only the proxy's CA.
    fn client(&self) -> Client<ClientStream> {
        let tunnel = self.proxy.tunnel(&self.origin.target());
        Client(BufReader::new(tls::client(&self.proxy.path("ca/ca.pem"), tunnel, "good.test")))
    }

    fn request(&self, line: &str, fields: &str) -> Response {
        self.client().send(request(line, fields)).response()
    }

    fn apply(&self, keys: &str) {
        self.proxy.apply(&policy(self.origin.port, keys));
    }
}

fn request(line: &str, fields: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: good.test\r\n{fields}\r\n")
}
