//! The configuration file as it is written, before any value is checked.
//!
//! These types are also the source of the JSON Schema, so editors show their doc comments to users.

use super::values::{Either, Items, Scalar, Secret, Spanned, Words};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

type Text = Spanned<String>;
type List = Spanned<Words>;
type Number = Spanned<u64>;
/// Tables or values by name, in the file's order.
pub type Named<T> = IndexMap<Text, T>;
/// A list of addresses, ranges and sources of them.
pub type Addresses = Spanned<Items<Either<Location>>>;
/// A source, or its path or URL alone.
pub type PathOrLocation = Spanned<Either<Location>>;
type Value = Spanned<Scalar>;

/// Declares tables whose keys may all be left out, and which take no others.
macro_rules! tables {
    ($($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $key:ident: $type:ty,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, expecting = "a table")]
        pub struct $name {
            $($(#[$doc])* #[serde(default)] pub $key: $type,)*
        }
    )*};
}

tables! {
    /// The configuration of tidegate. Paths are relative to the file.
    File {
        /// Files with more routes, limits, replies, upstreams and tests, such as "teams/*.toml". Their routes come first.
        include: Option<List>,
        /// Settings of the whole process.
        server: Server,
        /// Bounds on sizes, timeouts and connections.
        bounds: Bounds,
        /// The addresses on which callers connect.
        listeners: Vec<Spanned<Listener>>,
        /// "default" serves the routes that name no upstream, and unmatched requests.
        upstreams: Named<Upstream>,
        /// Where requests carry keys and tokens, and how those are checked.
        credentials: Credentials,
        /// Shares the counts between nodes. Without it, each node counts alone.
        store: Option<Spanned<Store>>,
        /// Posts events to a URL. Without it, they are logged.
        events: Option<Spanned<Events>>,
        /// The crawlers that limits and routes can tell apart.
        crawlers: Named<Crawler>,
        /// Route keys for every route that does not set them itself.
        defaults: Spanned<Route>,
        /// A limit's name is the policy's name in the IETF headers.
        limits: Named<Limit>,
        /// A request takes the first route that matches it.
        routes: Vec<Spanned<Route>>,
        /// Custom responses, which routes and limits refer to by name.
        replies: Named<Reply>,
        /// Requests, and what must happen to them. `tidegate check` runs them.
        tests: Vec<Spanned<Test>>,
    }

    IncludedFile {
        routes: Vec<Spanned<Route>>,
        limits: Named<Limit>,
        replies: Named<Reply>,
        upstreams: Named<Upstream>,
        tests: Vec<Spanned<Test>>,
    }

    Test {
        /// What a failure calls it. Default: its request.
        name: Option<Text>,
        /// A method and a URL or a path, such as "GET https://example.com/api/items".
        request: Option<Text>,
        /// The request's headers.
        headers: Named<Text>,
        /// The request's body.
        body: Option<Text>,
        /// The peer's address. Default: "203.0.113.1".
        from: Option<Text>,
        /// Takes the request to have a valid token of this caller.
        caller: Option<Spanned<TestCaller>>,
        /// The status with which the upstream responds. Default: 200.
        upstream_status: Option<Number>,
        /// The name of the route that it must take, or "unmatched".
        route: Option<Text>,
        /// The name of the upstream that this route must have.
        upstream: Option<Text>,
        /// So many must pass in a row, and the next must not. It may be "unlimited".
        passes: Option<Value>,
        /// The name of a limit that must refuse the last request.
        refused_by: Option<Text>,
        /// The status that the last request must get.
        status: Option<Number>,
    }

    TestCaller {
        /// Its account.
        account: Option<Value>,
        /// Its app.
        app: Option<Value>,
        /// Its plan.
        plan: Option<Value>,
        /// The other claims of its token.
        claims: Named<Value>,
    }

    Server {
        /// Default: the cores available. Needs a restart.
        threads: Option<Number>,
        /// The address of /metrics, /healthz and /readyz, such as "127.0.0.1:9090". Needs a restart.
        admin: Option<Text>,
        /// A file with a token, or two on a line each. It turns on the operator's API and page.
        admin_token_file: Option<Text>,
        /// The proxies that may report the client IP: addresses, ranges, "unix", { file = "PATH" }
        /// or { url = "URL" }.
        trusted_proxies: Addresses,
        /// The header in which trusted proxies report the client IP. Default: "x-forwarded-for".
        client_address: Option<Text>,
        /// Other headers that the trusted proxies overwrite.
        trusted_headers: Option<List>,
        /// Files in MaxMind's format, for counting by network or by country.
        networks: Networks,
        /// The hosts of `per = "host"`. Each entry is one host.
        hosts: Option<List>,
        /// Callers who get 403 before all else.
        deny: Addresses,
        /// Callers who are never counted.
        exempt: Addresses,
        /// Limits that guard every request, matched or not.
        limits: Option<List>,
        /// The live counters to make room for, at 48 bytes each. Default: 1000000. Needs a restart.
        max_keys: Option<Number>,
        /// Where counts outlive a restart. Default: systemd's STATE_DIRECTORY. Needs a restart.
        state_dir: Option<Text>,
        /// "stdout" or a file, for JSON lines.
        access_log: Option<Text>,
        /// Which requests the access log holds. Default: "all".
        access_log_requests: Option<Logged>,
        /// The least severe lines that tidegate's own log holds. Default: "info".
        log_level: Option<LogLevel>,
        /// The fast path for plain requests. Default: true.
        express: Option<bool>,
        /// Holds an address's refusals for up to a second, after 100 in a second. Default: true.
        pace_refusals: Option<bool>,
        /// Reload when a file is saved; false reloads on SIGHUP only. Default: true.
        watch: Option<bool>,
        /// What happens after SIGTERM.
        shutdown: Shutdown,
    }

    /// Where a list comes from: a file, or a URL.
    Location {
        /// A file, which is read again when it is saved.
        file: Option<Text>,
        /// A URL, which is fetched in the background.
        url: Option<Text>,
        /// The time between fetches. Default: "1min", and "5min" for a key set.
        every: Option<Text>,
        /// A token for the URL: text, { env = "NAME" } or { file = "PATH" }.
        bearer: Option<Secret>,
    }

    Events {
        /// Where events are posted, as Standard Webhooks.
        url: Option<Text>,
        /// The signing secret, "whsec_" and base64: text, { env = "NAME" } or { file = "PATH" }.
        secret: Option<Secret>,
    }

    Shutdown {
        /// How long to serve on, unready, after SIGTERM. Default: "0s".
        delay: Option<Text>,
        /// How long requests may then take to finish. Default: "10s".
        grace: Option<Text>,
    }

    Bounds {
        /// The largest request head. Default: "64KiB".
        head: Option<Value>,
        /// The time for a whole head, and for a handshake. Default: "10s".
        head_timeout: Option<Text>,
        /// How long a keep-alive connection may be idle. Default: "75s".
        idle: Option<Text>,
        /// How long a caller may pause within a body, either way. Default: "60s".
        pause: Option<Text>,
        /// The slowest that a body may arrive while it is held, after one `pause`. Default: "1KiB/s".
        min_rate: Option<Value>,
        /// The total memory held for callers. Default: 64 KiB for each file descriptor, at least 256 MiB, and at most half of the memory.
        memory: Option<Value>,
        /// How much of `memory` one address may use. Default: "32MiB".
        memory_per_address: Option<Value>,
        /// How much of `memory` one HTTP/2 connection may use, besides one body. Default: "16MiB".
        memory_per_connection: Option<Value>,
        /// The total size of the bodies held at once, to read MCP calls, calls of models or a field. Default: "256MiB".
        inspected: Option<Value>,
        /// How much of `inspected` one address may use. Default: an eighth.
        inspected_per_address: Option<Value>,
        /// The most connections open at once. Default: seven eighths of the file descriptor limit.
        connections: Option<Number>,
        /// The most connections from one untrusted address. Default: two thirds of `connections`.
        connections_per_address: Option<Number>,
        /// Under one limit, the most counters that a caller may open by names of its own, such as tools. Default: 256.
        counters_per_caller: Option<Number>,
    }

    Listener {
        /// "0.0.0.0:443", "[::]:443" or "unix:PATH". Needs a restart.
        address: Option<Text>,
        /// Certificates, chosen by SNI. The first is the fallback.
        tls: Option<Spanned<Vec<Spanned<Certificate>>>>,
        /// Obtains and renews a certificate, in place of `tls`.
        acme: Option<Spanned<Acme>>,
        /// Expect a PROXY protocol header, v1 or v2, from a trusted proxy.
        proxy_protocol: Option<Spanned<bool>>,
        /// Accept only trusted proxies.
        trusted_only: Option<Spanned<bool>>,
        /// Redirect every request to this scheme.
        redirect: Option<Spanned<Redirect>>,
        /// Forward nothing, and tell this kind of proxy whether each of its requests may pass.
        decide_for: Option<Spanned<super::DecideFor>>,
    }

    Certificate {
        /// A PEM file with the chain, the server's own certificate first.
        cert: Option<Text>,
        /// A PEM file with the private key.
        key: Option<Text>,
    }

    Acme {
        /// The names that the certificate is for. Wildcards are not possible.
        domains: Option<List>,
        /// The contact address for the certificate authority.
        email: Option<Text>,
        /// The URL of the ACME directory. Default: Let's Encrypt.
        directory: Option<Text>,
        /// A PEM file with the root of a private directory.
        ca_file: Option<Text>,
    }

    Upstream {
        /// URLs that start with http://, https://, h2c:// or unix:
        servers: Option<List>,
        /// The Host to send. Default: the caller's.
        host: Option<Text>,
        /// A PEM file with the roots for https, or the server's own certificate. Default: the system's roots.
        ca_file: Option<Text>,
        /// The name that an https server's certificate must have. Default: the host in its URL.
        tls_name: Option<Text>,
        /// Headers to send in place of the caller's: text with ${account} and the like, or a secret.
        headers: Named<Secret>,
        /// Turns on health checks.
        health: Option<Health>,
        /// How long to wait for the upstream.
        timeouts: Timeouts,
    }

    Health {
        /// A server is healthy while this path returns 2xx or 3xx. Default: "/".
        path: Option<Text>,
        /// The time between checks. Default: "5s".
        every: Option<Text>,
    }

    Timeouts {
        /// The time to connect. Default: "5s".
        connect: Option<Text>,
        /// The time until the response's head arrives. Default: "5min".
        response: Option<Text>,
        /// The longest pause within a response's body, or a tunnel. Default: "1h".
        idle: Option<Text>,
        /// How long an unused connection is kept. Keep it under the upstream's own. Default: "1500ms".
        reuse: Option<Text>,
    }

    Credentials {
        /// "bearer", "basic", "header:NAME", "query:NAME", "cookie:NAME". Default: bearer and header:x-api-key.
        from: Option<List>,
        /// The [[keys]], as `tidegate key` prints them or as JSON: a file, or { url = "URL" }.
        keys_file: Option<PathOrLocation>,
        introspect: Option<Spanned<Introspect>>,
        jwt: Option<Spanned<Jwt>>,
    }

    /// Asks an identity server about tokens (RFC 7662).
    Introspect {
        /// The URL of the introspection endpoint.
        url: Option<Text>,
        /// The client that tidegate authenticates as. It needs `client_secret`.
        client_id: Option<Text>,
        /// The client's secret: text, { env = "NAME" } or { file = "PATH" }.
        client_secret: Option<Secret>,
        /// A token must name one of these. Default: any token that is active.
        audience: Option<List>,
        /// Which claims name the account, the app and the plan.
        claims: Claims,
        /// How long its response is used before asking again. Default: "1min".
        cache: Option<Text>,
        /// The longest wait for the identity server. Default: "1s".
        timeout: Option<Text>,
    }

    /// Verifies tokens signed with RS256 to RS512, PS256 to PS512, ES256, ES384 or EdDSA.
    Jwt {
        /// The key set: a URL or a file.
        jwks: Option<PathOrLocation>,
        /// A token's `iss` must be one of these.
        issuer: Option<List>,
        /// A token must name one of these.
        audience: Option<List>,
        /// Which claims name the account, the app and the plan.
        claims: Claims,
    }

    Claims {
        /// The claim that names the account. Default: "sub".
        account: Option<String>,
        /// The claim that names the app. Default: the first of client_id, azp, cid and appid that
        /// the token has.
        app: Option<String>,
        /// The claim that names the plan. Default: "plan".
        plan: Option<String>,
        /// The claim that `audience` is compared with. Default: "aud".
        audience: Option<String>,
    }

    Store {
        /// redis://HOST:PORT/DB or rediss://; for Sentinel or Cluster, one or more of their nodes.
        url: Option<List>,
        /// The name of the master that the Sentinels in `url` watch.
        sentinel: Option<Text>,
        /// Whether `url` names a Cluster.
        cluster: Option<Spanned<bool>>,
        /// The user to log in as.
        username: Option<String>,
        /// The password: text, { env = "NAME" } or { file = "PATH" }.
        password: Option<Secret>,
        /// A PEM file with the roots for rediss://. Default: the system's.
        ca_file: Option<Text>,
        /// A PEM file with the certificate that the store wants of its clients.
        cert: Option<Text>,
        /// A PEM file with its private key.
        key: Option<Text>,
        /// The start of every key. Default: "tidegate:".
        prefix: Option<Text>,
        /// The longest that a request waits for the store. Default: "50ms".
        timeout: Option<Text>,
        /// What shared limits do while the store cannot be reached. Default: "local".
        on_failure: Option<super::OnFailure>,
    }

    Limit {
        /// "120/min", "100/10s", "1000/day" or "unlimited".
        rate: Option<Value>,
        /// Requests in flight at once, in place of a rate.
        concurrent: Option<Value>,
        /// address, host, key, account, app, tool, model, crawler, asn, country, or header:, claim:, path:, query:, cookie: or body: and a name. Default: "address"; [] is everyone together.
        per: Option<List>,
        /// The rate, per address, of callers who lack those values. Default: the same rate.
        anonymous: Option<Value>,
        /// A rate for each plan.
        plans: Named<Spanned<Scalar>>,
        /// Rates for particular callers. The first that fits wins over the plan and the rate.
        overrides: Vec<Spanned<Override>>,
        /// Applies the limit only to these requests.
        when: Option<Spanned<When>>,
        /// Does not apply the limit to these requests.
        unless: Option<Spanned<When>>,
        /// How requests are counted over time. Default: "fixed".
        algorithm: Option<Spanned<Algorithm>>,
        /// For "smooth": the most at once. Default: the rate's count.
        burst: Option<Number>,
        /// For "calendar", such as "Europe/Paris". Default: "UTC".
        timezone: Option<Text>,
        /// IPv4 callers in one network of this prefix length count as one address. Default: 32.
        ipv4_prefix: Option<Number>,
        /// IPv6 callers in one network of this prefix length count as one address. Default: 64.
        ipv6_prefix: Option<Number>,
        /// Count and report, but refuse nobody and show no header.
        shadow: bool,
        /// False keeps the counts on each node. Default: true where there is a store.
        shared: Option<Spanned<bool>>,
        /// Only responses with these statuses stay charged, such as [401, 403].
        count_status: Option<Spanned<Items<Scalar>>>,
        /// Responses with these statuses are refunded, such as ["5xx"].
        refund_status: Option<Spanned<Items<Scalar>>>,
        /// The header in which the upstream names the real cost.
        cost_header: Option<Text>,
        /// A reply's name. It wins over the route's.
        refusal: Option<Text>,
        /// On an MCP route, applies the limit only to calls of these tools. * is any text.
        tools: Option<List>,
        /// What it counts. Default: "requests".
        unit: Option<Spanned<crate::llm::Unit>>,
        /// Applies the limit only to calls of these language models. * is any text.
        models: Option<List>,
        /// False counts plain tokens, whatever the route's `weights`. Default: true.
        weighted: Option<Spanned<bool>>,
        /// What each request or call is charged. It wins over the route's.
        cost: Option<Number>,
        /// The text of its refusals: in the default body, a tool error or a model's error.
        message: Option<Text>,
        /// For "calendar": the shares of the allowance at which an event is sent, such as [0.8, 1.0].
        warn_at: Option<Spanned<Items<f64>>>,
        /// Bans a caller who keeps asking before its wait is over.
        ban: Option<Spanned<Ban>>,
    }

    Networks {
        /// A .mmdb file that gives each address its autonomous system.
        asn: Option<Text>,
        /// A .mmdb file that gives each address its country.
        country: Option<Text>,
    }

    Crawler {
        /// Words of which its User-Agent contains one, in any letter case.
        user_agent: Option<List>,
        /// The addresses that it comes from. Without them, it is unverified.
        addresses: Addresses,
    }

    Ban {
        /// The strikes that lead to a ban. A strike is a refused request that did not wait.
        after: Option<Number>,
        /// The time in which they must come. Default: "10min".
        within: Option<Text>,
        /// The length of the first ban. Each further one is twice as long. Default: "10min".
        r#for: Option<Text>,
        /// The longest ban. So long without a ban also forgives. Default: "1day".
        up_to: Option<Text>,
    }

    Override {
        /// The account that this override is for.
        account: Option<Scalar>,
        /// The app that this override is for. With `account`, both must fit.
        app: Option<Scalar>,
        /// The name of the key that this override is for.
        key: Option<Scalar>,
        /// The addresses that this override is for.
        addresses: Addresses,
        /// The rate of these callers, or "unlimited".
        rate: Option<Value>,
        /// Their requests in flight at once, for a `concurrent` limit.
        concurrent: Option<Value>,
        /// Their burst, for a "smooth" limit.
        burst: Option<Number>,
        /// When the override ends: a date, which is its start in UTC, or a time with its offset.
        until: Option<Value>,
        /// In place of the keys above, a file of [[overrides]].
        file: Option<Text>,
        /// In place of the keys above, a URL that serves [[overrides]].
        url: Option<Text>,
        /// The time between fetches of `url`. Default: "1min".
        every: Option<Text>,
        /// A token for `url`.
        bearer: Option<Secret>,
    }

    OverridesFile {
        overrides: Option<Vec<Spanned<Override>>>,
    }

    /// A request fits if all the keys hold.
    When {
        /// A header that the request must have.
        header: Option<Text>,
        /// A query parameter that it must have.
        query: Option<Text>,
        /// That one's value must contain one of these, in any letter case. Default: any value will do.
        contains: Option<List>,
        /// The caller's address must be among these.
        addresses: Option<Addresses>,
        /// Whether it must have no accepted credential, or must have one.
        anonymous: Option<bool>,
        /// "verified", "unverified", "impostor", or the name of a crawler, which no impostor fits.
        crawler: Option<Spanned<Items<Scalar>>>,
        /// Numbers of autonomous systems.
        asn: Option<Spanned<Items<Scalar>>>,
        /// Countries, such as "DE".
        country: Option<Spanned<Items<Scalar>>>,
    }

    Route {
        /// What metrics and logs show. Default: the first path.
        name: Option<Text>,
        /// One star stays within a segment; two span any number of segments, or none.
        paths: Option<List>,
        /// The methods to match. GET includes HEAD. Default: all.
        methods: Option<List>,
        /// The hosts to match, such as "example.com" or "*.example.com". Default: all.
        hosts: Option<List>,
        /// Only requests that ask for this media type by name.
        accept: Option<Text>,
        /// Only these requests.
        when: Option<Spanned<When>>,
        /// Not these requests.
        unless: Option<Spanned<When>>,
        /// A reply's name. tidegate sends that, and forwards nothing.
        reply: Option<Text>,
        /// The name of the upstream to forward to. Default: "default".
        upstream: Option<Text>,
        /// The names of the limits that each request is charged to.
        limits: Option<List>,
        /// What each request is charged. Default: 1.
        cost: Option<Number>,
        /// Holds a request, in place of refusing it, if its limits would allow it within this time.
        delay: Option<Text>,
        /// A reply's name. Default: 429 with application/problem+json.
        refusal: Option<Text>,
        /// A reply's name, for when the upstream gives no response. Default: 502 or 504.
        unavailable: Option<Text>,
        /// A request with no accepted credential gets 401, and is not forwarded. Default: false.
        require_credential: Option<Spanned<bool>>,
        /// A reply's name, for such a request. Default: 401 with application/problem+json.
        unauthorized: Option<Text>,
        /// The largest body, where a limit counts by one of its fields. Default: "8MiB".
        max_body: Option<Value>,
        /// Origins that may read tidegate's replies with cookies.
        cors_origins: Option<List>,
        /// A 2xx or 304 from the upstream proves a credential that tidegate does not know.
        trust_upstream: Option<bool>,
        /// Respond with the caller's own usage and activity, free of charge.
        usage: Option<bool>,
        /// "ratelimit", "ietf", "ietf-12", "x-ratelimit", "x-ratelimit-epoch", "openai", "anthropic". Default: the first two.
        headers: Option<List>,
        /// The header that carries each request's id.
        request_id_header: Option<Text>,
        mcp: Option<Mcp>,
        llm: Option<Llm>,
    }

    /// Reads calls of language models. A route whose limits count tokens or models does so anyway.
    Llm {
        /// What `per = "model"` and the metrics tell apart. * is any text. All others are one more.
        models: Option<List>,
        /// The output tokens to assume where a request states no maximum. Default: 1024.
        reserve: Option<Number>,
        /// The units that a token costs, by model. An unlisted model has the highest.
        weights: Named<Weights>,
        /// The largest request body. Default: "32MiB".
        max_body: Option<Value>,
    }

    Weights {
        /// Default: 1.
        input: Option<Spanned<f64>>,
        /// Default: 1.
        output: Option<Spanned<f64>>,
        /// For input that came from a cache. Default: that of other input.
        cached: Option<Spanned<f64>>,
    }

    /// Counts the JSON-RPC calls in the body, in place of requests.
    Mcp {
        /// The methods that cost. * is any text. Default: ["tools/call"].
        count: Option<List>,
        /// Whether a refused call gets a tool error or an HTTP error. Default: "tool-error".
        refuse: Option<Refuse>,
        /// The text of a tool error.
        message: Option<Text>,
        /// The cost of a call, by tool. * is any text. Default: the route's cost.
        tool_costs: Named<Number>,
        /// The largest request body. Default: "8MiB".
        max_body: Option<Value>,
    }

    Reply {
        /// More headers. Their values may have the variables of the body.
        headers: Named<Text>,
        /// The HTTP status. Default: 429, 401 as `unauthorized`, 503 as `unavailable`, or 403 as `reply`.
        status: Option<Number>,
        /// The media type of `body`. Default: "application/json".
        content_type: Option<Text>,
        /// The smallest Retry-After to send, in seconds, or false for no header. Default: the true
        /// wait.
        retry_after: Option<Value>,
        /// May use ${retry_after}, ${limit}, ${remaining}, ${reset}, ${window}, ${detail}, ${policy}, ${request_id} and ${path}.
        body: Option<Text>,
    }

    KeysFile {
        keys: Option<Vec<Spanned<Key>>>,
    }

    Key {
        /// The SHA-256 of the key, in hex.
        sha256: Option<Text>,
        /// What logs and overrides call the key. Default: the first eight digits of its hash.
        name: Option<Scalar>,
        /// The account that the key belongs to.
        account: Option<Scalar>,
        /// The app that the key is for.
        app: Option<Scalar>,
        /// The plan, which picks a rate from a limit's `plans`.
        plan: Option<Scalar>,
        /// When the key stops being known: a date, which is its start in UTC, or a time with its offset.
        expires: Option<Value>,
    }
}

/// Declares the words that a key may take. Each is written in kebab case in the file.
macro_rules! choices {
    ($($name:ident { $($choice:ident),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($choice),* }
    )*};
}

choices! {
    Algorithm { Fixed, Smooth, Calendar }
    Refuse { ToolError, Http }
    Redirect { Https }
    LogLevel { Error, Warn, Info, Debug }
    Logged { All, Refused }
}
