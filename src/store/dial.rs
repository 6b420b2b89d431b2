//! Opening one connection to a server of the store.
//!
//! TLS is set up here and not by the Redis client, which verifies only the name that it dials. A
//! Cluster or a Sentinel announces IP addresses, while the certificate usually has the name in the
//! configured URL.

use crate::config;
use crate::lock;
use crate::trust::Verifier;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClient;
use redis::cluster_async::Connect;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind,
    IntoConnectionInfo, Pipeline, RedisConnectionInfo, RedisFuture, RedisResult, Value,
};
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// The timeout for all that is done off the request path: connecting, probing and catching up.
pub(super) const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(2);

/// The Cluster client connects through a function that has no state, and hands it only an address
/// and a user name. So each client's user name is the id of its dialer in this list.
static CLUSTER_DIALERS: Mutex<Vec<(String, Weak<Dialer>)>> = Mutex::new(Vec::new());

/// The credentials and TLS settings that connections are opened with.
#[derive(Clone)]
pub(super) struct Dialer {
    /// The user, the password and the database.
    pub settings: RedisConnectionInfo,
    tls: Option<TlsConnector>,
    /// What to ask for by SNI where the server is known only by its address.
    name: Option<ServerName<'static>>,
}

impl Dialer {
    /// `nodes` are the configured URLs, of which there is at least one.
    pub fn new(config: &config::Store, nodes: &[ConnectionInfo]) -> anyhow::Result<Self> {
        let name_of = |node: &ConnectionInfo| match node.addr() {
            ConnectionAddr::TcpTls { host, .. } => ServerName::try_from(host.clone()).ok(),
            _ => None,
        };
        let names: Vec<_> = nodes.iter().filter_map(name_of).collect();
        let name = names.first().cloned();
        let uses_tls = nodes
            .iter()
            .any(|node| matches!(node.addr(), ConnectionAddr::TcpTls { .. }));
        let tls = uses_tls.then(|| connector(config, names)).transpose()?;
        Ok(Self {
            settings: nodes[0].redis_settings().clone(),
            tls,
            name,
        })
    }

    /// Connects and signs in. The connection is driven by the runtime that calls this.
    pub async fn dial(&self, address: &ConnectionAddr) -> RedisResult<MultiplexedConnection> {
        let options = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(1024);
        let (ConnectionAddr::TcpTls { host, port, .. }, Some(tls)) = (address, &self.tls) else {
            return self.dial_plain(address, options).await;
        };
        let name = self.server_name(host)?;
        let stream = TcpStream::connect((host.as_str(), *port)).await?;
        stream.set_nodelay(true)?;
        let stream = tls.connect(name, stream).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(&self.settings, stream, options).await?;
        tokio::spawn(driver);
        Ok(connection)
    }

    async fn dial_plain(
        &self,
        address: &ConnectionAddr,
        options: AsyncConnectionConfig,
    ) -> RedisResult<MultiplexedConnection> {
        let node = address
            .clone()
            .into_connection_info()?
            .set_redis_settings(self.settings.clone())
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let options = options.set_connection_timeout(Some(BACKGROUND_TIMEOUT));
        Client::open(node)?
            .get_multiplexed_async_connection_with_config(&options)
            .await
    }

    /// The name to ask `host` for: its own, or the configured one if it is only an address.
    fn server_name(&self, host: &str) -> io::Result<ServerName<'static>> {
        let own = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        match (&own, &self.name) {
            (ServerName::IpAddress(_), Some(name @ ServerName::DnsName(_))) => Ok(name.clone()),
            _ => Ok(own),
        }
    }

    /// A client whose connections this dialer opens, for as long as the dialer lives.
    pub fn cluster_client(
        self: &Arc<Self>,
        nodes: &[ConnectionInfo],
    ) -> RedisResult<ClusterClient> {
        let id = rand::random::<u64>().to_string();
        let mut dialers = lock(&CLUSTER_DIALERS);
        dialers.retain(|(_, dialer)| dialer.strong_count() > 0);
        dialers.push((id.clone(), Arc::downgrade(self)));
        ClusterClient::builder(nodes.iter().map(|node| node.addr().clone()))
            .username(id)
            .retries(0)
            .build()
    }
}

fn connector(
    config: &config::Store,
    names: Vec<ServerName<'static>>,
) -> anyhow::Result<TlsConnector> {
    let builder = Verifier::new(config.roots.as_deref(), names)?.into_client()?;
    let tls = match &config.client_certificate {
        Some(own) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.0.clone())))
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(tls).into())
}

/// The dialer that was registered under `id`, if it still lives.
fn cluster_dialer(id: &str) -> Option<Arc<Dialer>> {
    let dialers = lock(&CLUSTER_DIALERS);
    let (_, dialer) = dialers.iter().find(|(known, _)| known == id)?;
    dialer.upgrade()
}

/// A connection to one node of a Cluster.
#[derive(Clone)]
pub(super) struct ClusterNode(MultiplexedConnection);

impl Connect for ClusterNode {
    fn connect_with_config<'a, T: IntoConnectionInfo + Send + 'a>(
        node: T,
        _: AsyncConnectionConfig,
    ) -> RedisFuture<'a, Self> {
        Box::pin(async move {
            let node = node.into_connection_info()?;
            let id = node.redis_settings().username();
            let Some(dialer) = id.and_then(cluster_dialer) else {
                return Err((ErrorKind::Client, "this Cluster client has been replaced").into());
            };
            let connected =
                tokio::time::timeout(BACKGROUND_TIMEOUT / 2, dialer.dial(node.addr())).await;
            connected.map_err(io::Error::from)?.map(Self)
        })
    }
}

impl ConnectionLike for ClusterNode {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        self.0.req_packed_command(command)
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.0.req_packed_commands(commands, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }
}
