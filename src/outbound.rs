//! Connections to origins. This is the only module that dials, and it takes a permit, never an address.
//!
//! [`dial`] turns a `Permit` into an [`Unscreened`] connection, which cannot be written to. A tunnel
//! gets the writable stream, with its `Lease`, by having the client's first bytes screened. An HTTP
//! request gets an [`Origin`] from a [`ConnectionPool`], which checks the request first.

mod dial;
mod executor;
mod h1;
mod interim;
mod metered;
mod observed;
mod origin;
mod pool;
mod receive_buffer;
mod request_body;
mod socket_meter;
mod stream;
mod tls;
mod upstream_proxy;

pub use dial::{Unscreened, dial};
pub use executor::ScopedExecutor;
pub use metered::MeteredStream;
pub use observed::Observed;
pub use origin::{Origin, OriginOptions};
pub use pool::ConnectionPool;
pub use request_body::RequestBody;
pub use socket_meter::MAX_UNSENT;
pub(crate) use stream::forward_writes;
pub use stream::{RawSocket, Source, Stream};
pub use tls::TlsClient;
pub use upstream_proxy::address_to_proxy;
