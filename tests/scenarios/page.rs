//! The status page in Chromium, under live traffic. The steps of each job are in `page.mjs`.

use crate::mcp::call;
use crate::operator::{TOOLS, refusal_id};
use crate::support::model::model_server;
use crate::support::*;

const TRUSTING: &str = "server.trusted_proxies = ['127.0.0.1']";

fn drive(site: &Site, job: &str, arguments: &[&str]) {
    let admin = format!("http://{}/", site.admin_address());
    output(tool(&["page.mjs", job, &admin, TOKEN, &site.url("")]).args(arguments));
}

fn start(file: &str) -> Site {
    Site::start(&format!("{TRUSTING}\n{file}"))
}

#[test]
fn it_works_by_keyboard_keeps_text_as_text_and_survives_a_mistyped_token() {
    let site = Site::start(TOOLS);
    let request = post("/", call("<img src=x onerror=alert(1)>"));
    drive(&site, "keyboard", &[&refusal_id(&site, &request)]);
    assert_eq!(site.send(&request).status_and_usage(), (200, 2, 1));
}

#[test]
fn a_caller_is_blocked_and_unblocked_and_a_ban_is_lifted_there() {
    let limit = one_limit("rate = '2/h'\nper = 'account'\nban = { after = 3, for = '60h' }");
    drive(&start(&limit), "block", &[]);
}

#[test]
fn any_exact_name_leads_to_its_usage_after_a_restart_and_from_another_node() {
    let redis = Redis::start();
    let file = format!(
        "{TRUSTING}
         limits.accounts = {{ rate = '9/h', per = ['account', 'app'] }}
         limits.keys = {{ rate = '8/h', per = 'key' }}
         routes = [{{ paths = '/**', limits = ['accounts', 'keys'] }}]\n{}",
        redis.table()
    );
    let mut nodes = crate::fleet_view::fleet(2, &file);
    nodes[0].statuses(&get("/").bearer("bob"), 4);
    nodes[0].restart();
    for key in ["ann-laptop", "ann-phone"] {
        nodes[1].send(&get("/").bearer(key));
    }
    for address in ["2001:db8::1", "2001:db8::2", "2001:db8::2"] {
        nodes[1].send(&get("/").header("X-Forwarded-For", address));
    }
    drive(&nodes[0], "search", &[]);
}

#[test]
fn a_row_opens_and_resets_its_own_counter() {
    let keys = keys_file(&[
        ("odd", "account = '10.9.8.7'"),
        ("a", "account = 'x'"),
        ("b", "account = 'x'"),
    ]);
    let keys = keys.replace("name = 'b'", "name = 'a'");
    let file = format!(
        "{TRUSTING}
         limits.accounts = {{ rate = '1/h', per = 'account' }}
         limits.keys = {{ rate = '1/h', per = 'key' }}
         routes = [{{ paths = '/keys', limits = 'keys' }}, {{ paths = '/**', limits = 'accounts' }}]"
    );
    let site = Site::prepare(Upstream::start(), &file, &[("keys.toml", &keys)]).started();
    drive(&site, "reset", &[]);
}

#[test]
fn a_dead_upstream_never_shows_as_healthy_and_a_failed_request_is_explained() {
    let site = start(&format!(
        "upstreams.default.servers = 'http://127.0.0.1:{}'\ndefaults.request_id_header = 'X-Id'",
        free_port()
    ));
    drive(&site, "upstream", &[]);
}

#[test]
fn a_thousand_routes_have_true_totals_and_each_can_be_found() {
    let route = |number| {
        format!(
            "limits.l{number}.rate = '99/h'\n[[routes]]\nname = 'r{number}'\npaths = '/{number}'\nlimits = 'l{number}'\n"
        )
    };
    let routes: Vec<_> = (0..1000).map(route).collect();
    let (limits, routes): (String, String) = routes
        .iter()
        .map(|text| text.split_at(text.find("[[").unwrap()))
        .unzip();
    let site = start(&(limits + &routes));
    drive(&site, "routes", &[]);
    assert_has(&site.ask(&["top"]), "the busiest of 1,001 routes");
    assert_has(&site.ask(&["top", "--route", "r999"]), "r999");
}

#[test]
fn an_unblock_says_how_far_it_reached_and_a_frozen_tidegate_is_plainly_stale() {
    let redis = Redis::start();
    let site = start(&redis.table());
    site.wait_for_metric("store_up", 1);
    site.ask(&["block", "192.0.2.1"]);
    let ids = [redis.process().id(), site.process().id()].map(|id| id.to_string());
    drive(&site, "outage", &[&ids[0], &ids[1]]);
}

#[test]
fn an_open_caller_is_live_and_marked_and_traffic_disturbs_no_click_selection_or_focus() {
    let name = "n".repeat(62);
    let keys = keys_file(&[("long", &format!("account = '{name}'"))]);
    let file = format!(
        "{TRUSTING}
         server.state_dir = 'state'
         limits.{name} = {{ rate = '100000/60h', per = 'account' }}
         limits.trial = {{ rate = '1/h', per = 'account', shadow = true }}
         routes = [{{ name = '{name}', paths = '/**', limits = ['{name}', 'trial'] }}]"
    );
    let site = Site::prepare(Upstream::start(), &file, &[("keys.toml", &keys)]).started();
    drive(&site, "live", &[&name]);
}

#[test]
fn it_shows_quotas_tokens_and_crawlers() {
    let file = "
        server.state_dir = 'state'
        crawlers.bytespider.user_agent = 'Bytespider'
        limits.monthly = { rate = '100/month', algorithm = 'calendar', per = 'account' }
        routes = [{ name = 'chat', paths = '/**', limits = 'monthly', llm.models = ['small'] }]";
    let site = Site::before(model_server(), file);
    let body = r#"{"model":"small","messages":[{"role":"user","content":"Hello"}]}"#;
    let chat = post("/v1/chat/completions", body).header("User-Agent", "Bytespider");
    assert_eq!(site.passes(&chat.bearer("bob"), 3), 3);
    drive(&site, "customers", &[]);
}
