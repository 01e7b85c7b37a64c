//! This machine's addresses and the proxy's listeners, which are no part of the internet.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use crate::model::{Address, Scope};

/// Interfaces come and go with sandboxes.
const MAX_AGE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct OwnAddresses {
    listeners: RwLock<Vec<SocketAddr>>,
    interfaces: Mutex<Interfaces>,
}

#[derive(Default)]
struct Interfaces {
    ips: Vec<IpAddr>,
    read_at: Option<Instant>,
}

impl OwnAddresses {
    pub fn add_listener(&self, address: SocketAddr) {
        self.listeners.write().push(address);
    }

    /// Whether an address that looks public is this machine's.
    pub fn holds(&self, address: Address) -> bool {
        address.scope() == Scope::Public && address.forms().any(|ip| self.is_on_interface(ip))
    }

    /// Whether dialling this would come back to the proxy.
    pub fn is_listener(&self, socket: SocketAddr) -> bool {
        let ip = socket.ip();
        self.listeners.read().iter().filter(|own| own.port() == socket.port()).any(|own| {
            // Linux takes the unspecified address for this machine.
            ip.is_unspecified()
                || own.ip().to_canonical() == ip
                || (own.ip().is_unspecified() && (ip.is_loopback() || self.is_on_interface(ip)))
        })
    }

    fn is_on_interface(&self, ip: IpAddr) -> bool {
        let mut interfaces = self.interfaces.lock();
        if interfaces.read_at.is_none_or(|time| time.elapsed() > MAX_AGE) {
            // If they cannot be read just now, the last list is the best there is.
            if let Ok(found) = if_addrs::get_if_addrs() {
                interfaces.ips = found.iter().map(if_addrs::Interface::ip).collect();
            }
            interfaces.read_at = Some(Instant::now());
        }
        interfaces.ips.contains(&ip)
    }
}
