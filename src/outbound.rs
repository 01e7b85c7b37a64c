//! The only place that dials. It takes a permit, and never an address.

mod dial;
mod metered;
mod origin;
mod pool;
mod scoped;
mod stream;
mod tls;
mod upload;
mod upstream_proxy;

pub use dial::dial;
pub use metered::Metered;
pub use origin::{Manner, Origin};
pub use pool::Pool;
pub use scoped::Scoped;
pub use stream::{Bare, Stream};
pub use tls::Tls;
pub use upload::Upload;
pub use upstream_proxy::readdress;
