//! The proxies, each set up to count requests, name the caller to the upstream and add limit headers.

use crate::common::support::{
    Authority, Process, Redis, TOKEN, binary, free_port, output, repository, tool, wait_for_port,
};
use crate::common::{keys, open_file};
use crate::models::COMPLETION;
use crate::servers;
use crate::streams::Source;
use rustix::thread::CpuSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use tempfile::TempDir;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Plain,
    /// By `X-Forwarded-For`.
    Callers,
    Keys,
    /// By key, under a calendar limit.
    Metered,
    /// By key, in tokens.
    Tokens,
    /// Only tidegate reads the body.
    Mcp,
    Tls,
    /// Without TLS.
    Http2,
    Http2Refused,
    Refused,
    /// By `X-Forwarded-For`, and each caller gets one request.
    Flood,
    /// The upstream speaks HTTP/1.1 in TLS, and its certificate is verified.
    HttpsUpstream,
    /// The upstream speaks HTTP/2 without TLS.
    Http2Upstream,
    /// HTTP/2 on both sides, with trailers.
    Grpc,
    /// A body is passed on as it arrives.
    Upload,
    /// Events and WebSocket messages are passed on at once.
    Streams,
}

impl Work {
    pub fn refuses(self) -> bool {
        matches!(self, Self::Refused | Self::Flood | Self::Http2Refused)
    }

    fn listens_for_http2(self) -> bool {
        matches!(self, Self::Http2 | Self::Http2Refused | Self::Grpc)
    }

    fn forwards_in_http2(self) -> bool {
        matches!(self, Self::Http2Upstream | Self::Grpc)
    }
}

pub struct Peer {
    pub name: &'static str,
    pub process: Process,
    pub address: SocketAddr,
    pub work: Work,
    pub store: Option<Redis>,
    /// The tidegate that it asks. Its CPU counts as the peer's own.
    pub decider: Option<Process>,
}

impl Peer {
    pub fn on_both_cores(self) -> Self {
        output(&mut tool(&[
            "taskset",
            "-apc",
            "0,1",
            &self.process.id().to_string(),
        ]));
        self
    }
}

pub fn cores(numbers: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    numbers.iter().for_each(|&core| set.set(core));
    set
}

pub struct Rig {
    directory: TempDir,
    upstream: SocketAddr,
    https_upstream: SocketAddr,
    http2_upstream: SocketAddr,
    sink: SocketAddr,
    pub source: Source,
    _upstream: Process,
}

pub fn nginx_file(http: &str) -> String {
    format!(
        "user nobody nogroup; daemon off; master_process off; pid nginx.pid; error_log stderr crit; worker_rlimit_nofile 16384; events {{ worker_connections 8192; }}
         http {{ keepalive_requests 1000000000; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .; {http} }}"
    )
}

