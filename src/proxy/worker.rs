//! The worker threads. Each has its own runtime, and they share no connection, pool or buffer.

use super::connection::Accepted;
use super::handler::GateHandler;
use super::listen::sockets::{ListenerSocket, Listening};
use super::live::Proxy;
use super::{deadline, forward, socket, timer};
use crate::clock::Clock;
use crate::index::ListenerIndex;
use crate::observe::claim_stripe;
use crossbeam_utils::CachePadded;
use crossbeam_utils::sync::WaitGroup;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;

/// A new connection wakes every thread that accepts, so only a few do. They share out what they take.
const ACCEPTING_THREADS: usize = 2;
/// How many tasks may run before the sockets are polled again. With tokio's default of 61, the
/// responses to a round of HTTP/2 streams leave in three times as many packets.
const TASKS_BETWEEN_POLLS: u32 = 256;
/// After this many new connections the other tasks run. Those that were evicted can then close.
const ACCEPTS_IN_A_ROW: u32 = 16;
const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);
/// A thread gives its unused memory back to the system once in this many intervals.
const UPKEEPS_PER_TRIM: u32 = 4;

/// The threads that serve callers.
pub struct Workers {
    threads: Vec<Thread>,
    /// It becomes true when tidegate stops accepting.
    is_stopping: watch::Sender<bool>,
}

struct Thread {
    runtime: Handle,
    connections: CachePadded<AtomicUsize>,
}

/// Counts a connection against its thread until it is dropped, even if serving it panics.
struct ConnectionCount(&'static AtomicUsize);

impl ConnectionCount {
    fn new(thread: &'static Thread) -> Self {
        thread.connections.fetch_add(1, Relaxed);
        Self(&thread.connections)
    }
}

impl Drop for ConnectionCount {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// A new connection's socket, on its way to the thread that will serve it.
enum NewStream {
    /// It stays with the runtime that accepted it.
    Registered(TcpStream),
    /// It has left that runtime, and must be registered with the next.
    Moved(io::Result<std::net::TcpStream>),
}

impl NewStream {
    fn register(self) -> io::Result<TcpStream> {
        match self {
            Self::Registered(stream) => Ok(stream),
            Self::Moved(stream) => TcpStream::from_std(stream?),
        }
    }
}

impl Workers {
    /// Starts that many threads, and waits until they are ready. They run until the process ends.
    pub fn start(count: usize) -> io::Result<&'static Self> {
        let all_ready = WaitGroup::new();
        let threads = (0..count).map(|index| Thread::start(index, count, all_ready.clone()));
        let threads = threads.collect::<io::Result<_>>()?;
        all_ready.wait();
        Ok(Box::leak(Box::new(Self {
            threads,
            is_stopping: watch::Sender::new(false),
        })))
    }

    /// Each thread's runtime, for tasks that must run on all of them.
    pub fn runtimes(&self) -> Vec<Handle> {
        self.threads
            .iter()
            .map(|thread| thread.runtime.clone())
            .collect()
    }

    /// Starts accepting. `listeners` are in the order of the file.
    pub fn serve(
        &'static self,
        proxy: &'static Proxy,
        listeners: Vec<Listening>,
    ) -> io::Result<()> {
        for thread in &self.threads {
            thread.runtime.spawn(run_upkeep(proxy));
        }
        for thread in self.threads.iter().take(ACCEPTING_THREADS) {
            let _in_runtime = thread.runtime.enter();
            for (position, listener) in listeners.iter().enumerate() {
                let socket = listener.open()?;
                let mut is_stopping = self.is_stopping.subscribe();
                thread.runtime.spawn(async move {
                    tokio::select! {
                        () = self.accept(proxy, &socket, ListenerIndex::new(position), thread) => {}
                        _ = is_stopping.wait_for(|&is_stopping| is_stopping) => {}
                    }
                });
            }
        }
        Ok(())
    }

    /// Stops accepting, and has each connection close after its request.
    pub fn drain(&self) {
        self.is_stopping.send_replace(true);
        self.run_on_each(deadline::start_draining);
    }

    /// Ends every request that is still open.
    pub fn abort(&self) {
        self.run_on_each(deadline::abort_all);
    }

    /// Closes the open streams of callers who are now blocked.
    pub fn enforce_blocks(&self) {
        self.run_on_each(deadline::wake_all);
    }

    fn run_on_each(&self, work: fn()) {
        for thread in &self.threads {
            thread.runtime.spawn(async move { work() });
        }
    }

    async fn accept(
        &'static self,
        proxy: &'static Proxy,
        socket: &ListenerSocket,
        listener: ListenerIndex,
        own: &'static Thread,
    ) {
        for turn in (0..ACCEPTS_IN_A_ROW).cycle() {
            if turn == 0 {
                tokio::task::yield_now().await;
            }
            let (stream, peer) = socket.accept().await;
            let Ok(accepted) = Accepted::new(proxy, listener, peer) else {
                continue;
            };
            let (thread, stream) = match self.clearly_less_busy_than(own) {
                Some(other) => (other, NewStream::Moved(stream.into_std())),
                None => (own, NewStream::Registered(stream)),
            };
            let count = ConnectionCount::new(thread);
            let eviction = accepted.eviction();
            // Boxed, so that the task does not keep room for it once the connection is open.
            let opening =
                Box::pin(async move { accepted.open(stream.register().ok()?, proxy).await });
            let serving = async move {
                let _count = count;
                if let Some(connection) = &mut opening.await {
                    connection.serve(GateHandler(proxy)).await;
                }
            };
            thread.runtime.spawn(eviction.cut_short(serving));
        }
    }

    /// Handing a connection over costs a wake-up, so a difference of one is not worth it.
    fn clearly_less_busy_than(&self, own: &Thread) -> Option<&Thread> {
        let load = |thread: &Thread| thread.connections.load(Relaxed);
        let least_busy = self.threads.iter().min_by_key(|thread| load(thread))?;
        (load(least_busy) + 1 < load(own)).then_some(least_busy)
    }
}

impl Thread {
    fn start(index: usize, threads: usize, until_ready: WaitGroup) -> io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .event_interval(TASKS_BETWEEN_POLLS)
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name(format!("worker-{index}"))
            .spawn(move || {
                claim_stripe(index);
                forward::prepare_thread(threads);
                drop(until_ready);
                runtime.block_on(std::future::pending::<()>());
            })?;
        Ok(Self {
            runtime: handle,
            connections: CachePadded::default(),
        })
    }
}

/// Keeps the timers going, and lets go of what an idle thread would otherwise keep for ever.
async fn run_upkeep(proxy: &'static Proxy) {
    for round in (0..UPKEEPS_PER_TRIM).cycle() {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        let now = proxy.clock.now();
        // The second interval leaves room for the next round to be late.
        timer::advance_horizon(now + (2 * UPKEEP_INTERVAL).into());
        forward::close_expired_connections(now);
        // This drops the thread's copy of a policy that has been replaced.
        proxy.live();
        if round == 0 {
            socket::free_spare_buffers();
            socket::close_spare_pipe();
            timer::free_spare_waiters();
            // The allocator returns memory only in the course of its work, and an idle thread has none.
            mimalloc::collect(true);
        }
    }
}
