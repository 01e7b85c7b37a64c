//! Accounts the admin listener's connections to their source, so that no client can keep others out.
//!
//! Anyone who can reach the listener can open connections. When there are too many, the source that
//! has the most loses its oldest. A connection that has sent the admin token is counted separately,
//! and is never closed to make room.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, JoinSet};

/// This applies to the connections with the token, and separately to those without it.
const MAX_CONNECTIONS: usize = 256;
/// This is below the number of spare descriptors, so that one is left for the next connection.
const MAX_WITHOUT_FREE_DESCRIPTORS: usize = 3;

pub struct Connections {
    max_anonymous: usize,
    /// The oldest connection comes first.
    open: Vec<Open>,
    tasks: JoinSet<()>,
}

/// Each request carries this handle on its connection.
#[derive(Clone, Default)]
pub struct Connection {
    is_authenticated: Arc<AtomicBool>,
}

struct Open {
    source: IpAddr,
    connection: Connection,
    task: AbortHandle,
}

impl Connection {
    pub fn set_authenticated(&self) {
        self.is_authenticated.store(true, Relaxed);
    }
}

impl Open {
    fn is_anonymous(&self) -> bool {
        !self.connection.is_authenticated.load(Relaxed)
    }
}

impl Connections {
    pub fn new() -> Self {
        // An eighth of the descriptors is not given to traffic, and the self-test needs half of that.
        let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
        let max_anonymous = (limit.unwrap_or(usize::MAX) / 16).clamp(8, MAX_CONNECTIONS);
        Self { max_anonymous, open: Vec::new(), tasks: JoinSet::new() }
    }

    /// Returns false if the holders of the token have so many connections that the next must wait.
    pub fn has_room(&self) -> bool {
        self.open.iter().filter(|open| !open.is_anonymous()).count() < MAX_CONNECTIONS
    }

    /// Closes connections until there is room for one that has just been accepted.
    pub async fn make_room(&mut self, accepted: &TcpStream) {
        let has_free_descriptor = accepted.as_fd().try_clone_to_owned().is_ok();
        let max =
            if has_free_descriptor { self.max_anonymous } else { MAX_WITHOUT_FREE_DESCRIPTORS };
        while self.anonymous().count() >= max {
            let mut counts = HashMap::<_, usize>::new();
            for open in self.anonymous() {
                *counts.entry(open.source).or_default() += 1;
            }
            // Of equal elements, `max_by_key` returns the last, which is the oldest here.
            if let Some(open) = self.anonymous().rev().max_by_key(|open| counts.get(&open.source)) {
                open.task.abort();
            }
            self.next_closed().await;
        }
    }

    pub fn spawn(
        &mut self,
        peer: IpAddr,
        connection: Connection,
        serve: impl Future<Output = ()> + Send + 'static,
    ) {
        self.open.push(Open { source: source_of(peer), connection, task: self.tasks.spawn(serve) });
    }

    /// Waits for a connection to close. If none is open, this never returns.
    pub async fn next_closed(&mut self) {
        let closed = match self.tasks.join_next_with_id().await {
            Some(Ok((id, ()))) => id,
            Some(Err(error)) => error.id(),
            None => std::future::pending().await,
        };
        self.open.retain(|open| open.task.id() != closed);
    }

    fn anonymous(&self) -> impl DoubleEndedIterator<Item = &Open> {
        self.open.iter().filter(|open| open.is_anonymous())
    }
}

/// One IPv6 host can use any address in its /64, so that counts as one source.
fn source_of(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & (u128::MAX << 64)).into(),
        ipv4 => ipv4,
    }
}
