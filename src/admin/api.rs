//! The operator's API, which the status page and the commands in `cli/operator.rs` call.
//!
//! Arguments are in the query string, and every response is JSON.

use super::fleet::{Answers, ask_all, name_of};
use super::overview::overview;
use super::question::Question;
use super::usage::usage;
use super::{Node, blocks, callers};
use crate::address::AddressRange;
use crate::clock::{SECOND, Span};
use crate::config::duration;
use crate::gate::CounterQuery;
use http::Method;
use serde_json::{Value, json};

/// Why a call failed.
#[derive(Debug)]
pub(super) struct ApiError {
    /// The HTTP status of the response.
    pub status: u16,
    /// What went wrong and what to do about it, for the operator.
    pub message: String,
}

impl ApiError {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
        }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(400, message)
    }

    /// No node has found the thing. It adds which nodes did not look.
    pub fn not_found(message: impl Into<String>, answers: &Answers) -> Self {
        let mut message = message.into();
        if let Some(gap) = answers.gap() {
            message += &format!("; {gap}");
        }
        Self::new(404, message)
    }
}

type Result<T> = std::result::Result<T, ApiError>;

/// Carries out one call, and gives its JSON. The admin token must have been checked already.
pub(super) async fn handle(
    node: &'static Node,
    method: &Method,
    path: &str,
    query: &str,
) -> Result<String> {
    let query = Query::parse(query);
    let expected = match path {
        "/api/status" | "/api/find" | "/api/inspect" | "/api/why" | "/api/usage" => Method::GET,
        "/api/reset" | "/api/block" | "/api/unblock" | "/api/unban" => Method::POST,
        _ => return Err(ApiError::new(404, "there is no such path")),
    };
    if *method != expected {
        return Err(ApiError::new(405, format!("use {expected}")));
    }
    let value = match path {
        "/api/usage" => {
            let (limit, period) = (query.required("limit")?, query.optional("period"));
            return usage(node, limit, period, query.number("top")?).await;
        }
        "/api/status" => status(node, &query).await,
        "/api/find" => callers::find(node, query.required("text")?).await,
        "/api/inspect" => callers::inspect(node, query.counter()?).await?,
        "/api/reset" => callers::reset(node, query.counter()?).await?,
        "/api/why" => why(node, query.required("id")?.trim()).await?,
        "/api/block" => {
            let span = query.block_duration()?;
            blocks::block(node, query.address_range()?, span).await?
        }
        "/api/unblock" => blocks::unblock(node, query.address_range()?).await?,
        _ => blocks::unban(node, query.required("id")?)?,
    };
    Ok(value.to_string())
}

/// The decoded names and values of a query string, in order.
struct Query(Vec<(String, String)>);

impl Query {
    fn parse(query: &str) -> Self {
        Self(
            form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
        )
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |(key, _)| key == name);
        named.map(|(_, value)| value.as_str())
    }

    fn optional(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        let number = self.optional(name).map(str::parse).transpose();
        number.map_err(|_| ApiError::bad_request(format!("{name}= takes a whole number")))
    }

    fn counter(&self) -> Result<CounterQuery> {
        Ok(CounterQuery {
            limit: self.required("limit")?.into(),
            values: self.all("value").map(String::from).collect(),
            kind: self.optional("as").map(String::from),
        })
    }

    fn required(&self, name: &str) -> Result<&str> {
        let missing = || ApiError::bad_request(format!("add {name}= to the query"));
        self.optional(name).ok_or_else(missing)
    }

    fn address_range(&self) -> Result<AddressRange> {
        AddressRange::parse(self.required("address")?).map_err(ApiError::bad_request)
    }

    fn block_duration(&self) -> Result<Span> {
        let span = duration(self.required("for")?).map_err(ApiError::bad_request)?;
        if span < SECOND {
            return Err(ApiError::bad_request("a block lasts at least a second"));
        }
        Ok(span)
    }
}

async fn status(node: &'static Node, query: &Query) -> Value {
    let mut status = overview(node, query.optional("route").unwrap_or_default()).await;
    status["matches"] = match query.optional("search") {
        Some(text) => callers::as_matches(&callers::find(node, text).await),
        None => Value::Null,
    };
    status
}

/// What became of a recent request, from whichever node served it.
async fn why(node: &'static Node, request_id: &str) -> Result<Value> {
    if let Some(own) = super::why::why(node, request_id) {
        return Ok(with_node(own, &node.name));
    }
    let answers = ask_all(node, Question::Why(request_id.into())).await;
    match answers.list.iter().find(|answer| !answer.body.is_null()) {
        Some(answer) => Ok(with_node(answer.body.clone(), &answer.node)),
        None => Err(ApiError::not_found(
            "no refusal or failure with that id is remembered: the request passed, or it came too \
             long ago, before a restart or before the admin token was set",
            &answers,
        )),
    }
}

fn with_node(mut answer: Value, node: &str) -> Value {
    answer["node"] = json!(name_of(node));
    answer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_argument_is_decoded_in_order_and_a_missing_one_is_named() {
        let query = Query::parse("value=a%2Fb&limit=api&value=c+d");
        assert_eq!(query.all("value").collect::<Vec<_>>(), ["a/b", "c d"]);
        let error = query.required("id").unwrap_err();
        assert_eq!(error.status, 400);
        assert_eq!(error.message, "add id= to the query");
    }

    #[test]
    fn a_block_lasts_at_least_a_second() {
        assert_eq!(Query::parse("for=1s").block_duration().unwrap(), SECOND);
        let error = Query::parse("for=999ms").block_duration().unwrap_err();
        assert_eq!(error.message, "a block lasts at least a second");
    }
}
