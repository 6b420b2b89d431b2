//! The reply to another proxy that has asked about a request, and will forward it.

use super::replacements::put_part;
use super::{Admitted, Replied};
use crate::clock::Clock;
use crate::config::HeaderPart;
use crate::message::{HeaderList, HeaderSink, Headers};
use crate::reply::{IDENTITY_HEADERS, Reply};

impl Admitted {
    /// The reply to a check that has passed: the limit headers, and the caller's identity.
    pub fn into_pass(mut self, clock: &impl Clock) -> Replied {
        let mut headers = HeaderList::with_capacity(12, 384);
        self.write_interim_headers(200, &Headers::new(&[]), clock, &mut headers);
        let parts = [
            HeaderPart::Account,
            HeaderPart::App,
            HeaderPart::Plan,
            HeaderPart::Key,
        ];
        // An empty one is sent too, so that the proxy overwrites any that the caller sent.
        let mut value = Vec::new();
        for (name, part) in IDENTITY_HEADERS.iter().zip(&parts) {
            value.clear();
            put_part(&mut value, part, self.caller());
            headers.add_other(name, &value);
        }
        Replied::new(
            self.ticket,
            Reply {
                status: 200,
                headers,
                body: Vec::new(),
            },
        )
    }
}
