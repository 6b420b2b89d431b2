//! The words of nginx, HAProxy, Envoy, Traefik and Kong, and what to write here for each.

/// Other tools' words for one thing, in lower case and without separators.
pub(super) struct Synonyms {
    words: &'static str,
    /// tidegate's key or value. Where a word has several meanings, this tells which fits the place.
    own: &'static str,
    advice: &'static str,
}

macro_rules! synonyms {
    ($($words:literal => $own:literal, $advice:literal;)*) => {
        &[$(Synonyms { words: $words, own: $own, advice: $advice }),*]
    };
}

pub(super) const KEYS: &[Synonyms] = synonyms! {
    "dryrun limitreqdryrun limitconndryrun shadowmode reportonly logonly monitor enforce enforced filterenforced"
        => "shadow", "write shadow = true in a limit";
    "whitelist allowlist allow ipwhitelist ipallowlist excludedips bypass skip"
        => "exempt", "write `exempt` under [server] for addresses that are never counted, or `unless` in a limit";
    "blacklist blocklist denylist block ipblacklist ipdenylist"
        => "deny", "write `deny` under [server]";
    "backend backends service services cluster clusters upstream"
        => "upstreams", "write [upstreams.NAME], and name it in a route's `upstream`";
    "backend backends usebackend defaultbackend service cluster proxypass reverseproxy target"
        => "upstream", "write a route's `upstream`, which names a table under [upstreams]";
    "backend backends server url urls address target targets endpoints lbendpoints loadbalancer proxypass"
        => "servers", "write an upstream's `servers`";
    "frontend frontends listen bind port entrypoint entrypoints"
        => "listeners", "write [[listeners]] with an `address`";
    "listen bind port host"
        => "address", "write address = \"HOST:PORT\" in a listener";
    "location locations router routers virtualhosts"
        => "routes", "write [[routes]]";
    "location prefix pathprefix pathbeg match rule uri uris regex saferegex"
        => "paths", "write a route's `paths`, such as [\"/api/**\"]";
    "servername domain domains authority"
        => "hosts", "write a route's `hosts`";
    "zone zones limitreq limitreqzone limitconnzone sticktable middleware middlewares plugin plugins ratelimit ratelimits ratelimiting descriptors"
        => "limits", "write [limits.NAME], and name it in a route's `limits`";
    "limit max requests average period window windowsize interval second minute hour day month requestsperunit fillinterval tokensperfill ratelimit httpreqrate"
        => "rate", "write a limit's `rate` with its period, such as \"60/min\"";
    "key by limitby keyby identifier sourcecriterion ipstrategy tracksc0 descriptor descriptors actions"
        => "per", "write a limit's `per`, such as \"address\" or \"account\"";
    "tokenbucket leakybucket slidingwindow fixedwindow windowtype type"
        => "algorithm", "write a limit's `algorithm`: \"smooth\" for a token bucket or a sliding window, or \"fixed\"";
    "maxtokens capacity bucketsize"
        => "burst", "write `burst` in a limit with algorithm = \"smooth\"";
    "limitconn maxconn inflight inflightreq amount maxrequests concurrency"
        => "concurrent", "write a limit's `concurrent`";
    "maxconn maxconnections workerconnections"
        => "connections", "write `connections` under [bounds]";
    "nodelay queue maxdelay throttling"
        => "delay", "write a route's `delay` to hold requests; without it, none is held";
    "weight hitsaddend"
        => "cost", "write `cost`";
    "status statuscode limitreqstatus denystatus errorcode errormessage errorpage"
        => "refusal", "write `refusal`, which names a table under [replies] with a `status` and a `body`";
    "setrealipfrom trustedips xffnumtrustedhops forwardedheaders"
        => "trusted_proxies", "write `trusted_proxies` under [server]";
    "realipheader"
        => "client_address", "write `client_address` under [server]";
    "redis policy strategy peers storage"
        => "store", "write [store] with a `url` to share counts";
    "faulttolerant failuremodedeny failuremodeallow failopen failclosed"
        => "on_failure", "write `on_failure` under [store]";
    "hideclientheaders enablexratelimitheaders"
        => "headers", "write a route's `headers`; [] sends none";
    "workerprocesses workers nbthread concurrency"
        => "threads", "write `threads` under [server]";
    "healthcheck healthchecks httpchk check"
        => "health", "write an upstream's `health`";
    "ssl sslcertificate certificates crt"
        => "tls", "write tls = [{ cert = \"PATH\", key = \"PATH\" }] in a listener";
    "import imports"
        => "include", "write include = [\"PATH\"] at the top of the main file";
    "errorlog loglevel"
        => "log_level", "write `log_level` under [server]";
};

pub(super) const VALUES: &[Synonyms] = synonyms! {
    "tokenbucket leakybucket bucket gcra slidingwindow sliding slidinglog rollingwindow rolling"
        => "smooth", "write \"smooth\", which is a token bucket and does the job of a sliding window";
    "fixedwindow window"
        => "fixed", "write \"fixed\"";
    "quota"
        => "calendar", "write \"calendar\"";
    "open failopen pass"
        => "allow", "write \"allow\"";
    "closed failclosed deny reject block"
        => "refuse", "write \"refuse\"";
};

/// For the words of `per`.
pub(super) const PER: &[Synonyms] = synonyms! {
    "ip clientip remoteip sourceip realip ipaddress remoteaddr binaryremoteaddr remoteaddress src source client xforwardedfor"
        => "address", "write \"address\"";
    "consumer user userid customer tenant sub"
        => "account", "write \"account\"";
    "credential apikey token"
        => "key", "write \"key\"";
    "clientid application"
        => "app", "write \"app\"";
    "servername requesthost hostname domain authority"
        => "host", "write \"host\"";
    "global all everyone service route generickey"
        => "[]", "write per = [] to count everyone together";
    "header requestheader requestheaders requestheadername hdr"
        => "header:", "write \"header:NAME\"";
    "path uri requesturi"
        => "path:", "write \"path:NAME\" for a segment, or give each path a route and a limit";
};

impl Synonyms {
    /// What to write in place of `word`, among the entries whose own word is one that `fits`.
    pub fn advice(table: &[Self], word: &str, fits: impl Fn(&str) -> bool) -> Option<&'static str> {
        let mut word = word.to_ascii_lowercase();
        word.retain(|character| character.is_alphanumeric());
        let has_word = |entry: &&Self| entry.words.split(' ').any(|own| own == word);
        let found = table.iter().filter(has_word).find(|entry| fits(entry.own));
        found.map(|entry| entry.advice)
    }
}
