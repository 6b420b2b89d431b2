//! The responses that tidegate makes itself: refusals, errors and redirects.

use super::model_errors;
use super::problem::{self, Problem};
use super::template::{Template, TemplateValues};
use super::{LimitHeaders, OverLimit, Reply, put_json_text};
use crate::message::{HeaderList, HeaderSink, Name, Put, Request};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// For how many seconds a browser may remember the reply to a preflight.
const PREFLIGHT_MAX_AGE: u64 = 600;
/// gRPC's status message is percent-encoded UTF-8.
const UNSAFE_IN_GRPC_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

/// A reply that the operator wrote, in a table under `[replies]`.
#[derive(Debug)]
pub struct CustomReply {
    /// `None` is the usual status for the occasion.
    pub status: Option<u16>,
    /// The least `Retry-After`, in seconds. `None` sends no such header.
    pub min_retry_after: Option<u64>,
    /// The content type and the body. `None` is the default body.
    pub body: Option<(String, Template)>,
    /// More headers. Each replaces any of tidegate's own of that name.
    pub headers: Vec<(String, Template)>,
}

impl CustomReply {
    /// Its status as a route's `reply`.
    pub fn status_for_route(&self) -> u16 {
        self.status.unwrap_or(403)
    }
}

impl LimitHeaders<'_> {
    /// The values that a reply's template may use.
    pub fn template_values<'v>(&'v self, retry_after: u64, target: &'v str) -> TemplateValues<'v> {
        let lead = self.lead.unwrap_or_default();
        TemplateValues {
            retry_after,
            limit: lead.limit,
            remaining: lead.remaining,
            reset: lead.reset,
            window: lead.window,
            policy: lead.name,
            request_id: self.request_id.as_str(),
            target,
            over_limit: None,
        }
    }

    /// The same for a refusal.
    pub fn refusal_values<'v>(
        &'v self,
        limit: &'v OverLimit,
        retry_after: u64,
        target: &'v str,
    ) -> TemplateValues<'v> {
        TemplateValues {
            over_limit: Some(limit),
            ..self.template_values(retry_after, target)
        }
    }

    /// The reply to a request that is over a limit. `message` is that limit's own text, and `wait` is
    /// the true wait, in seconds.
    pub fn refusal(
        &self,
        custom: Option<&CustomReply>,
        limit: &OverLimit,
        message: Option<&Template>,
        wait: u64,
        target: &str,
    ) -> Reply {
        let status = custom.and_then(|custom| custom.status).unwrap_or(429);
        let retry_after = match custom {
            Some(custom) => custom.min_retry_after.map(|min| min.max(wait)),
            None => Some(wait),
        };
        let stated_wait = retry_after.unwrap_or(wait);
        let values = || self.refusal_values(limit, stated_wait, target);
        let message = message.map(|template| template.render_text(&values()));
        if self.is_grpc {
            let message = message.as_deref().unwrap_or("Too many requests.");
            return self.grpc(429, message, retry_after);
        }
        let usual_body = || self.refusal_body(status, limit, message, stated_wait);
        match custom {
            Some(custom) => self.custom(custom, status, retry_after, &values(), usual_body),
            None => self.reply(status, self.error_type(), retry_after, usual_body()),
        }
    }

    #[inline(always)]
    fn refusal_body(
        &self,
        status: u16,
        limit: &OverLimit,
        message: Option<String>,
        wait: u64,
    ) -> Vec<u8> {
        if self.api.is_some() {
            // An SDK shows only this text, so it names the limit too.
            let detail = message.unwrap_or_else(|| {
                let name = limit.usage.name;
                let mut detail = format!("This request is over the limit '{name}'. ").into_bytes();
                limit.put_detail(&mut detail, wait);
                String::from_utf8_lossy_owned(detail)
            });
            return self.error_body(&Problem::over_limit(status, detail));
        }
        let put_detail = |out: &mut Vec<u8>| match &message {
            Some(message) => put_json_text(out, message),
            None => limit.put_detail(out, wait),
        };
        problem::refusal(status, put_detail, &self.limits, self.request_id)
    }

    fn error_body(&self, problem: &Problem) -> Vec<u8> {
        match self.api {
            Some(api) => model_errors::render(api, problem, self.request_id),
            None => problem.render(self.request_id),
        }
    }

    fn error_type(&self) -> &'static str {
        match self.api {
            Some(_) => "application/json",
            None => problem::MEDIA_TYPE,
        }
    }

    /// The operator's reply. Without a body of its own, it has the usual one.
    fn custom(
        &self,
        custom: &CustomReply,
        status: u16,
        retry_after: Option<u64>,
        values: &TemplateValues,
        usual_body: impl FnOnce() -> Vec<u8>,
    ) -> Reply {
        let mut reply = match &custom.body {
            Some((content_type, template)) => {
                self.reply(status, content_type, retry_after, template.render(values))
            }
            None => self.reply(status, self.error_type(), retry_after, usual_body()),
        };
        for (name, value) in &custom.headers {
            reply.headers.replace(name, &value.render(values));
        }
        reply
    }

    /// The reply to a request that has no accepted credential. `challenge` is for `WWW-Authenticate`.
    pub fn unauthorized(
        &self,
        custom: Option<&CustomReply>,
        problem: Problem,
        challenge: &str,
        target: &str,
    ) -> Reply {
        let mut reply = match custom {
            Some(custom) if !self.is_grpc => {
                let status = custom.status.unwrap_or(problem.status);
                let usual_body = || self.error_body(&Problem { status, ..problem });
                self.custom(
                    custom,
                    status,
                    None,
                    &self.template_values(0, target),
                    usual_body,
                )
            }
            _ => self.problem(&problem, None),
        };
        let mut own_headers = custom.iter().flat_map(|custom| &custom.headers);
        if !own_headers.any(|(name, _)| name.eq_ignore_ascii_case("www-authenticate")) {
            reply.headers.add(Name::WwwAuthenticate, challenge);
        }
        reply.headers.add(Name::ExposeHeaders, "WWW-Authenticate");
        reply
    }

    /// A route's `reply`.
    pub fn of_route(&self, custom: &CustomReply, target: &str) -> Reply {
        let status = custom.status_for_route();
        let retry_after = custom.min_retry_after.filter(|&min| min > 0);
        let problem = Problem {
            status,
            ..Problem::NOT_SERVED
        };
        if self.is_grpc {
            return self.problem(&problem, retry_after);
        }
        let values = self.template_values(retry_after.unwrap_or(0), target);
        self.custom(custom, status, retry_after, &values, || {
            if status < 400 {
                Vec::new()
            } else {
                self.error_body(&problem)
            }
        })
    }

    /// The reply to a browser's preflight, which lets it send the request that it asks about.
    pub fn preflight(&self, request: &Request) -> Reply {
        let mut reply = self.reply(200, "text/plain", None, Vec::new());
        let asked = [
            (Name::AllowMethods, "access-control-request-method"),
            (Name::AllowHeaders, "access-control-request-headers"),
        ];
        for (name, question) in asked {
            for value in request.headers.named(question) {
                reply.headers.add(name, value);
            }
        }
        reply.headers.add_number(Name::MaxAge, PREFLIGHT_MAX_AGE);
        reply
    }

    /// The reply to a request that the upstream gave no response to.
    pub fn unavailable(
        &self,
        custom: Option<&CustomReply>,
        problem: Problem,
        target: &str,
    ) -> Reply {
        let Some(custom) = custom else {
            return self.problem(&problem, None);
        };
        let status = custom.status.unwrap_or(503);
        let retry_after = custom.min_retry_after.filter(|&min| min > 0);
        let problem = Problem { status, ..problem };
        if self.is_grpc {
            return self.problem(&problem, retry_after);
        }
        let values = self.template_values(retry_after.unwrap_or(0), target);
        self.custom(custom, status, retry_after, &values, || {
            self.error_body(&problem)
        })
    }

    /// A reply with an `application/problem+json` body, or its equal in gRPC or a model's API.
    pub fn problem(&self, problem: &Problem, retry_after: Option<u64>) -> Reply {
        if self.is_grpc {
            return self.grpc(problem.status, &problem.detail, retry_after);
        }
        let body = self.error_body(problem);
        let mut reply = self.reply(problem.status, self.error_type(), retry_after, body);
        if problem.status == 405 {
            reply
                .headers
                .add(Name::Allow, "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS");
        }
        if *problem == Problem::BAD_TOKEN {
            reply
                .headers
                .add(Name::WwwAuthenticate, "Bearer error=\"invalid_token\"");
            reply.headers.add(Name::ExposeHeaders, "WWW-Authenticate");
        }
        reply
    }

    /// A redirect to HTTPS. With 308, the client keeps the method and the body.
    pub fn redirect(&self, host: &[u8], port: u16, target: &str) -> Reply {
        let target = if target.starts_with('/') { target } else { "/" };
        let mut reply = self.reply(308, "text/plain", None, Vec::new());
        reply.headers.add_with(Name::Location, |url| {
            url.put("https://").put(host);
            if port != 443 {
                url.put(":").put_number(port.into());
            }
            url.put(utf8_percent_encode(target, CONTROLS).to_string());
        });
        reply
    }

    /// A gRPC client reads the outcome from the headers of a 200 with no body.
    fn grpc(&self, status: u16, message: &str, retry_after: Option<u64>) -> Reply {
        let code = match status {
            401 => "16",      // UNAUTHENTICATED
            403 => "7",       // PERMISSION_DENIED
            404 => "12",      // UNIMPLEMENTED
            413 | 429 => "8", // RESOURCE_EXHAUSTED
            500.. => "14",    // UNAVAILABLE
            _ => "13",        // INTERNAL
        };
        let mut reply = self.reply(200, "application/grpc", retry_after, Vec::new());
        reply.headers.add(Name::GrpcStatus, code);
        let message = utf8_percent_encode(message, UNSAFE_IN_GRPC_MESSAGE);
        reply.headers.add(Name::GrpcMessage, message.to_string());
        if let Some(seconds) = retry_after {
            reply
                .headers
                .add_number(Name::GrpcRetryPushback, seconds.saturating_mul(1000));
        }
        reply
    }

    /// A reply with this body, the limit headers and the CORS headers.
    pub fn reply(
        &self,
        status: u16,
        content_type: &str,
        retry_after: Option<u64>,
        body: Vec<u8>,
    ) -> Reply {
        let mut headers = HeaderList::with_capacity(16, 640);
        headers.add(Name::ContentType, content_type);
        headers.add(Name::CacheControl, "no-store");
        if let Some(seconds) = retry_after {
            headers.add_number(Name::RetryAfter, seconds);
        }
        if self.api.is_some() {
            self.add_retry_advice(status, retry_after, &mut headers);
        }
        self.add_limits(&mut headers);
        if let Some(own) = self.model_headers(None) {
            own.write(self.unix_time, &mut headers);
        }
        self.add_request_id(&mut headers);
        self.add_cors(&mut headers);
        Reply {
            status,
            headers,
            body,
        }
    }

    /// Lets a browser's script read the reply.
    fn add_cors(&self, out: &mut HeaderList) {
        if let Some(origin) = self.origin {
            out.add(Name::AllowOrigin, origin);
            out.add(Name::AllowCredentials, "true");
        }
        if self.style.cors_origins.is_empty() {
            out.add(Name::AllowOrigin, "*");
        } else {
            out.add(Name::Vary, "Origin");
        }
        out.add(Name::ExposeHeaders, &self.style.exposed);
    }
}
