//! The proxy moves bytes between callers and upstreams. No rule about limits lives here.
//!
//! ```text
//! caller ─► listen ─► downstream ─► handler ─► forward ─► upstream
//!                     h1 | h2       (gate)     pingora | express
//! ```
//!
//! Each worker thread has its own runtime, connection pools and Pingora proxy.

mod body;
pub mod check;
mod connection;
mod deadline;
mod downstream;
mod forward;
mod handler;
pub mod http1;
mod ledger;
mod listen;
mod live;
mod socket;
mod timer;
mod upstream;
mod validate;
mod worker;

pub use listen::ListenerSettings;
pub(crate) use listen::acme::Issuer;
pub(crate) use listen::proxy_protocol::skip_proxy_header;
pub use listen::sockets::{Listening, Sockets};
pub use listen::tls::Acceptor;
pub use live::{Live, Proxy};
pub use upstream::{Balancer, LastError, ServerHealth};
pub use worker::Workers;
