//! Opening a connection to one of an upstream's servers.

use crate::proxy::deadline::{Deadline, Interrupt};
use crate::proxy::socket::{Socket, unix_as_tcp};
use crate::proxy::upstream::{Balancer, ServerAddress};
use crate::reply::UpstreamError;
use std::io::{self, ErrorKind};
use std::pin::pin;
use tokio::net::{TcpStream, UnixStream};

/// What went wrong, as a class and as the system or the TLS library puts it.
pub struct ConnectError(pub UpstreamError, pub io::Error);

/// The outer error is that the caller was blocked or evicted meanwhile.
pub async fn connect(
    deadline: &mut Deadline,
    upstream: &Balancer,
    address: &ServerAddress,
) -> Result<Result<Socket, ConnectError>, Interrupt> {
    let mut opening = pin!(open(upstream, address));
    let timeout = upstream.config.timeouts.connect;
    match deadline
        .within(timeout, |cx| opening.as_mut().poll(cx))
        .await
    {
        Err(Interrupt::TimedOut) => Ok(Err(io::Error::from(ErrorKind::TimedOut).into())),
        opened => opened,
    }
}

async fn open(upstream: &Balancer, address: &ServerAddress) -> Result<Socket, ConnectError> {
    let stream = match address {
        ServerAddress::Inet(address) => {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            stream
        }
        ServerAddress::Unix(address) => {
            let path = address
                .as_pathname()
                .ok_or(io::Error::from(ErrorKind::NotFound))?;
            unix_as_tcp(UnixStream::connect(path).await?)?
        }
    };
    let secured = upstream.secure(address, stream).await;
    secured.map_err(|cause| ConnectError(UpstreamError::TlsFailed, cause))
}

impl From<io::Error> for ConnectError {
    fn from(cause: io::Error) -> Self {
        let class = match cause.kind() {
            ErrorKind::ConnectionRefused => UpstreamError::ConnectRefused,
            ErrorKind::TimedOut => UpstreamError::ConnectTimeout,
            _ => UpstreamError::ConnectFailed,
        };
        Self(class, cause)
    }
}
