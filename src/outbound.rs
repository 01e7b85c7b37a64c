//! The only place that dials. It takes a permit, and never an address.

mod dial;
mod metered;
mod origin;
mod pool;
mod request_body;
mod scoped;
mod stream;
mod tls;
mod upstream_proxy;

pub use dial::dial;
pub use metered::MeteredStream;
pub use origin::{Origin, OriginOptions};
pub use pool::ConnectionPool;
pub use request_body::RequestBody;
pub use scoped::ScopedExecutor;
pub use stream::{RawSocket, Stream};
pub use tls::TlsClient;
pub use upstream_proxy::readdress;
