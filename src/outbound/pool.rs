//! The origin connections that one client connection keeps open between its requests.
//!
//! No pool is shared between clients, so a sandbox can never get another's connection or response.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::dial::{Unscreened, dial};
use super::metered::MeteredStream;
use super::origin::{Origin, OriginOptions};
use crate::authz::{ConnectionKey, Lease, Permit, Refusal};

const MAX_IDLE_CONNECTIONS: usize = 4;
/// A spare connection, which is one beyond that number, is closed once it has been idle for this long.
const SPARE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ConnectionPool {
    /// Each connection with the time of its last use. The most recently used comes first.
    idle: Mutex<VecDeque<(Origin, Instant)>>,
    max_spares: usize,
    has_spares: Notify,
    /// The connection that a tunnel was opened with, until its first request.
    unused: Mutex<Option<(MeteredStream, ConnectionKey)>>,
}

impl ConnectionPool {
    /// Creates the pool for a tunnel that carries HTTP, and returns it with the tunnel's lease.
    /// The tunnel's connection can only be written to by a request that has a permit of its own.
    pub fn for_tunnel(Unscreened { stream, lease }: Unscreened) -> (Self, Lease) {
        let unused = Mutex::new(Some((stream, lease.connection_key())));
        (Self { unused, ..Self::default() }, lease)
    }

    /// Keeps a connection for each of this many concurrent requests, which is what an HTTP/2 client
    /// needs from an HTTP/1.1 origin. The owner must then poll `close_unused_spares`.
    pub fn with_room_for(self, requests: usize) -> Self {
        Self { max_spares: requests.saturating_sub(MAX_IDLE_CONNECTIONS), ..self }
    }

    /// Closes spare connections that are no longer used, because each counts against the sandbox's limit.
    pub async fn close_unused_spares(&self) -> Infallible {
        loop {
            let oldest =
                self.idle.lock().iter().skip(MAX_IDLE_CONNECTIONS).next_back().map(|it| it.1);
            match oldest {
                Some(last_used) => sleep_until(last_used + SPARE_TIMEOUT).await,
                None => self.has_spares.notified().await,
            }
            let mut idle = self.idle.lock();
            let recent = idle.partition_point(|(_, last_used)| last_used.elapsed() < SPARE_TIMEOUT);
            idle.truncate(recent.max(MAX_IDLE_CONNECTIONS));
        }
    }

    /// Returns a connection that `permit` covers, and logs the request as allowed.
    ///
    /// Connecting takes time, so the request is first judged again by the latest snapshot.
    pub async fn check_out(
        &self,
        permit: Permit,
        options: OriginOptions<'_>,
    ) -> Result<(Origin, Lease), Box<Refusal>> {
        let (origin, mut lease) = match self.take_ready(&permit, options).await {
            Some(origin) => origin.reuse(permit)?,
            None => Box::pin(self.connect(permit, options)).await?,
        };
        self.keep_shared(&origin);
        lease.confirm()?;
        Ok((origin, lease))
    }

    /// Returns a new connection, for a request that has to be sent again.
    pub async fn reconnect(
        &self,
        lease: &mut Lease,
        options: OriginOptions<'_>,
    ) -> Result<Origin, Box<Refusal>> {
        let origin = Origin::reconnect(lease, options).await?;
        self.keep_shared(&origin);
        Ok(origin)
    }

    pub async fn check_in(&self, mut origin: Origin, lease: &Lease) {
        if !origin.is_http2() && origin.is_ready().await {
            self.keep(origin, if lease.has_room_for_spares() { self.max_spares } else { 0 });
        }
    }

    pub fn clear(&self) {
        self.idle.lock().clear();
    }

    async fn connect(
        &self,
        permit: Permit,
        options: OriginOptions<'_>,
    ) -> Result<(Origin, Lease), Box<Refusal>> {
        let unused = self.unused.lock().take();
        let Unscreened { stream, mut lease } = match unused {
            Some((stream, key)) if permit.covers(&key) && stream.is_idle() => {
                Unscreened { stream, lease: permit.reuse(&key)? }
            }
            _ => dial(permit).await?,
        };
        match Origin::handshake(stream, &lease, options).await {
            Ok(origin) => Ok((origin, lease)),
            Err(failure) => Err(lease.fail(failure)),
        }
    }

    async fn take_ready(&self, permit: &Permit, options: OriginOptions<'_>) -> Option<Origin> {
        loop {
            let mut origin = self.take(permit, options)?;
            if origin.is_ready().await {
                return Some(origin);
            }
        }
    }

    fn take(&self, permit: &Permit, options: OriginOptions<'_>) -> Option<Origin> {
        let mut idle = self.idle.lock();
        let index = idle.iter().position(|(origin, _)| origin.can_serve(permit, options))?;
        idle.remove(index).map(|(origin, _)| origin)
    }

    /// An HTTP/2 connection stays in the pool while it is in use.
    fn keep_shared(&self, origin: &Origin) {
        if let Some(handle) = origin.share() {
            self.keep(handle, 0);
        }
    }

    fn keep(&self, origin: Origin, max_spares: usize) {
        let mut idle = self.idle.lock();
        idle.truncate(MAX_IDLE_CONNECTIONS + max_spares - 1);
        idle.push_front((origin, Instant::now()));
        if idle.len() == MAX_IDLE_CONNECTIONS + 1 {
            self.has_spares.notify_one();
        }
    }
}
