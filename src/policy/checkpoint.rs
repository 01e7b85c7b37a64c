//! The order in which an attempt is judged.
//!
//! The proxy learns the facts one by one and judges at each [`Checkpoint`], so the first denial
//! decides the reason. The gate walks through the checkpoints as the connection progresses. `explain`
//! and the self-test know every fact in advance, and use [`Facts::first_denial`] to predict it.

use strum::VariantArray;

use super::verdict::{Facts, Outcome};
use crate::model::Content;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Checkpoint {
    /// Before any DNS lookup, because a query can itself carry data out.
    Name,
    /// After the lookup, and before the dial.
    Address,
    /// After a tunnel's first bytes are read, and before they are sent to the origin.
    FirstBytes,
    /// Before a request that was decrypted is sent to the origin.
    Request,
}

/// What the client sends first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// It asks for a tunnel, so only the host and port are known.
    Tunnel,
    /// It sends an HTTP request, so everything but the address is known.
    Request,
}

impl Facts<'_> {
    /// Returns only those facts that the proxy has at `checkpoint`.
    pub fn known_at(self, checkpoint: Checkpoint, opening: Opening) -> Self {
        let has_content = opening == Opening::Request || checkpoint >= Checkpoint::FirstBytes;
        // In plain HTTP, the first bytes are the request.
        let is_encrypted =
            opening == Opening::Tunnel && matches!(self.content, Some(Content::Tls(_)));
        let has_request = has_content && (!is_encrypted || checkpoint >= Checkpoint::Request);
        Self {
            target: self.target,
            address: self.address.filter(|_| checkpoint >= Checkpoint::Address),
            content: self.content.filter(|_| has_content),
            request: self.request.filter(|_| has_request),
        }
    }

    /// Returns the first checkpoint at which `judge` denies the attempt, if there is one.
    pub fn first_denial(
        self,
        opening: Opening,
        mut judge: impl FnMut(Self) -> Outcome,
    ) -> Option<Checkpoint> {
        let is_denied =
            |at: &Checkpoint| matches!(judge(self.known_at(*at, opening)), Outcome::Deny(_));
        Checkpoint::VARIANTS.iter().copied().find(is_denied)
    }
}
