//! The express forwarder's upstream connections. Each thread has its own pool, so there is no lock.

use crate::clock::MonoTime;
use crate::proxy::socket::Socket;
use crate::proxy::upstream::{Balancer, ServerAddress};
use indexmap::IndexMap;
use rapidhash::fast::RandomState;
use std::cell::RefCell;

const MAX_IDLE_FOR_ONE_SERVER: usize = 1024;

struct Idle {
    socket: Socket,
    expires: MonoTime,
}

impl Idle {
    fn is_usable(&self, now: MonoTime) -> bool {
        now < self.expires && self.socket.is_silent()
    }
}

#[derive(Default)]
struct Pool {
    /// The idle connections by their server, and by how it was verified. The newest is last.
    by_server: IndexMap<(ServerAddress, u64), Vec<Idle>, RandomState>,
    /// The position of the server that was used last. The next request is likely to use it too.
    latest: usize,
    /// How many more idle connections it may keep.
    room: usize,
}

impl Pool {
    #[inline(always)]
    fn position_of(&mut self, upstream: &Balancer, server: &ServerAddress) -> usize {
        let latest = self.by_server.get_index(self.latest);
        if latest.is_none_or(|(key, _)| key.0 != *server || key.1 != upstream.security) {
            let entry = self.by_server.entry((server.clone(), upstream.security));
            self.latest = entry.index();
            entry.or_default();
        }
        self.latest
    }
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

/// Lets this thread keep up to `max_idle` connections, to all servers together.
pub fn prepare_thread(max_idle: usize) {
    POOL.with_borrow_mut(|pool| pool.room = max_idle);
}

/// The newest idle connection to that server.
pub fn take(upstream: &Balancer, server: &ServerAddress, now: MonoTime) -> Option<Socket> {
    POOL.with_borrow_mut(|pool| {
        let position = pool.position_of(upstream, server);
        loop {
            let idle = pool.by_server[position].pop()?;
            pool.room += 1;
            if idle.is_usable(now) {
                return Some(idle.socket);
            }
        }
    })
}

/// Keeps a connection for the next request, until `expires`.
pub fn put(upstream: &Balancer, server: &ServerAddress, socket: Socket, expires: MonoTime) {
    POOL.with_borrow_mut(|pool| {
        let position = pool.position_of(upstream, server);
        let connections = &mut pool.by_server[position];
        if connections.len() < MAX_IDLE_FOR_ONE_SERVER && pool.room > 0 {
            pool.room -= 1;
            connections.push(Idle { socket, expires });
        }
    });
}

/// Closes this thread's idle connections that can no longer be used.
pub fn close_expired_connections(now: MonoTime) {
    POOL.with_borrow_mut(|pool| {
        for connections in pool.by_server.values_mut() {
            let closed = connections.extract_if(.., |idle| !idle.is_usable(now));
            pool.room += closed.count();
        }
        pool.by_server
            .retain(|_, connections| !connections.is_empty());
    });
}
