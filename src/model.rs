//! The words that every other layer speaks. Pure: no sockets, files or clock.

pub mod address;
mod content;
mod duration;
mod host;
mod outcome;
mod request;
mod request_error;
mod target;

pub use address::{Address, Scope};
pub use content::{Content, Protocol};
pub use duration::{parse_duration, parse_interval};
pub use host::{Host, HostError, Name};
pub use outcome::{CloseReason, Decision, Failure, Limit, Reason, Via};
pub use request::RequestLine;
pub use request_error::Flaw;
pub use target::{Target, TargetError, parse_port, split_port};

/// Serialises types as the text that they display.
macro_rules! serialize_as_text {
    ($($type:ty),+) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )+};
}
pub(crate) use serialize_as_text;

/// Declares a closed set of words, each spelled once for logs, metrics and replies alike.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            /// Every word, in order, so that `word as usize` indexes a table built from it.
            #[allow(dead_code, reason = "not every set is enumerated")]
            pub const ALL: [Self; [$($text),+].len()] = [$(Self::$variant),+];

            #[allow(dead_code, reason = "not every set is read back")]
            pub fn from_word(word: &str) -> Option<Self> {
                Self::ALL.into_iter().find(|known| known.as_str() == word)
            }

            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        $crate::model::serialize_as_text!($name);
    };
}
pub(crate) use words;
