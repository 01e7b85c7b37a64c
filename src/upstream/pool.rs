//! The origin connections that one client connection keeps between its requests.

use std::collections::VecDeque;

use super::{Origin, Tls, dial};
use crate::gate::{Lease, Permit, Refusal};

const MAX_KEPT: usize = 4;

/// No pool is shared, so no sandbox can be handed another's connection or another's reply.
#[derive(Default)]
pub struct Pool(VecDeque<Origin>);

impl Pool {
    /// A kept connection to an address that this very permit covers, or else a new one.
    pub async fn check_out(
        &mut self,
        permit: Permit,
        tls: Option<&Tls>,
    ) -> Result<(Origin, Lease), Box<Refusal>> {
        let place = self.0.iter().position(|origin| origin.can_serve(&permit, tls.is_some()));
        if let Some(mut origin) = place.and_then(|place| self.0.remove(place))
            && origin.is_ready().await
        {
            return Ok(origin.resume(permit));
        }
        let (stream, mut lease) = Box::pin(dial(permit)).await?;
        match Origin::over(stream, &lease, tls).await {
            Ok(origin) => Ok((origin, lease)),
            Err(failure) => Err(lease.fail(failure)),
        }
    }

    pub async fn check_in(&mut self, mut origin: Origin) {
        if origin.is_ready().await {
            self.0.truncate(MAX_KEPT - 1);
            self.0.push_front(origin);
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
