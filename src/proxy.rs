//! Moves a client's traffic, once a listener has turned it into an attempt.
//!
//! A CONNECT, SOCKS5 or transparent connection starts in `tunnel`. `sniff` reads its first bytes, and
//! it then goes to `relay`, or to `inspect` if its requests must be judged one by one.
//!
//! Every HTTP request, plain or inspected, is read by `h1` or `h2` and sent to the origin by `forward`.
//! `git` first reads the refs of a push, and `responses` writes refusals.

mod batched_writes;
mod client;
mod client_socket;
mod client_watch;
mod close;
mod context;
mod forward;
mod git;
mod h1;
mod h2;
mod http_connection;
mod inject;
mod inspect;
mod raw_paths;
mod relay;
mod request_body;
mod response_body;
mod responses;
mod rewind_io;
mod signed_body;
mod sniff;
mod splice;
mod tunnel;

pub use client_socket::ClientSocket;
pub use close::linger;
pub use context::{ProxyContext, UnmetRequirement};
pub use h1::{ClientEvent, HEAD_TIMEOUT};
pub use http_connection::{CloseAction, HttpConnection};
pub use responses::{refuse, refuse_immediately, refuse_transparent};
pub use splice::PipePool;
pub use tunnel::{Screened, Tunnel};
