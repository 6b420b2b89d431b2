//! A rate-limiting reverse proxy. `docs/architecture.md` shows how the modules fit together.

pub mod admin;
pub mod caller;
pub mod cli;
pub mod clock;
pub mod config;
pub mod counter;
pub mod explain;
pub mod gate;
pub mod identity;
pub mod matching;
pub mod mcp;
pub mod message;
pub mod observe;
pub mod proxy;
pub mod replay;
pub mod reply;
pub mod server;
pub mod state;
pub mod store;
