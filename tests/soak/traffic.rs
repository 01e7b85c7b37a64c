//! The traffic of the `churn` test. All of it runs inside the sandbox's namespace.

use std::io::{BufReader, Read, Write};
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::RecordType;

use crate::fixture::{FORBIDDEN, Fixture};
use crate::support::tls::{self, ACCESS_DENIED, hello};
use crate::support::{Client, TIMEOUT, assert_contains};

/// Clients pause between attempts, so that the reloads get their share of a small machine.
const PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
enum Protocol {
    Connect,
    Socks5,
    Transparent,
}

/// Makes one attempt after another, each of which must end as the policy says.
pub fn mixed(fixture: &Fixture, seed: u64, is_on: impl Fn() -> bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    while is_on() {
        let protocol =
            random.choice([Protocol::Connect, Protocol::Socks5, Protocol::Transparent]).unwrap();
        let attempt = Attempt { fixture, protocol, tag: random.u64(..) };
        if let Some(count) = random.choice(KINDS).unwrap()(&attempt) {
            count.fetch_add(1, SeqCst);
        }
        sleep(PAUSE);
    }
}

/// Uses a tunnel and a keep-alive connection, which must both survive every reload.
pub fn steady(fixture: &Fixture, is_on: impl Fn() -> bool) {
    let (mut tunnel, mut kept) = (proxy().tunnel(&fixture.echo.target()), proxy());
    while is_on() {
        tunnel.assert_echoes();
        fetch(&mut kept, &format!("http://{}", fixture.web.target()), "/steady");
        fixture.allowed.fetch_add(1, SeqCst);
        sleep(PAUSE);
    }
}

/// Asks for names that each need a lookup. An outage may make them fail, but never be denied.
pub fn new_names(fixture: &Fixture, half: u64, is_on: impl Fn() -> bool) {
    for number in (0..).take_while(|_| is_on()) {
        let url = format!("http://{half}-{number}.new.test:{}/", fixture.web.port);
        let response = proxy().send(get(&url)).response();
        if response.status == 200 {
            fixture.allowed.fetch_add(1, SeqCst);
        } else {
            response.assert_refused(504, "dns_timeout");
            fixture.unresolved.fetch_add(1, SeqCst);
        }
        sleep(4 * PAUSE);
    }
}

struct Attempt<'w> {
    fixture: &'w Fixture,
    protocol: Protocol,
    /// This makes each request and each forbidden name unique.
    tag: u64,
}

/// A kind of attempt. It returns the count that it adds to.
type Kind = for<'w> fn(&Attempt<'w>) -> Option<&'w AtomicUsize>;

const KINDS: [Kind; 12] = [
    |attempt| {
        let origin = format!("http://{}", attempt.fixture.web.target());
        fetch(&mut proxy(), &origin, &attempt.path());
        Some(&attempt.fixture.allowed)
    },
    |attempt| {
        fetch(&mut attempt.open(attempt.fixture.web.port), "", &attempt.path());
        Some(&attempt.fixture.allowed)
    },
    |attempt| {
        fetch(&mut attempt.inspected(), "", &format!("/open?{}", attempt.tag));
        Some(&attempt.fixture.allowed)
    },
    |attempt| {
        let url = format!("http://{}:{}/", attempt.forbidden_name(), attempt.fixture.web.port);
        proxy().send(get(&url)).response().assert_refused(403, "not_listed");
        Some(&attempt.fixture.denied)
    },
    |attempt| {
        assert!(attempt.try_open(&attempt.forbidden_name(), attempt.fixture.web.port).is_none());
        Some(&attempt.fixture.denied)
    },
    |attempt| {
        let hello = hello(Some(&attempt.forbidden_name()));
        assert_eq!(
            attempt.open(attempt.fixture.unreachable.port).send(hello).read_rest(),
            ACCESS_DENIED
        );
        Some(&attempt.fixture.denied)
    },
    |attempt| {
        let request = get("/").replace("good.test", &attempt.forbidden_name());
        attempt
            .open(attempt.fixture.web.port)
            .send(request)
            .response()
            .assert_refused(403, "host_mismatch");
        Some(&attempt.fixture.denied)
    },
    |attempt| {
        let request = get(&format!("/{FORBIDDEN}"));
        attempt.inspected().send(request).response().assert_refused(403, "path_not_allowed");
        Some(&attempt.fixture.denied)
    },
    |attempt| {
        let mut tunnel = attempt.open(attempt.fixture.echo.port);
        tunnel.assert_echoes();
        tunnel.send([b'x'; 32 * 1024]);
        tunnel.reset();
        Some(&attempt.fixture.reset)
    },
    |attempt| {
        assert_eq!(attempt.open(attempt.fixture.echo.port).send("reset\n").read_rest(), b"");
        Some(&attempt.fixture.reset)
    },
    |attempt| {
        let mut client = proxy();
        client.send(get(&format!("http://{}/", attempt.fixture.web.target())));
        client.reset();
        Some(&attempt.fixture.reset)
    },
    // A reload may open this host, close it, or cut the request short.
    |attempt| {
        let url = format!("http://flicker.test:{}/", attempt.fixture.web.port);
        let mut client = proxy();
        match client
            .send(get(&url).replace("\r\n\r\n", "\r\nConnection: close\r\n\r\n"))
            .read_rest()
            .get(9..12)
        {
            Some(b"200") => Some(&attempt.fixture.allowed),
            Some(b"403") => Some(&attempt.fixture.denied),
            Some(other) => panic!("status {}", other.escape_ascii()),
            None => None,
        }
    },
];

