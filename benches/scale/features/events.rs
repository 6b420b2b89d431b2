//! Events on their way to a webhook.

use super::Times;
use super::inputs::{Random, keys_of, prepare};
use super::timing::*;
use crate::common::seconds;
use crate::common::support::*;

/// Every account reaches a threshold with its first request.
pub fn delivery(random: &mut Random, size: usize) -> Times {
    let customers = random.customers(size);
    let receiver = Upstream::start();
    let file = format!(
        "events = {{ url = '{}', secret = 'whsec_{}' }}\n{}",
        receiver.url(),
        "c2VjcmV0".repeat(4),
        one_limit("rate = '2/month'\nalgorithm = 'calendar'\nper = 'account'\nwarn_at = [0.5]")
    );
    let site = prepare(&file, &[("keys.toml", &keys_of(&customers))]).started();
    let requests: Vec<_> = customers
        .iter()
        .map(|customer| get("/").bearer(&customer.key))
        .collect();
    let mut posts = Vec::new();
    let time = seconds(|| {
        assert_eq!(count(&send_all(&site, &requests), 200), size);
        time_until(|| {
            posts.extend(receiver.take());
            posts.len() >= size
        });
    });
    let account_of = |post: &Message| {
        post.json()["data"]["caller"]["account"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let mut announced: Vec<_> = posts.iter().map(account_of).collect();
    let mut accounts: Vec<_> = customers
        .into_iter()
        .map(|customer| customer.account)
        .collect();
    announced.sort();
    accounts.sort();
    assert!(announced == accounts);
    vec![("raised, and posted to a webhook", time)]
}
