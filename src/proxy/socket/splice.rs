//! Moving bytes from one plain socket to another within the kernel, which saves copying them twice.

use super::{Buffer, LARGE_BUFFER};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with};
use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use tokio::io::Interest;
use tokio::net::TcpStream;

struct Pipe {
    output: OwnedFd,
    input: OwnedFd,
}

thread_local! {
    /// All of a thread's requests use one pipe. It is put back only when it is empty, so no byte of
    /// one request can reach another's upstream or caller.
    static PIPE: Cell<Option<Pipe>> = const { Cell::new(None) };
}

impl Pipe {
    fn new() -> Option<Self> {
        let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A smaller pipe works too.
        let _ = fcntl_setpipe_size(&input, LARGE_BUFFER);
        Some(Self { output, input })
    }
}

/// Closes this thread's pipe. The next long body opens another.
pub fn close_spare_pipe() {
    PIPE.set(None);
}

/// Takes up to `max` bytes from `from`, and gives their number. Those that `to` does not take at once
/// are added to `unsent`. It never waits.
///
/// Zero stands for every reason that nothing was taken. An ordinary read finds out which it was.
pub fn splice(
    from: &TcpStream,
    to: &TcpStream,
    max: u64,
    unsent: &mut Buffer,
) -> io::Result<usize> {
    let Some(pipe) = PIPE.take().or_else(Pipe::new) else {
        return Ok(0);
    };
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    let max = max.min(LARGE_BUFFER as u64) as usize;
    let fill = || {
        Ok(rustix::pipe::splice(
            from,
            None,
            &pipe.input,
            None,
            max,
            flags,
        )?)
    };
    let taken = from.try_io(Interest::READABLE, fill).unwrap_or(0);
    let mut left = taken;
    if left > 0 {
        left -= rustix::pipe::splice(&pipe.output, None, to, None, left, flags).unwrap_or(0);
    }
    unsent.is_streaming = true;
    while left > 0 {
        let count = rustix::io::read(&pipe.output, unsent.room(left))?;
        unsent.fill(count);
        left -= count;
    }
    PIPE.set(Some(pipe));
    Ok(taken)
}
