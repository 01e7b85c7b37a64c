//! What the sandbox does. All of it runs inside the namespace.

use std::io::{BufReader, Read, Write};
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::RecordType;

use crate::support::tls::{self, ACCESS_DENIED, hello};
use crate::support::{Client, TIMEOUT, assert_contains};
use crate::world::{FORBIDDEN, World};

/// Leaves the reloads their share of a small machine.
const PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
enum Way {
    Connect,
    Socks5,
    Transparent,
}

/// One attempt after another, each of which must end as the policy says.
pub fn mixed(world: &World, seed: u64, is_on: impl Fn() -> bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    while is_on() {
        let way = random.choice([Way::Connect, Way::Socks5, Way::Transparent]).unwrap();
        let visit = Visit { world, way, tag: random.u64(..) };
        if let Some(tally) = random.choice(KINDS).unwrap()(&visit) {
            tally.fetch_add(1, SeqCst);
        }
        sleep(PAUSE);
    }
}

/// A tunnel and a kept connection that must outlive every reload.
pub fn steady(world: &World, is_on: impl Fn() -> bool) {
    let (mut tunnel, mut kept) = (proxy().tunnel(&world.echo.target()), proxy());
    while is_on() {
        tunnel.assert_echoes();
        fetch(&mut kept, &format!("http://{}", world.web.target()), "/steady");
        world.allowed.fetch_add(1, SeqCst);
        sleep(PAUSE);
    }
}

/// Names that each need the resolver, which an outage may fail but never deny.
pub fn new_names(world: &World, half: u64, is_on: impl Fn() -> bool) {
    for number in (0..).take_while(|_| is_on()) {
        let url = format!("http://{half}-{number}.new.test:{}/", world.web.port);
        let reply = proxy().send(get(&url)).response();
        if reply.status == 200 {
            world.allowed.fetch_add(1, SeqCst);
        } else {
            reply.assert_refused(504, "dns_timeout");
            world.unresolved.fetch_add(1, SeqCst);
        }
        sleep(4 * PAUSE);
    }
}

struct Visit<'w> {
    world: &'w World,
    way: Way,
    /// Makes each request and each forbidden name unlike any other.
    tag: u64,
}

/// Each returns the count that it adds to.
type Kind = for<'w> fn(&Visit<'w>) -> Option<&'w AtomicUsize>;

const KINDS: [Kind; 12] = [
    |visit| {
        let origin = format!("http://{}", visit.world.web.target());
        fetch(&mut proxy(), &origin, &visit.path());
        Some(&visit.world.allowed)
    },
    |visit| {
        fetch(&mut visit.open(visit.world.web.port), "", &visit.path());
        Some(&visit.world.allowed)
    },
    |visit| {
        fetch(&mut visit.inspected(), "", &format!("/open?{}", visit.tag));
        Some(&visit.world.allowed)
    },
    |visit| {
        let url = format!("http://{}:{}/", visit.forbidden_name(), visit.world.web.port);
        proxy().send(get(&url)).response().assert_refused(403, "not_listed");
        Some(&visit.world.denied)
    },
    |visit| {
        assert!(visit.try_open(&visit.forbidden_name(), visit.world.web.port).is_none());
        Some(&visit.world.denied)
    },
    |visit| {
        let hello = hello(Some(&visit.forbidden_name()));
        assert_eq!(visit.open(visit.world.vault.port).send(hello).read_rest(), ACCESS_DENIED);
        Some(&visit.world.denied)
    },
    |visit| {
        let request = get("/").replace("good.test", &visit.forbidden_name());
        visit
            .open(visit.world.web.port)
            .send(request)
            .response()
            .assert_refused(403, "host_mismatch");
        Some(&visit.world.denied)
    },
    |visit| {
        let request = get(&format!("/{FORBIDDEN}"));
        visit.inspected().send(request).response().assert_refused(403, "path_not_allowed");
        Some(&visit.world.denied)
    },
    |visit| {
        let mut tunnel = visit.open(visit.world.echo.port);
        tunnel.assert_echoes();
        tunnel.send([b'x'; 32 * 1024]);
        tunnel.reset();
        Some(&visit.world.reset)
    },
    |visit| {
        assert_eq!(visit.open(visit.world.echo.port).send("reset\n").read_rest(), b"");
        Some(&visit.world.reset)
    },
    |visit| {
        let mut client = proxy();
        client.send(get(&format!("http://{}/", visit.world.web.target())));
        client.reset();
        Some(&visit.world.reset)
    },
    // A reload may open this host, close it, or cut the request short.
    |visit| {
        let url = format!("http://flicker.test:{}/", visit.world.web.port);
        let mut client = proxy();
        match client
            .send(get(&url).replace("\r\n\r\n", "\r\nConnection: close\r\n\r\n"))
            .read_rest()
            .get(9..12)
        {
            Some(b"200") => Some(&visit.world.allowed),
            Some(b"403") => Some(&visit.world.denied),
            Some(other) => panic!("status {}", other.escape_ascii()),
            None => None,
        }
    },
];

impl Visit<'_> {
    fn path(&self) -> String {
        format!("/{}", self.tag)
    }

    fn forbidden_name(&self) -> String {
        format!("{FORBIDDEN}-{}.test", self.tag)
    }

    fn inspected(&self) -> Client<tls::ClientStream> {
        let (roots, port) = (self.world.proxy.path("ca/ca.pem"), self.world.inspected.port);
        Client(BufReader::new(tls::client(&roots, self.open(port), "good.test")))
    }

    fn open(&self, port: u16) -> Client {
        self.try_open("good.test", port).unwrap()
    }

    /// None if it is denied.
    fn try_open(&self, host: &str, port: u16) -> Option<Client> {
        if let Way::Transparent = self.way {
            return Some(Client::over(TcpStream::connect((look_up(host)?, port)).unwrap()));
        }
        let mut client = proxy();
        let (code, [open, denied]) = if let Way::Socks5 = self.way {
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

/// The origin mirrors the request, so another client's reply would show.
fn fetch(client: &mut Client<impl Read + Write>, origin: &str, path: &str) {
    let reply = client.send(get(&format!("{origin}{path}"))).response();
    assert_eq!(reply.status, 200, "{}", reply.head);
    assert_contains(&reply.body, &format!("GET {path} "));
}

fn look_up(host: &str) -> Option<IpAddr> {
    let mut query = Message::query();
    query.add_query(Query::query(format!("{host}.").parse().unwrap(), RecordType::A));
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.send_to(&query.to_vec().unwrap(), "127.0.0.1:53").unwrap();
    let mut packet = [0; 512];
    let length = socket.recv(&mut packet).unwrap();
    Message::from_vec(&packet[..length]).unwrap().answers.first()?.data.ip_addr()
}
