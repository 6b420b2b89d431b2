//! A rate-limiting reverse proxy. `docs/architecture.md` shows how the modules fit together.

// `clippy.toml` lists what the product may not call. Tests may.
#![deny(clippy::disallowed_methods)]
#![warn(missing_docs)]

#[cfg(panic = "abort")]
compile_error!("one request's panic must not end the process, so panics must unwind");

pub mod address;
mod address_map;
mod admin;
mod billing;
pub mod caller;
pub mod cli;
pub mod clock;
pub mod config;
pub mod counter;
mod explain;
mod fetch;
pub mod gate;
mod identity;
pub mod index;
pub mod llm;
pub mod matching;
pub mod mcp;
pub mod message;
mod observe;
pub mod policy_tests;
pub mod proxy;
pub mod replay;
pub mod reply;
mod server;
mod sources;
pub mod state;
mod store;
mod trust;
mod words;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex even if it is poisoned, so that one request's panic does not fail all later ones.
#[expect(clippy::disallowed_methods, reason = "the other code calls this")]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
