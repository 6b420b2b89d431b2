//! The upstreams that nginx cannot play, since it responds before it has read a request's body.

use crate::common::support::Message;
use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{HeaderMap, Request, Response};
use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

/// A gRPC message of 12 bytes, behind its prefix.
pub const GRPC_MESSAGE: &str = "\0\0\0\0\x0c\n\nsome words";

/// Serves each connection on a thread of its own, until the process ends.
fn listen(serve: fn(TcpStream) -> anyhow::Result<()>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            socket.set_nodelay(true).unwrap();
            std::thread::spawn(move || serve(socket));
        }
    });
    address
}

/// Reads each upload to its end, and then responds.
pub fn sink() -> SocketAddr {
    listen(|socket| {
        let mut input = BufReader::with_capacity(256 << 10, socket);
        loop {
            let head = Message::read_head(&mut input)?;
            let length = head.header("content-length").unwrap_or("0").parse()?;
            io::copy(&mut input.by_ref().take(length), &mut io::sink())?;
            input
                .get_mut()
                .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")?;
        }
    })
}

/// Speaks HTTP/2 without TLS. A request with a body is taken for a gRPC call.
pub fn http2() -> SocketAddr {
    listen(|socket| {
        socket.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        runtime.block_on(async {
            let socket = tokio::net::TcpStream::from_std(socket)?;
            let mut connection = h2::server::handshake(socket).await?;
            while let Some(accepted) = connection.accept().await {
                let (request, respond) = accepted?;
                tokio::spawn(respond_to(request, respond));
            }
            Ok(())
        })
    })
}

async fn respond_to(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> anyhow::Result<()> {
    let is_grpc = request.method() == "POST";
    let mut body = request.into_body();
    while let Some(piece) = body.data().await {
        body.flow_control().release_capacity(piece?.len())?;
    }
    if !is_grpc {
        let head = Response::builder().header("content-length", 11).body(())?;
        let mut stream = respond.send_response(head, false)?;
        return Ok(stream.send_data(Bytes::from_static(br#"{"ok":true}"#), true)?);
    }
    let head = Response::builder().header("content-type", "application/grpc");
    let mut stream = respond.send_response(head.body(())?, false)?;
    stream.send_data(GRPC_MESSAGE.into(), false)?;
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", 0.into());
    Ok(stream.send_trailers(trailers)?)
}