impl Attempt<'_> {
    fn path(&self) -> String {
        format!("/{}", self.tag)
    }

    fn forbidden_name(&self) -> String {
        format!("{FORBIDDEN}-{}.test", self.tag)
    }

    fn inspected(&self) -> Client<tls::ClientStream> {
        let (roots, port) = (self.fixture.proxy.path("ca/ca.pem"), self.fixture.inspected.port);
        Client(BufReader::new(tls::client(&roots, self.open(port), "good.test")))
    }

    fn open(&self, port: u16) -> Client {
        self.try_open("good.test", port).unwrap()
    }

    /// Returns `None` if the tunnel is denied.
    fn try_open(&self, host: &str, port: u16) -> Option<Client> {
        if let Protocol::Transparent = self.protocol {
            return Some(Client::over(
                TcpStream::connect((look_up_at(("127.0.0.1", 53), host)?, port)).unwrap(),
            ));
        }
        let mut client = proxy();
        let (code, [open, denied]) = if let Protocol::Socks5 = self.protocol {
            assert_eq!(client.send([5, 1, 0]).read_exactly(2), [5, 0]);
            let request = [&[5, 1, 0, 3, host.len() as u8], host.as_bytes(), &port.to_be_bytes()];
            (client.send(request.concat()).read_exactly(10)[1].into(), [0, 2])
        } else {
            (client.connect(&format!("{host}:{port}")).status, [200, 403])
        };
        assert!(code == open || code == denied, "{host}:{port} got {code}");
        (code == open).then_some(client)
    }
}

fn proxy() -> Client {
    Client::to(([127, 0, 0, 1], 3128).into())
}

fn get(url: &str) -> String {
    format!("GET {url} HTTP/1.1\r\nHost: good.test\r\n\r\n")
}

/// The origin mirrors the request, so another client's response would show.
fn fetch(client: &mut Client<impl Read + Write>, origin: &str, path: &str) {
    let response = client.send(get(&format!("{origin}{path}"))).response();
    assert_eq!(response.status, 200, "{}", response.head);
    assert_contains(&response.body, &format!("GET {path} "));
}

pub fn dns_query(host: &str) -> Vec<u8> {
    let mut query = Message::query();
    query.add_query(Query::query(format!("{host}.").parse().unwrap(), RecordType::A));
    query.to_vec().unwrap()
}

/// Sends one query, and panics if it gets no answer. Returns `None` if the name is refused.
pub fn look_up_at(name_server: (&str, u16), host: &str) -> Option<IpAddr> {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.send_to(&dns_query(host), name_server).unwrap();
    let mut packet = [0; 512];
    let length = socket.recv(&mut packet).unwrap();
    Message::from_vec(&packet[..length]).unwrap().answers.first()?.data.ip_addr()
}
