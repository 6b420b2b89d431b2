//! A real nginx, Traefik, Caddy or HAProxy, on what `tidegate snippet` printed or on a test's settings.

use super::{Process, free_port, output, tool, wait_for_port};
use std::net::SocketAddr;
use std::process::Command;

/// The proxy in front of tidegate.
pub struct Front {
    pub address: SocketAddr,
    pub process: Process,
    _directory: tempfile::TempDir,
}

impl Front {
    /// `snippet` is that command, up to its `--port`. `edit` may change what it prints. `prefix` goes
    /// before the proxy's own command.
    pub fn start(
        proxy: &str,
        snippet: &mut Command,
        edit: impl FnOnce(String) -> String,
        prefix: &[&str],
    ) -> Self {
        let port = free_port();
        let text = edit(output(snippet.args(["--port", &port.to_string()])));
        Self::launch(proxy, tool(&[prefix, &[proxy]].concat()), port, &text)
    }

    /// Runs `command`, which is that proxy, on the settings in `text`. They make it listen on `port`.
    pub fn launch(proxy: &str, mut command: Command, port: u16, text: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let write =
            |name: &str, text: &str| std::fs::write(directory.path().join(name), text).unwrap();
        match proxy {
            "nginx" => {
                let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                    .map(|kind| format!("{kind}_temp_path {kind};"));
                let main = "daemon off; master_process off; pid pid; error_log stderr; events { worker_connections 4096; }";
                write(
                    "nginx.conf",
                    &format!(
                        "{main} http {{ access_log off; {}\n{text} }}",
                        paths.concat()
                    ),
                );
                command.args(["-e", "stderr", "-p", ".", "-c", "nginx.conf"]);
            }
            "haproxy" => {
                write("haproxy.cfg", &format!("{text}\n"));
                command.args(["-db", "-f", "haproxy.cfg"]);
            }
            "caddy" => {
                write(
                    "Caddyfile",
                    &format!(
                        "{{\nadmin off\npersist_config off\ndefault_bind 127.0.0.1\n}}\n{text}"
                    ),
                );
                command.arg("run").env("XDG_DATA_HOME", directory.path());
            }
            _ => {
                write("routes.yml", &format!("{text}\n"));
                command.args([
                    "--global.checkNewVersion=false",
                    "--global.sendAnonymousUsage=false",
                    "--log.level=INFO",
                ]);
                command.arg(format!("--entryPoints.web.address=127.0.0.1:{port}"));
                command.arg(format!(
                    "--providers.file.filename={}",
                    directory.path().join("routes.yml").display()
                ));
            }
        }
        let process = Process::start(command.current_dir(&directory));
        wait_for_port(port);
        let address = ([127, 0, 0, 1], port).into();
        // Traefik listens before it has its routes.
        let probe = super::get("/ready").from("127.0.0.254");
        super::eventually("the proxy's routes", || {
            let response = super::Client::connect(address, probe.source).send(&probe);
            (response.text() != "404 page not found\n").then_some(())
        });
        Self {
            address,
            process,
            _directory: directory,
        }
    }
}
