//! What a sandbox may ask the gate itself, at `http://sandgate.internal`.

use serde::Serialize;

use super::Gate;
use super::context::Attempt;
use super::identity::{Caller, ProfileBinding};
use super::refusal::Refusal;
use super::sandbox::Denial;
use crate::model::{Host, Via};

pub(super) const DESK_HOST: &str = "sandgate.internal";

#[derive(Serialize)]
pub struct Denials {
    sandbox: String,
    profile: String,
    denials: Vec<Denial>,
}

impl Attempt {
    pub fn is_for_desk(&self) -> bool {
        self.target.port == 80
            && matches!(&self.target.host, Host::Name(name) if name.as_str() == DESK_HOST)
            && !self.caller.is_probe()
    }
}

impl Gate {
    /// The caller's own recent denials, the newest first.
    pub async fn denials_of(&self, caller: &Caller, via: Via) -> Result<Denials, Box<Refusal>> {
        self.require_auth(caller, via).await?;
        let binding = ProfileBinding::of(caller, &mut self.watch());
        Ok(Denials {
            sandbox: caller.sandbox.id.to_string(),
            profile: binding.profile_name().to_string(),
            denials: caller.sandbox.denials(),
        })
    }
}
