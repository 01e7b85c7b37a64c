//! The origin connections that one client connection keeps between its requests.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::dial;
use super::metered::MeteredStream;
use super::origin::{Origin, OriginOptions};
use crate::authz::{Lease, Permit, Refusal, Route};

const MAX_KEPT: usize = 4;

/// No pool is shared, so no sandbox can be handed another's connection or another's reply.
#[derive(Default)]
pub struct ConnectionPool {
    kept: Mutex<VecDeque<Origin>>,
    /// The connection that a tunnel was opened with, before its first request.
    unused: Mutex<Option<(MeteredStream, Route)>>,
}

impl ConnectionPool {
    pub fn starting_with(stream: MeteredStream, lease: &Lease) -> Self {
        Self { kept: Mutex::default(), unused: Mutex::new(Some((stream, lease.route()))) }
    }

    /// A kept connection to an address that this very permit covers, or else a new one.
    pub async fn check_out(
        &self,
        permit: Permit,
        options: OriginOptions<'_>,
    ) -> Result<(Origin, Lease), Box<Refusal>> {
        while let Some(mut origin) = self.take(&permit, options) {
            if origin.is_ready().await {
                self.keep(origin.share());
                return Ok(origin.resume(permit));
            }
        }
        let unused = self.unused.lock().take();
        let (stream, mut lease) = match unused {
            Some((stream, route)) if permit.covers(route, stream.meter()) && stream.is_quiet() => {
                let meter = stream.meter().clone();
                (stream, permit.resume(route, meter))
            }
            _ => Box::pin(dial(permit)).await?,
        };
        let origin = Box::pin(Origin::over(stream, &lease, options))
            .await
            .map_err(|failure| lease.fail(failure))?;
        self.keep(origin.share());
        Ok((origin, lease))
    }

    /// One that is multiplexed never left.
    pub async fn check_in(&self, mut origin: Origin) {
        if !origin.is_multiplexed() && origin.is_ready().await {
            self.keep(Some(origin));
        }
    }

    pub fn clear(&self) {
        self.kept.lock().clear();
    }

    fn take(&self, permit: &Permit, options: OriginOptions<'_>) -> Option<Origin> {
        let mut kept = self.kept.lock();
        let place = kept.iter().position(|origin| origin.can_serve(permit, options))?;
        kept.remove(place)
    }

    fn keep(&self, origin: Option<Origin>) {
        if let Some(origin) = origin {
            let mut kept = self.kept.lock();
            kept.truncate(MAX_KEPT - 1);
            kept.push_front(origin);
        }
    }
}
