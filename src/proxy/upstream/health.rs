//! An upstream's list of servers, as Pingora's balancer discovers and checks it.

use super::ServerAddress;
use super::server::Server;
use crate::lock;
use arc_swap::ArcSwap;
use async_trait::async_trait;
use pingora::lb::Backend;
use pingora::lb::discovery::ServiceDiscovery;
use pingora::lb::health_check::HealthCheck;
use pingora::{Error, ErrorType};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// One entry for each address that the upstream's names resolve to. Clones share the list.
#[derive(Clone, Default)]
pub(super) struct Servers(pub Arc<ArcSwap<Vec<Arc<Server>>>>);

impl Servers {
    pub fn at(&self, address: &ServerAddress) -> Option<Arc<Server>> {
        self.0
            .load()
            .iter()
            .find(|server| server.address() == address)
            .cloned()
    }
}

#[async_trait]
impl ServiceDiscovery for Servers {
    async fn discover(&self) -> pingora::Result<(BTreeSet<Backend>, HashMap<u64, bool>)> {
        let backend = |server: &Arc<Server>| Backend {
            addr: server.address().clone(),
            weight: 1,
            ext: http::Extensions::new(),
        };
        Ok((self.0.load().iter().map(backend).collect(), HashMap::new()))
    }
}

#[async_trait]
impl HealthCheck for Servers {
    async fn check(&self, backend: &Backend) -> pingora::Result<()> {
        let Some(server) = self.at(&backend.addr) else {
            return Ok(());
        };
        let Some(check) = &server.check else {
            return Ok(());
        };
        let checked = tokio::time::timeout(CHECK_TIMEOUT, check.check(backend)).await;
        let checked = checked.unwrap_or_else(|elapsed| {
            Error::e_because(ErrorType::ReadTimedout, "health check", elapsed)
        });
        if let Err(error) = &checked {
            lock(&server.errors).add_check((&error.etype).into());
        }
        checked
    }

    async fn health_status_change(&self, backend: &Backend, is_healthy: bool) {
        let state = if is_healthy { "healthy" } else { "unhealthy" };
        tracing::info!(server = %backend.addr, "is now {state}");
    }

    /// One result is enough to change a server's state.
    fn health_threshold(&self, _: bool) -> usize {
        1
    }
}
