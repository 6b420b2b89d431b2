//! A Pingora proxy that does nothing but forward.

use pingora::apps::HttpServerOptions;
use pingora::prelude::*;

/// Set to `LISTEN UPSTREAM`, it makes the benchmark's own binary that proxy.
pub const VARIABLE: &str = "BARE_PINGORA";

struct Bare(HttpPeer);

#[async_trait::async_trait]
impl ProxyHttp for Bare {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn upstream_peer(&self, _: &mut Session, (): &mut ()) -> Result<Box<HttpPeer>> {
        Ok(Box::new(self.0.clone()))
    }
}

pub fn serve(addresses: &str) -> ! {
    let (listen, upstream) = addresses.split_once(' ').unwrap();
    let mut server = Server::new(None).unwrap();
    server.bootstrap();
    let mut service = http_proxy_service(&server.configuration, Bare(HttpPeer::new(upstream, false, String::new())));
    let mut options = HttpServerOptions::default();
    options.h2c = true;
    service.app_logic_mut().unwrap().server_options = Some(options);
    service.add_tcp(listen);
    server.add_service(service);
    server.run_forever()
}
