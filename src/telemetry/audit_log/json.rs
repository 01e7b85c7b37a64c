//! Formats the audit log as JSON, with one object on each line.
//!
//! Lines about traffic are written field by field, because a derived `Serialize` with flattened
//! fields took a sixth of a request's instructions. `serde_json` still escapes every text value.

use std::fmt::Display;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::Serialize;

use super::event::{Event, FORMAT_VERSION, LogLine, Subject};

/// An object that has at least one field already. Writing to memory does not fail, and every value
/// can be serialized, so its methods ignore errors.
struct Object<'o>(&'o mut Vec<u8>);

pub fn write(out: &mut Vec<u8>, line: &LogLine<'_>) {
    out.extend_from_slice(b"{\"v\":");
    let mut object = Object(out);
    object.value(&FORMAT_VERSION);
    object.plain("time", line.time).plain("id", line.id).event(&line.event);
    object.field("instance", line.instance);
    out.extend_from_slice(b"}\n");
}

impl Object<'_> {
    fn event(&mut self, event: &Event<'_>) -> &mut Self {
        match event {
            Event::Allow { subject, rule, source, grant } => (self.subject("allow", subject))
                .field("rule", rule)
                .field("source", source)
                .optional("grant", *grant),
            Event::Observe { subject, reason } => {
                self.subject("observe", subject).word("reason", reason.into_str())
            }
            Event::Deny {
                subject,
                reason,
                rule,
                source,
                server_name,
                detail,
                limit,
                advice: _,
            } => (self.subject("deny", subject).word("reason", reason.into_str()))
                .optional("rule", *rule)
                .optional("source", *source)
                .optional("server_name", *server_name)
                .optional("detail", *detail)
                .optional("limit", *limit),
            Event::DnsSearch { subject, reason } => {
                self.subject("dns_search", subject).word("reason", reason.into_str())
            }
            Event::Error { subject, reason, detail } => (self.subject("error", subject))
                .word("reason", reason.into_str())
                .optional("detail", *detail),
            Event::Close { subject, reason, bytes_up, bytes_down, duration_ms } => {
                (self.subject("close", subject).word("reason", reason.into_str()))
                    .field("bytes_up", bytes_up)
                    .field("bytes_down", bytes_down)
                    .field("duration_ms", duration_ms)
            }
            Event::DenySummary(_)
            | Event::Policy(_)
            | Event::Selftest(_)
            | Event::Sandbox(_)
            | Event::Grant(_)
            | Event::Firewall { .. }
            | Event::Upgrade { .. }
            | Event::Dropped { .. } => self.fields_of(event),
        }
    }

    fn subject(&mut self, event: &'static str, subject: &Subject<'_>) -> &mut Self {
        // The pattern names every field, so that a new one cannot be left out of the log.
        let &Subject {
            via,
            client,
            sandbox,
            profile,
            labels,
            host,
            port,
            transport,
            record_type,
            method,
            path,
            git,
            address,
            follows,
            revision,
        } = subject;
        self.word("event", event).word("via", via.into_str()).socket_address("client", client);
        self.field("sandbox", sandbox).field("profile", profile).optional("labels", labels);
        self.optional("host", host).optional("port", port).optional("transport", transport);
        self.optional("record_type", record_type).optional("method", method).optional("path", path);
        if let Some(git) = git {
            self.fields_of(&git);
        }
        if let Some(address) = address {
            self.address("address", address);
        }
        if let Some(follows) = follows {
            self.plain("follows", follows);
        }
        self.field("revision", revision)
    }

    #[inline]
    fn field(&mut self, name: &'static str, value: &(impl Serialize + ?Sized)) -> &mut Self {
        self.name(name).value(value)
    }

    #[inline]
    fn optional(&mut self, name: &'static str, value: Option<impl Serialize>) -> &mut Self {
        match value {
            Some(value) => self.field(name, &value),
            None => self,
        }
    }

    /// Adds a constant that needs no escaping.
    #[inline]
    fn word(&mut self, name: &'static str, word: &'static str) -> &mut Self {
        self.name(name).raw("\"").raw(word).raw("\"")
    }

    /// Adds a value whose text never needs escaping.
    fn plain(&mut self, name: &'static str, value: impl Display) -> &mut Self {
        let _ = write!(self.name(name).raw("\"").0, "{value}");
        self.raw("\"")
    }

    fn address(&mut self, name: &'static str, address: IpAddr) -> &mut Self {
        match address {
            IpAddr::V4(ip) => self.name(name).raw("\"").octets(ip).raw("\""),
            IpAddr::V6(_) => self.plain(name, address),
        }
    }

    fn socket_address(&mut self, name: &'static str, address: SocketAddr) -> &mut Self {
        let SocketAddr::V4(address) = address else { return self.plain(name, address) };
        self.name(name).raw("\"").octets(*address.ip()).raw(":").value(&address.port()).raw("\"")
    }

    /// Adds the fields of a value that is serialized as an object, which must not be empty.
    fn fields_of(&mut self, value: &impl Serialize) -> &mut Self {
        let start = self.0.len();
        self.value(value);
        debug_assert!(matches!(self.0[start..], [b'{', _, .., b'}']));
        if let [opening @ b'{', .., b'}'] = &mut self.0[start..] {
            *opening = b',';
            self.0.pop();
        }
        self
    }

    /// This is several times faster than the address's `Display`.
    fn octets(&mut self, ip: Ipv4Addr) -> &mut Self {
        let [first, rest @ ..] = ip.octets();
        rest.iter().fold(self.value(&first), |object, octet| object.raw(".").value(octet))
    }

    #[inline]
    fn name(&mut self, name: &'static str) -> &mut Self {
        self.raw(",\"").raw(name).raw("\":")
    }

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self.0, value);
        self
    }

    #[inline]
    fn raw(&mut self, text: &'static str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use serde_json::{Value, json};

    use super::*;
    use crate::model::{CloseReason, Failure, GitOperation, Via};
    use crate::telemetry::{EventId, GitFields, Time};

    /// Returns the event's line, without the fields that every line has.
    fn line_of(event: Event<'_>) -> Value {
        let (mut out, line) = (Vec::new(), LogLine::new(event));
        write(&mut out, &line);
        assert_eq!(out.iter().position(|&byte| byte == b'\n'), Some(out.len() - 1));
        let mut fields: serde_json::Map<_, _> = serde_json::from_slice(&out).unwrap();
        let common = ["v", "time", "id", "instance"].map(|name| fields.remove(name).unwrap());
        assert_eq!(json!(common), json!([1, line.time, line.id, line.instance]));
        fields.into()
    }

    #[test]
    fn any_text_and_any_address_is_read_back_unchanged() {
        let mut random = fastrand::Rng::with_seed(21);
        let alphabet: Vec<_> = "a\"\\{},:\n\r\0\u{1b}\u{7f}é\u{2028}😀".chars().collect();
        for _ in 0..500 {
            let text: String = (0..12).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let ip = match random.bool() {
                true => IpAddr::from(random.u32(..).to_be_bytes()),
                false => IpAddr::from(random.u128(..).to_be_bytes()),
            };
            let (client, follows) = (SocketAddr::new(ip, random.u16(..)), EventId::random());
            let subject = Subject {
                via: Via::Inspect,
                client,
                sandbox: &text,
                profile: &text,
                labels: None,
                host: Some(&ip.into()),
                port: Some(443),
                transport: Some(&text),
                record_type: None,
                method: Some(&text),
                path: Some(&text),
                git: Some(GitFields { operation: GitOperation::Push, updates: Some(&[]) }),
                address: Some(ip),
                follows: Some(follows),
                revision: &text,
            };
            let event = Event::Error { subject, reason: Failure::DnsError, detail: Some(&text) };
            let expected = json!({
                "event": "error", "via": "inspect", "client": client, "sandbox": text,
                "profile": text, "host": ip, "port": 443, "transport": text, "method": text,
                "path": text, "git": "push", "refs": [], "address": ip, "follows": follows,
                "revision": text, "reason": "dns_error", "detail": text,
            });
            assert_eq!(line_of(event), expected);
        }
    }

    #[test]
    fn a_line_has_its_fields_in_a_fixed_order_and_no_spaces() {
        let subject = Subject {
            via: Via::Connect,
            client: ([10, 0, 200, 7], 4000).into(),
            sandbox: "job",
            profile: "build",
            labels: None,
            host: Some(&"a.test".parse().unwrap()),
            port: Some(443),
            transport: None,
            record_type: None,
            method: None,
            path: None,
            git: None,
            address: Some([192, 0, 2, 1].into()),
            follows: None,
            revision: "r",
        };
        let reason = CloseReason::Done;
        let event = Event::Close { subject, reason, bytes_up: 1, bytes_down: 2, duration_ms: 3 };
        let line = LogLine { time: Time(UNIX_EPOCH), instance: "i", ..LogLine::new(event) };
        let mut out = Vec::new();
        write(&mut out, &line);
        let expected = concat!(
            r#"{"v":1,"time":"1970-01-01T00:00:00.000Z","id":"ID","event":"close","via":"connect","#,
            r#""client":"10.0.200.7:4000","sandbox":"job","profile":"build","host":"a.test","#,
            r#""port":443,"address":"192.0.2.1","revision":"r","reason":"done","bytes_up":1,"#,
            r#""bytes_down":2,"duration_ms":3,"instance":"i"}"#,
            "\n",
        );
        assert_eq!(str::from_utf8(&out).unwrap(), expected.replace("ID", &line.id.to_string()));
    }

    #[test]
    fn an_event_that_is_not_about_traffic_has_its_fields_at_the_top_level() {
        let event = Event::Dropped { lines: 3, sandbox: Some("}{"), profile: None };
        assert_eq!(line_of(event), json!({"event": "dropped", "lines": 3, "sandbox": "}{"}));
    }
}
