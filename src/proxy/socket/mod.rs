//! A connection, plain or TLS, with the bytes that have been read from it and not yet used.

mod buffer;
mod splice;

pub use buffer::{Buffer, LARGE_BUFFER, MIN_STREAMING_READ, SMALL_BUFFER, free_spare_buffers};
pub use splice::{close_spare_pipe, splice};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsStream;

/// Each read has room for at least this many bytes.
const MIN_READ: usize = 2048;
/// What rustls keeps of a write that the socket has not taken.
const TLS_SEND_BUFFER: usize = 64 << 10;
/// The memory of a TLS session, with its read buffer.
pub const TLS_MEMORY: usize = 10 << 10;

pub enum Socket {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl Socket {
    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// The operating system's socket, below any TLS.
    pub fn tcp(&self) -> &TcpStream {
        match self {
            Self::Plain(stream) => stream,
            Self::Tls(stream) => stream.get_ref().0,
        }
    }

    /// Whether an idle connection has nothing to read. Anything would be its end, or bytes that belong
    /// to no request. If there is something, a byte of it may be lost.
    pub fn is_silent(&self) -> bool {
        if let Self::Tls(stream) = self
            && !stream.get_ref().1.wants_read()
        {
            return false;
        }
        let read = self.tcp().try_read(&mut [0]);
        read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// The protocol that the TLS handshake agreed on.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        match self {
            Self::Plain(_) => None,
            Self::Tls(stream) => stream.get_ref().1.alpn_protocol(),
        }
    }
}

/// Holds a Unix socket as a `TcpStream`. Both are read and written by the same system calls, so the
/// rest of the proxy needs only one type.
pub fn unix_as_tcp(stream: UnixStream) -> io::Result<TcpStream> {
    let descriptor = OwnedFd::from(stream.into_std()?);
    TcpStream::from_std(descriptor.into())
}

pub struct BufferedSocket {
    pub socket: Socket,
    pub input: Buffer,
    /// Set it if a shutdown follows the next writes at once. The kernel then puts the end of the
    /// connection in their last packet.
    pub is_ending: bool,
}

macro_rules! on_stream {
    ($socket:expr, $method:ident($($argument:expr),*)) => {
        match $socket {
            Socket::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Socket::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl BufferedSocket {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: Buffer::default(),
            is_ending: false,
        }
    }

    /// The memory that a write may hold while it waits, apart from its own bytes.
    pub fn send_buffer(&self) -> usize {
        if self.socket.is_tls() {
            TLS_SEND_BUFFER
        } else {
            0
        }
    }

    /// Reads more into `input`, and gives the number of bytes. Zero is the end.
    pub fn poll_fill(&mut self, cx: &mut Context) -> Poll<io::Result<usize>> {
        match &mut self.socket {
            Socket::Plain(stream) => loop {
                // Most polls find nothing, and need no buffer to learn that.
                ready!(stream.poll_read_ready(cx))?;
                if let Some(count) = read_ready(stream, &mut self.input)? {
                    return Poll::Ready(Ok(count));
                }
            },
            Socket::Tls(stream) => {
                let mut room = ReadBuf::new(self.input.room(MIN_READ));
                let read = Pin::new(stream).poll_read(cx, &mut room);
                let count = room.filled().len();
                self.input.fill(count);
                read.map_ok(|()| count)
            }
        }
    }

    /// Writes once, and moves `bytes` past what was taken. Once they are all taken, it flushes.
    pub fn poll_send(&mut self, cx: &mut Context, bytes: &mut &[u8]) -> Poll<io::Result<()>> {
        if !bytes.is_empty() {
            let count = ready!(self.poll_write_once(cx, bytes))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            *bytes = &bytes[count..];
        }
        match &mut self.socket {
            Socket::Tls(stream) if bytes.is_empty() => Pin::new(stream).poll_flush(cx),
            _ => Poll::Ready(Ok(())),
        }
    }

    fn poll_write_once(&mut self, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // There is nearly always room, so tokio is asked only when there is none.
        if let Socket::Plain(stream) = &self.socket {
            let more = if self.is_ending {
                SendFlags::MORE
            } else {
                SendFlags::empty()
            };
            let sent = send(stream, bytes, SendFlags::NOSIGNAL | more);
            if sent != Err(Errno::AGAIN) {
                return Poll::Ready(Ok(sent?));
            }
        }
        on_stream!(&mut self.socket, poll_write(cx, bytes))
    }
}

/// Reads from a socket that tokio has reported as readable. `None` if it had nothing after all.
fn read_ready(stream: &TcpStream, input: &mut Buffer) -> io::Result<Option<usize>> {
    let room = input.room(MIN_READ);
    let mut count = None;
    let read = stream.try_io(Interest::READABLE, || {
        let (received, _) = recv(stream, &mut *room, RecvFlags::empty())?;
        count = Some(received);
        // A read that leaves room has emptied the socket. Telling tokio so saves the next system call.
        if received < room.len() {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            Ok(())
        }
    });
    input.fill(count.unwrap_or(0));
    match read {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(count),
    }
}

/// Gives what is in `input` first.
impl AsyncRead for BufferedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.input.is_empty() {
            return on_stream!(&mut self.socket, poll_read(cx, out));
        }
        let count = self.input.len().min(out.remaining());
        out.put_slice(&self.input.data()[..count]);
        self.input.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for BufferedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        on_stream!(&mut self.socket, poll_write(cx, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        on_stream!(&mut self.socket, poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        on_stream!(&mut self.socket, poll_shutdown(cx))
    }
}
