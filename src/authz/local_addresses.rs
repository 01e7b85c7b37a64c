//! This machine's own addresses and the proxy's listeners.
//!
//! An allowed name may resolve to one of them. The gate then treats the address as non-public, and
//! never dials one of the proxy's own listeners.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use crate::model::{Address, Scope};

/// The interfaces are read again after this long, because they come and go with sandboxes.
const MAX_AGE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct LocalAddresses {
    listeners: RwLock<Vec<SocketAddr>>,
    interfaces: Mutex<Interfaces>,
}

#[derive(Default)]
struct Interfaces {
    ips: Vec<IpAddr>,
    read_at: Option<Instant>,
}

impl LocalAddresses {
    pub fn add_listener(&self, address: SocketAddr) {
        self.listeners.write().push(address);
    }

    /// Returns whether an address that looks public belongs to this machine.
    pub fn contains(&self, address: Address) -> bool {
        address.scope() == Scope::Public
            && address.with_embedded().any(|ip| self.is_on_interface(ip))
    }

    /// Returns whether dialling `socket` would lead back to the proxy.
    pub fn is_listener(&self, socket: SocketAddr) -> bool {
        let ip = socket.ip();
        self.listeners.read().iter().filter(|own| own.port() == socket.port()).any(|own| {
            // On Linux, connecting to the unspecified address reaches this machine.
            ip.is_unspecified()
                || own.ip().to_canonical() == ip
                || (own.ip().is_unspecified() && (ip.is_loopback() || self.is_on_interface(ip)))
        })
    }

    fn is_on_interface(&self, ip: IpAddr) -> bool {
        let mut interfaces = self.interfaces.lock();
        if interfaces.read_at.is_none_or(|time| time.elapsed() > MAX_AGE) {
            // If the interfaces cannot be read now, the previous list stays in use.
            if let Ok(found) = if_addrs::get_if_addrs() {
                interfaces.ips = found.iter().map(if_addrs::Interface::ip).collect();
            }
            interfaces.read_at = Some(Instant::now());
        }
        interfaces.ips.contains(&ip)
    }
}
