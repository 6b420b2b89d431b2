//! `tidegate demo`: runs the sample configuration in front of a built-in upstream, and prints
//! requests to try. Its files live in a temporary directory.

use super::key::{key_entry, new_key};
use super::{load_with_source, print, sample_model};
use crate::admin::{respond, serve_http};
use crate::config::Endpoint;
use crate::observe::start_logging;
use crate::proxy::{Listening, Sockets};
use crate::server::{self, Addresses};
use anyhow::Result;
use async_trait::async_trait;
use http::Response;
use pingora::apps::http_app::ServeHttp;
use pingora::protocols::http::ServerSession;
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::path::Path;

const SAMPLE_CONFIG: &str = include_str!("../../conf/tidegate.toml");
/// The sample upstream ignores the part of a request's body beyond this.
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Demo {
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Where to serve metrics and the status page
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9090")]
    admin: SocketAddr,
}

impl Demo {
    /// Serves until the process is told to stop.
    pub fn run(self) -> Result<()> {
        let mut sockets = Sockets::inherit()?;
        let upstream = sockets.listen(&Endpoint::Tcp(([127, 0, 0, 1], 0).into()), &[])?;
        let text = SAMPLE_CONFIG
            .replace("127.0.0.1:8080", &self.listen.to_string())
            .replace("127.0.0.1:9090", &self.admin.to_string())
            .replace("127.0.0.1:3000", &upstream.address.to_string())
            .replace("# admin_token_file", "admin_token_file")
            + sample_model::ROUTE;
        let directory = tempfile::Builder::new()
            .prefix("tidegate-demo-")
            .tempdir()?;
        let key = new_key();
        let token = new_key();
        let keys = key_entry(
            &key,
            &[("name", Some("demo")), ("account", Some("acct_demo"))],
        );
        let path = directory.path().join("tidegate.toml");
        std::fs::write(&path, text)?;
        std::fs::write(directory.path().join("admin.token"), &token)?;
        std::fs::write(directory.path().join("keys.toml"), keys)?;

        start_upstream(upstream)?;
        let (policy, source) = load_with_source(&path)?;
        let _log = start_logging(policy.server.log_level);
        server::run(policy, Some(source), sockets, |addresses| {
            // The demo still works if nobody reads its output.
            let _ = print(&guide(addresses, &path, &key, &token));
        })
    }
}

fn guide(addresses: &Addresses, file: &Path, key: &str, token: &str) -> String {
    let site = format!("http://{}", addresses.listeners[0]);
    let admin = addresses
        .admin
        .as_ref()
        .map(Endpoint::to_string)
        .unwrap_or_default();
    let file = file.display();
    let program = std::env::args().next().unwrap_or_else(|| "tidegate".into());
    format!(
        r#"
tidegate is in front of a sample upstream. Try these in another terminal; Ctrl-C stops it.

  # The API allows an address 30 requests a minute, and a key 120. See the RateLimit headers.
  curl -i {site}/api/items
  curl -i {site}/api/items -H 'Authorization: Bearer {key}'

  # Pages allow a burst of 5, then one a second.
  curl -s -w ' %{{http_code}}\n' '{site}/llms.txt?[1-7]'

  # MCP counts tool calls alone.
  curl -i {site}/mcp -d '{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"search"}}}}'

  # A language model has a budget of 200 tokens a minute.
  curl -i {site}/v1/chat/completions -d '{{"model":"sample","messages":[{{"role":"user","content":"Hello"}}]}}'

  # Who is limited, and the metrics.
  {program} top -c {file} --admin {admin}
  curl -s http://{admin}/metrics

The status page is at http://{admin}/#token={token}
Edit {file} and save it to change a limit live.
"#
    )
}

/// Serves the sample upstream on a thread of its own.
fn start_upstream(listener: Listening) -> Result<()> {
    let runtime = super::runtime()?;
    runtime.block_on(async { serve_http(listener, SampleUpstream) })?;
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    Ok(())
}

struct SampleUpstream;

#[async_trait]
impl ServeHttp for SampleUpstream {
    async fn response(&self, session: &mut ServerSession) -> Response<Vec<u8>> {
        let mut body = Vec::new();
        while let Ok(Some(bytes)) = session.read_request_body().await {
            body.extend(bytes.iter().take(MAX_BODY_BYTES - body.len()));
        }
        let path = session.req_header().uri.path();
        if path == "/mcp" {
            mcp_response(&serde_json::from_slice(&body).unwrap_or_default())
        } else if path == "/v1/chat/completions" {
            sample_model::respond_to(&serde_json::from_slice(&body).unwrap_or_default())
        } else if path.ends_with(".md") || path.ends_with(".txt") {
            respond(200, "text/markdown", "# A sample page")
        } else {
            let body = json!({ "path": path, "from": "the sample upstream" });
            respond(200, "application/json", format!("{body}\n"))
        }
    }
}

/// A minimal MCP server with one tool. `message` is null if the body was not JSON.
fn mcp_response(message: &Value) -> Response<Vec<u8>> {
    if message.is_null() {
        return respond(405, "text/plain", "POST a JSON-RPC message.\n");
    }
    let id = &message["id"];
    if id.is_null() {
        // A message with no id is a notification, which gets no result.
        return respond(202, "text/plain", "");
    }
    let Some(result) = mcp_result(message) else {
        let error = json!({ "code": -32601, "message": "Method not found" });
        let body = json!({ "jsonrpc": "2.0", "id": id, "error": error });
        return respond(200, "application/json", body.to_string());
    };
    let body = json!({ "jsonrpc": "2.0", "id": id, "result": result });
    respond(200, "application/json", format!("{body}\n"))
}

fn mcp_result(message: &Value) -> Option<Value> {
    let result = match message["method"].as_str()? {
        "initialize" => json!({
            "protocolVersion": message["params"]["protocolVersion"],
            "capabilities": { "tools": {} },
            "serverInfo": { "name": "sample", "version": "1" },
        }),
        "tools/list" => json!({
            "tools": [{ "name": "search", "inputSchema": { "type": "object" } }],
        }),
        "tools/call" => json!({ "content": [{ "type": "text", "text": "A sample result." }] }),
        "ping" => json!({}),
        _ => return None,
    };
    Some(result)
}
