//! The API keys of the keys file.
//!
//! The file has only the SHA-256 of each key. Computing that would add a third to the instructions of
//! a request, so a key that has been presented is kept in memory and found by a quick hash.

use super::credential::{Digest, Identity, digest};
use rapidhash::RapidHashMap;
use rapidhash::v3::{RapidSecrets, rapidhash_v3_seeded};
use std::sync::{Arc, OnceLock};

/// The identity of each known key.
pub struct Keys {
    by_digest: RapidHashMap<Digest, Arc<Identity>>,
    /// A table with linear probing. Only real keys enter it, and it has twice as many slots as there
    /// are keys, so a search always ends at an empty one.
    presented: Box<[OnceLock<Box<Presented>>]>,
    secrets: RapidSecrets,
}

struct Presented {
    quick_hash: u64,
    key: Box<[u8]>,
    identity: Arc<Identity>,
}

impl Keys {
    /// Takes the identities by the SHA-256 of their keys.
    pub fn new(by_digest: RapidHashMap<Digest, Arc<Identity>>) -> Self {
        let slots = (2 * by_digest.len()).next_power_of_two();
        Self {
            by_digest,
            presented: (0..slots).map(|_| OnceLock::new()).collect(),
            secrets: RapidSecrets::seed(rand::random()),
        }
    }

    /// The identities of all the keys, in no particular order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<Identity>> {
        self.by_digest.values()
    }

    /// What the file now says of a key, if it still has it.
    pub fn current(&self, identity: &Identity) -> Option<&Arc<Identity>> {
        self.by_digest.get(identity.key.as_ref()?)
    }

    /// The identity of a key as a caller presents it, if the key is known.
    pub fn find(&self, key: &[u8]) -> Option<&Arc<Identity>> {
        // A policy without keys should not pay for a hash.
        if self.by_digest.is_empty() {
            return None;
        }
        let quick_hash = rapidhash_v3_seeded(key, &self.secrets);
        let mask = self.presented.len() - 1;
        for step in 0..=mask {
            let slot = &self.presented[(quick_hash as usize).wrapping_add(step) & mask];
            let presented = match slot.get() {
                Some(presented) => presented,
                None => {
                    let identity = self.by_digest.get(&digest(key))?.clone();
                    let key = key.into();
                    slot.get_or_init(|| {
                        Box::new(Presented {
                            quick_hash,
                            key,
                            identity,
                        })
                    })
                }
            };
            // The secret hash is compared first, so the time taken says nothing of a key's bytes.
            if presented.quick_hash == quick_hash && *presented.key == *key {
                return Some(&presented.identity);
            }
        }
        None
    }
}

impl Default for Keys {
    fn default() -> Self {
        Self::new(RapidHashMap::default())
    }
}

impl FromIterator<Identity> for Keys {
    fn from_iter<I: IntoIterator<Item = Identity>>(keys: I) -> Self {
        Self::new(
            keys.into_iter()
                .filter_map(|identity| Some((identity.key?, Arc::new(identity))))
                .collect(),
        )
    }
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} keys", self.by_digest.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_key_itself_finds_its_identity() {
        let identity = Identity {
            key: Some(digest(b"secret")),
            name: "laptop".into(),
            ..Identity::default()
        };
        let keys = Keys::from_iter([identity.clone()]);
        for _first_and_later in 0..2 {
            assert_eq!(keys.find(b"secret"), Some(&Arc::new(identity.clone())));
        }
        assert_eq!(keys.find(b"Secret"), None);
        assert_eq!(keys.find(&digest(b"secret")), None);
    }
}
