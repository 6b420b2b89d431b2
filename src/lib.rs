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

use std::sync::{Mutex, MutexGuard, PoisonError};

/// One request's panic must not close a lock to all the others.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
