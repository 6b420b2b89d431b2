//! The status page. Its files hold no data, so they need no token.

use super::respond;
use http::{HeaderValue, Response, header};

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, the type and the text of each file that the page loads.
const FILES: [(&str, &str, &str); 7] = [
    ("/page/style.css", "text/css", include_str!("style.css")),
    ("/page/api.js", SCRIPT, include_str!("api.js")),
    ("/page/dom.js", SCRIPT, include_str!("dom.js")),
    ("/page/main.js", SCRIPT, include_str!("main.js")),
    ("/page/overview.js", SCRIPT, include_str!("overview.js")),
    ("/page/panel.js", SCRIPT, include_str!("panel.js")),
    ("/page/widgets.js", SCRIPT, include_str!("widgets.js")),
];

/// Lets the page use its own files and the API, and nothing else.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'";

/// The page, under the given status.
pub(super) fn response(status: u16) -> Response<Vec<u8>> {
    let mut response = respond(
        status,
        "text/html; charset=utf-8",
        include_str!("index.html"),
    );
    let policy = HeaderValue::from_static(CONTENT_SECURITY_POLICY);
    response
        .headers_mut()
        .insert(header::CONTENT_SECURITY_POLICY, policy);
    response
}

/// The style sheet or a script, if that is what the path names.
pub(super) fn file(path: &str) -> Option<Response<Vec<u8>>> {
    let (_, content_type, text) = FILES.iter().find(|(own, ..)| *own == path)?;
    Some(respond(200, content_type, *text))
}
