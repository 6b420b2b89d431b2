//! The caller's side of a request, as the custom session that Pingora's `ProxyHttp` works on.
//!
//! Pingora hides this trait from its documentation, so `Cargo.toml` pins Pingora to one version.

use super::exchange::SharedExchange;
use super::request::Options;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::Stream;
use http::{HeaderMap, StatusCode};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::Digest;
use pingora::protocols::http::HttpTask;
use pingora::protocols::http::custom::{CustomMessageWrite, server};
use pingora::protocols::l4::socket::SocketAddr;
use pingora::{Error, ErrorType, Result};
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

type CustomMessages = Box<dyn Stream<Item = Result<Bytes>> + Unpin + Send + Sync>;

pub struct Session {
    head: RequestHeader,
    options: Options,
    exchange: SharedExchange,
    was_upgraded: bool,
}

impl Session {
    pub(super) fn new(head: RequestHeader, options: Options, exchange: SharedExchange) -> Self {
        Self {
            head,
            options,
            exchange,
            was_upgraded: false,
        }
    }

    /// Hands parts of the response over, and waits until the caller's side has taken them.
    async fn send(&mut self, tasks: Vec<HttpTask>) -> Result<()> {
        self.exchange.lock().tasks = tasks;
        poll_fn(|_| {
            let exchange = self.exchange.lock();
            if exchange.is_abandoned {
                Poll::Ready(abandoned())
            } else if exchange.tasks.is_empty() {
                Poll::Ready(Ok(()))
            } else {
                Poll::Pending
            }
        })
        .await
    }

    fn note_head(&mut self, head: &ResponseHeader) {
        let mut exchange = self.exchange.lock();
        exchange.attempts.got_head();
        exchange.upload.forget();
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            self.was_upgraded = true;
            // The caller's side of the tunnel is read as more of its body.
            exchange.upload.is_done = false;
        }
    }
}

fn abandoned<T>() -> Result<T> {
    Err(Error::new_down(ErrorType::ConnectionClosed))
}

#[async_trait]
impl server::Session for Session {
    fn req_header(&self) -> &RequestHeader {
        &self.head
    }

    fn req_header_mut(&mut self) -> &mut RequestHeader {
        &mut self.head
    }

    fn is_body_empty(&mut self) -> bool {
        !self.options.has_body
    }

    fn is_body_done(&mut self) -> bool {
        self.exchange.lock().upload.is_done
    }

    /// Pingora polls it inside `select!`, so it takes a piece only when it returns one.
    async fn read_body_or_idle(&mut self, no_body_expected: bool) -> Result<Option<Bytes>> {
        poll_fn(|_| {
            let mut exchange = self.exchange.lock();
            if exchange.is_abandoned {
                Poll::Ready(abandoned())
            } else if no_body_expected || exchange.upload.is_done {
                Poll::Pending
            } else {
                exchange.upload.poll_next().map(Ok)
            }
        })
        .await
    }

    async fn read_body_bytes(&mut self) -> Result<Option<Bytes>> {
        if self.is_body_done() {
            return Ok(None);
        }
        self.read_body_or_idle(false).await
    }

    /// Pingora calls it once the head has been sent, and sends these bytes first.
    fn get_retry_buffer(&self) -> Option<Bytes> {
        let mut exchange = self.exchange.lock();
        let bytes = exchange.upload.read_so_far();
        if !exchange.attempts.may_resend() && !exchange.shares_connection {
            exchange.upload.forget();
        }
        bytes
    }

    fn retry_buffer_truncated(&self) -> bool {
        !self.exchange.lock().upload.can_be_resent()
    }

    /// Says whether the response has ended.
    async fn response_duplex_vec(&mut self, mut tasks: Vec<HttpTask>) -> Result<bool> {
        // A failure goes back to Pingora, which may try again if there has been no head.
        let failure = tasks.pop_if(|task| matches!(task, HttpTask::Failed(_)));
        for task in &tasks {
            if let HttpTask::Header(head, _) = task {
                self.note_head(head);
            }
        }
        let has_ended = tasks.iter().any(HttpTask::is_end);
        if has_ended && self.was_upgraded {
            // The upstream has closed the tunnel, so there is nowhere to send more of the caller's bytes.
            self.exchange.lock().upload.is_done = true;
        }
        self.send(tasks).await?;
        match failure {
            Some(HttpTask::Failed(error)) => Err(error),
            _ => Ok(has_ended),
        }
    }

    async fn write_response_header(
        &mut self,
        head: Box<ResponseHeader>,
        is_end: bool,
    ) -> Result<()> {
        self.note_head(&head);
        self.send(vec![HttpTask::Header(head, is_end)]).await
    }

    async fn write_response_header_ref(
        &mut self,
        head: &ResponseHeader,
        is_end: bool,
    ) -> Result<()> {
        self.write_response_header(Box::new(head.clone()), is_end)
            .await
    }

    async fn write_body(&mut self, bytes: Bytes, is_end: bool) -> Result<()> {
        self.send(vec![HttpTask::Body(Some(bytes), is_end)]).await
    }

    async fn write_trailers(&mut self, trailers: HeaderMap) -> Result<()> {
        self.send(vec![HttpTask::Trailer(Some(Box::new(trailers)))])
            .await
    }

    fn is_upgrade_req(&self) -> bool {
        self.options.is_upgrade
    }

    fn was_upgraded(&self) -> bool {
        self.was_upgraded
    }

    // The caller's protocol ends the response, drains the body and keeps the timeouts.

    async fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    async fn shutdown(&mut self, _: u32, _: &str) {}

    async fn drain_request_body(&mut self) -> Result<()> {
        Ok(())
    }

    fn enable_retry_buffering(&mut self) {}

    fn set_read_timeout(&mut self, _: Option<Duration>) {}

    fn get_read_timeout(&self) -> Option<Duration> {
        None
    }

    fn set_write_timeout(&mut self, _: Option<Duration>) {}

    fn get_write_timeout(&self) -> Option<Duration> {
        None
    }

    fn set_total_drain_timeout(&mut self, _: Option<Duration>) {}

    fn get_total_drain_timeout(&self) -> Option<Duration> {
        None
    }

    // Pingora reads these only for its log, its cache and subrequests, and tidegate uses none of them.

    fn request_summary(&self) -> String {
        String::new()
    }

    fn response_written(&self) -> Option<&ResponseHeader> {
        None
    }

    fn body_bytes_sent(&self) -> usize {
        0
    }

    fn body_bytes_read(&self) -> usize {
        0
    }

    fn digest(&self) -> Option<&Digest> {
        None
    }

    fn digest_mut(&mut self) -> Option<&mut Digest> {
        None
    }

    fn client_addr(&self) -> Option<&SocketAddr> {
        None
    }

    fn server_addr(&self) -> Option<&SocketAddr> {
        None
    }

    fn pseudo_raw_h1_request_header(&self) -> Bytes {
        Bytes::new()
    }

    // HTTP has no custom messages.

    async fn finish_custom(&mut self) -> Result<()> {
        Ok(())
    }

    fn take_custom_message_reader(&mut self) -> Option<CustomMessages> {
        None
    }

    fn restore_custom_message_reader(&mut self, _: CustomMessages) -> Result<()> {
        Ok(())
    }

    fn take_custom_message_writer(&mut self) -> Option<Box<dyn CustomMessageWrite>> {
        None
    }

    fn restore_custom_message_writer(&mut self, _: Box<dyn CustomMessageWrite>) -> Result<()> {
        Ok(())
    }
}