impl Rig {
    pub fn new() -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let https_port = free_port();
        let authority = Authority::new();
        let responses = r#"default_type application/json; location / { return 200 '{"ok":true}'; } location /large { root .; sendfile on; }"#;
        let files = [
            (
                "upstream.conf",
                nginx_file(&format!(
                    "access_log off; server {{ listen 127.0.0.1:{port} backlog=4096; listen 127.0.0.1:{https_port} ssl; ssl_protocols TLSv1.3; \
                     ssl_certificate own.pem; ssl_certificate_key own.pem; {responses} location /v1/ {{ return 200 '{COMPLETION}'; }} }}"
                )),
            ),
            ("large", "x".repeat(1 << 20)),
            ("own.pem", authority.issue("localhost")),
            ("authority.pem", authority.pem()),
            ("call.grpc", servers::GRPC_MESSAGE.into()),
            ("keys.toml", keys(1)),
            ("admin.token", TOKEN.into()),
        ];
        files
            .iter()
            .for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
        let upstream = Process::start(
            tool(&["nginx", "-p", ".", "-c", "upstream.conf"]).current_dir(&directory),
        );
        wait_for_port(port);
        Self {
            directory,
            upstream: ([127, 0, 0, 1], port).into(),
            https_upstream: ([127, 0, 0, 1], https_port).into(),
            http2_upstream: servers::http2(),
            sink: servers::sink(),
            source: Source::new(),
            _upstream: upstream,
        }
    }

    pub fn upstream(&self) -> SocketAddr {
        self.upstream
    }

    fn upstream_for(&self, work: Work) -> SocketAddr {
        match work {
            Work::HttpsUpstream => self.https_upstream,
            Work::Http2Upstream | Work::Grpc => self.http2_upstream,
            Work::Upload => self.sink,
            Work::Streams => self.source.address(),
            _ => self.upstream,
        }
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `file` is given the port. Its path ends the command.
    pub fn start(
        &self,
        name: &'static str,
        work: Work,
        command: &[&str],
        ending: &str,
        file: impl FnOnce(u16) -> String,
    ) -> Peer {
        let port = free_port();
        let path = self.write(&format!("{port}.{ending}"), &file(port));
        let process = Process::start(
            tool(&["taskset", "-c", "0"])
                .args(command)
                .arg(path)
                .current_dir(&self.directory),
        );
        wait_for_port(port);
        Peer {
            name,
            process,
            address: ([127, 0, 0, 1], port).into(),
            work,
            store: None,
            decider: None,
        }
    }

    /// Debian's. `log` is a directive for the access log, or is empty.
    pub fn nginx(&self, work: Work, log: &str) -> Peer {
        self.build_of_nginx("nginx", work, log)
    }

    /// conda-forge's, which has a current OpenSSL too.
    pub fn current_nginx(&self, work: Work) -> Peer {
        let program = repository("target/tools/nginx-current/sbin/nginx");
        self.build_of_nginx(program.to_str().unwrap(), work, "")
    }

    /// nginx cannot say what remains, so its headers hold constants.
    fn build_of_nginx(&self, program: &str, work: Work, log: &str) -> Peer {
        let upstream = self.upstream_for(work);
        let log = if log.is_empty() {
            "access_log off;"
        } else {
            log
        };
        let key = match work {
            Work::Callers | Work::Flood => "$http_x_forwarded_for",
            Work::Keys => "$http_authorization",
            _ => "$binary_remote_addr",
        };
        let (rate, burst) = if work.refuses() {
            ("1r/m", "")
        } else {
            ("1000000r/s", "burst=1000000 nodelay")
        };
        let protocol = match work {
            Work::Tls => {
                "ssl; ssl_protocols TLSv1.3; ssl_certificate own.pem; ssl_certificate_key own.pem"
            }
            _ if work.listens_for_http2() => "http2",
            _ => "",
        };
        let headers = [
            "-Limit 1000000000",
            "-Remaining 999999999",
            "-Reset 60",
            r#"-Policy '"limit";q=1000000000;w=60'"#,
            r#" '"limit";r=999999999;t=60'"#,
        ];
        let headers = headers
            .map(|rest| format!("add_header RateLimit{rest} always;"))
            .concat();
        let pass = match work {
            // It is the only way to HTTP/2 that both versions have.
            _ if work.forwards_in_http2() => {
                "grpc_pass grpc://u; grpc_set_header X-Forwarded-For $remote_addr; grpc_set_header X-Forwarded-Proto $scheme;"
            }
            Work::HttpsUpstream => {
                "proxy_pass https://u; proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on; proxy_ssl_name localhost;
                 proxy_ssl_trusted_certificate authority.pem;"
            }
            Work::Upload => "proxy_pass http://u; proxy_request_buffering off; client_max_body_size 0; client_body_buffer_size 256k;",
            Work::Streams => "proxy_pass http://u; proxy_buffering off; proxy_set_header Upgrade $http_upgrade;",
            _ => "proxy_pass http://u;",
        };
        let connection = if work == Work::Streams {
            "$http_connection"
        } else {
            "''"
        };
        self.start("nginx", work, &[program, "-e", "stderr", "-p", ".", "-c"], "conf", |port| {
            nginx_file(&format!(
                "{log} limit_req_zone {key} zone=z:64m rate={rate}; limit_req_status 429;
                 upstream u {{ server {upstream}; keepalive 128; keepalive_requests 1000000000; }}
                 server {{ listen 127.0.0.1:{port} backlog=4096 {protocol}; location / {{ limit_req zone=z {burst}; {headers}
                   {pass} proxy_http_version 1.1; proxy_set_header Connection {connection}; proxy_set_header Host $host;
                   proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Proto $scheme;
                   proxy_buffers 16 64k; proxy_max_temp_file_size 0; }} }}"
            ))
        })
    }

    pub fn haproxy(&self, work: Work) -> Peer {
        let (kind, key) = match work {
            Work::Callers | Work::Flood => ("ip", "req.hdr_ip(x-forwarded-for)"),
            Work::Keys => ("string len 64", "req.hdr(authorization)"),
            _ => ("ip", "src"),
        };
        let (most, upstream) = (
            if work.refuses() { 1 } else { 1_000_000_000 },
            self.upstream_for(work),
        );
        let protocol = match work {
            Work::Tls => "ssl crt own.pem",
            _ if work.listens_for_http2() => "proto h2",
            _ => "",
        };
        let server = match work {
            _ if work.forwards_in_http2() => "proto h2",
            Work::HttpsUpstream => "ssl ca-file authority.pem verifyhost localhost",
            _ => "",
        };
        let option = match work {
            Work::Streams => "http-no-delay",
            Work::Upload => "splice-request",
            _ => "splice-response",
        };
        let left = "%[sc_http_req_rate(0),neg,add(1000000000)]";
        let headers = [
            "-Limit 1000000000",
            &format!("-Remaining {left}"),
            "-Reset 60",
            r#"-Policy '"limit";q=1000000000;w=60'"#,
            &format!(r#" '"limit";r={left};t=60'"#),
        ];
        let headers = headers
            .map(|rest| format!(" http-after-response add-header RateLimit{rest}\n"))
            .concat();
        self.start("HAProxy", work, &["haproxy", "-db", "-f"], "cfg", |port| {
            format!(
                "global\n nbthread 1\n maxconn 6000\ndefaults\n mode http\n timeout connect 5s\n timeout client 60s\n timeout server 60s\n\
                 listen l\n bind 127.0.0.1:{port} {protocol}\n option forwardfor\n option {option}\n http-reuse always\n\
                 stick-table type {kind} size 1m expire 60s store http_req_rate(60s)\n http-request track-sc0 {key}\n\
                 http-request return status 429 content-type text/plain string refused if {{ sc_http_req_rate(0) gt {most} }}\n\
                 http-request add-header X-Forwarded-Proto http\n{headers} server u {upstream} {server}\n"
            )
        })
    }

    /// `server` holds keys of `[server]`, and `tables` whole tables.
    pub fn tidegate_file(&self, work: Work, server: &str, tables: &str, port: u16) -> String {
        let (limit, route) = match work {
            Work::Keys => ("per = 'key'", ""),
            Work::Metered => (
                "rate = '1000000000/day'\nalgorithm = 'calendar'\nper = 'account'",
                "",
            ),
            Work::Tokens => ("per = 'key'\nunit = 'tokens'", ""),
            Work::Mcp => ("", "mcp = {}"),
            _ if work.refuses() => ("rate = '1/h'", ""),
            _ => ("", ""),
        };
        let tls = if work == Work::Tls {
            "\ntls = [{ cert = 'own.pem', key = 'own.pem' }]"
        } else {
            ""
        };
        let (scheme, upstream_keys) = match work {
            _ if work.forwards_in_http2() => ("h2c", ""),
            Work::HttpsUpstream => (
                "https",
                "ca_file = 'authority.pem'\ntls_name = 'localhost'\n",
            ),
            _ => ("http", ""),
        };
        let file = open_file(
            &format!("{scheme}://{}", self.upstream_for(work)),
            &format!("watch = false\n{server}"),
            limit,
            route,
        );
        file.replace("[credentials]", &format!("{upstream_keys}[credentials]"))
            .replace(
                "address = '127.0.0.1:0'",
                &format!("address = '127.0.0.1:{port}'{tls}"),
            )
            + tables
    }

    pub fn tidegate(&self, work: Work, server: &str, tables: &str) -> Peer {
        let peer = self.start("tidegate", work, &[binary(), "run", "-c"], "toml", |port| {
            self.tidegate_file(work, server, tables, port)
        });
        peer.process.wait_for("INFO ready");
        peer
    }

    pub fn bare(&self, adds_headers: bool) -> Peer {
        let (port, own) = (free_port(), std::env::current_exe().unwrap());
        let process = Process::start(tool(&["taskset", "-c", "0"]).arg(own).env(
            crate::bare::VARIABLE,
            format!("127.0.0.1:{port} {} {adds_headers}", self.upstream),
        ));
        wait_for_port(port);
        Peer {
            name: "bare Pingora",
            process,
            address: ([127, 0, 0, 1], port).into(),
            work: Work::Plain,
            store: None,
            decider: None,
        }
    }

    /// `None` where `litellm` is not on the path. It has no database, and so checks no key and no budget.
    pub fn litellm(&self) -> Option<Peer> {
        let offline = "LITELLM_LOCAL_MODEL_COST_MAP=True";
        let installed = tool(&["env", offline, "litellm", "--version"])
            .output()
            .ok()?;
        installed.status.success().then_some(())?;
        let script =
            r#"exec litellm --host 127.0.0.1 --port "$(basename "$0" .yaml)" --config "$0""#;
        let command = ["env", offline, "LITELLM_LOG=ERROR", "sh", "-c", script];
        Some(self.start("LiteLLM", Work::Tokens, &command, "yaml", |_| {
            let model = format!(
                "model: openai/small, api_key: none, api_base: 'http://{}/v1'",
                self.upstream
            );
            let settings = format!(
                "litellm_settings: {{ telemetry: false }}\ngeneral_settings: {{ master_key: {} }}",
                crate::common::key(0)
            );
            format!(
                "model_list: [{{ model_name: small, litellm_params: {{ {model} }} }}]\n{settings}"
            )
        }))
    }

    /// `None` where `traefik` is not on the path.
    pub fn traefik(&self, work: Work, store: &Redis) -> Option<Peer> {
        tool(&["traefik", "version"]).output().ok()?;
        let rate = if work.refuses() {
            "average = 1\nperiod = '1h'\nburst = 1"
        } else {
            "average = 1000000\nburst = 1000000"
        };
        let by = if work == Work::Callers {
            "sourceCriterion.requestHeaderName = 'X-Forwarded-For'"
        } else {
            ""
        };
        let middleware = format!(
            "[http.middlewares.limit.rateLimit]\n{rate}\n{by}\nredis.endpoints = ['127.0.0.1:{}']",
            store.port
        );
        Some(self.traefik_with(work, &middleware))
    }

    /// `middleware` is the table of one that is named `limit`.
    pub fn traefik_with(&self, work: Work, middleware: &str) -> Peer {
        let routes = format!(
            "[http.routers.all]\nrule = 'PathPrefix(`/`)'\nservice = 'u'\nmiddlewares = ['limit']\n[[http.services.u.loadBalancer.servers]]\nurl = 'http://{}'\n{middleware}\n",
            self.upstream
        );
        let routes = self.write(&format!("routes-{}.toml", free_port()), &routes);
        let quiet = "global = { checkNewVersion = false, sendAnonymousUsage = false }";
        let peer = self.start("Traefik", work, &["traefik", "--configFile"], "toml", |port| {
            format!("{quiet}\nproviders.file.filename = {routes:?}\n[entryPoints.web]\naddress = '127.0.0.1:{port}'\nforwardedHeaders.insecure = true\n")
        });
        crate::common::support::sleep(3000);
        peer
    }
}
