//! Faults that unit tests switch on, to prove that the self-test notices them.
//!
//! Compiled only under `cfg(test)`: no binary holds it.

use std::cell::Cell;

use crate::model::{Content, Via};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The matcher takes any name below a rule's for a match.
    MatchTooMuch,
    MatchNothing,
    /// One protocol's attempts pass unjudged.
    SkipCheck(Via),
    /// No one looks at what a tunnel carries.
    SkipContent,
    /// No one looks at a request's method or path.
    SkipRequest,
}

thread_local! {
    /// For one thread, so that tests do not disturb each other.
    pub static FAULT: Cell<Option<Fault>> = const { Cell::new(None) };
}

pub fn forced_match() -> Option<bool> {
    match FAULT.get()? {
        Fault::MatchTooMuch => Some(true),
        Fault::MatchNothing => Some(false),
        _ => None,
    }
}

pub fn skips_check(via: Via, content: Option<&Content>) -> bool {
    match FAULT.get() {
        Some(Fault::SkipCheck(broken)) => broken == via,
        Some(Fault::SkipContent) => via != Via::Http && content.is_some(),
        _ => false,
    }
}

pub fn skips_request() -> bool {
    FAULT.get() == Some(Fault::SkipRequest)
}
