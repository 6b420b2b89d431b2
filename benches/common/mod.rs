//! What the benchmarks share.
#![allow(dead_code, reason = "each benchmark uses a part")]

#[path = "../../tests/scenarios/support/mod.rs"]
pub mod support;

use std::time::Instant;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Whether the command line leaves this case in.
pub fn is_wanted(case: &str) -> bool {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    words.is_empty() || words.iter().any(|word| case.contains(word.as_str()))
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

pub fn row(cells: &[&str]) {
    println!("| {} |", cells.join(" | "));
}

/// Starts a Markdown table.
pub fn heading(cells: &[&str]) {
    println!();
    row(cells);
    println!("|{}", "---|".repeat(cells.len()));
}

/// A file whose limit nobody reaches. It has no admin token, and so keeps no activity.
pub fn open_file(upstream: &str, server: &str, limit: &str, route: &str) -> String {
    let rate = if limit.starts_with("rate =") { "" } else { "rate = '1000000000/min'" };
    format!(
        "[server]\nadmin = '127.0.0.1:0'\ntrusted_proxies = ['127.0.0.1']\n{server}\n[[listeners]]\naddress = '127.0.0.1:0'\n\
         [upstreams.default]\nservers = '{upstream}'\n[credentials]\nkeys_file = 'keys.toml'\n{}{route}\n",
        support::one_limit(&format!("{rate}\n{limit}"))
    )
}

/// `key-0`, `key-1` and so on, each padded to the length of a real key.
pub fn key(place: usize) -> String {
    format!("key-{place:031}")
}

pub fn keys(count: usize) -> String {
    (0..count).map(|place| support::keys_file(&[(&key(place), &format!("account = 'account-{place}'"))])).collect()
}

pub fn address(place: usize) -> std::net::Ipv4Addr {
    (0x0b00_0000 + place as u32).into()
}
