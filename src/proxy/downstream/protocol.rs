//! Finding out whether a connection speaks HTTP/1 or HTTP/2.

use super::{ConnectionInfo, Handler, h1, h2};
use crate::proxy::deadline::Deadline;
use crate::proxy::socket::{BufferedSocket, Socket};

/// A caller's connection that is ready for HTTP. It is most of what an idle connection's task holds.
pub struct Connection {
    http1: h1::Connection,
    info: ConnectionInfo,
}

impl Connection {
    pub fn new(socket: Socket, info: ConnectionInfo, deadline: Deadline) -> Self {
        let http1 = h1::Connection::new(BufferedSocket::new(socket), deadline);
        Self { http1, info }
    }

    /// Serves it until it closes. HTTP/2 is agreed in the TLS handshake, or else is known by its first
    /// line, which reads as the start of an HTTP/1 head.
    pub async fn serve(&mut self, handler: impl Handler) {
        let mut is_first = true;
        while self.http1.parts().0.socket.alpn_protocol() != Some(b"h2") {
            let head = self
                .http1
                .read_head(is_first.then_some(&self.info.opened))
                .await;
            if is_first && head.is_ok() && self.http1.starts_http2() {
                break;
            }
            if !self.http1.serve_request(head, &self.info, handler).await {
                return;
            }
            is_first = false;
        }
        let (socket, deadline) = self.http1.parts();
        let info = ConnectionInfo {
            sign_in: Default::default(),
            ..self.info
        };
        // Boxed, since its state is large and would otherwise be part of every connection's task.
        Box::pin(h2::serve(socket, deadline, info, handler)).await;
    }
}
