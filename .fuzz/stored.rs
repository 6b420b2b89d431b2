//! The files in `state_dir`. Each gets a true start and checksum, which the fuzzer would never find.

use tidegate::clock::WallTime;
use tidegate::state::{self, Unreadable};

const MAX_KEYS: usize = 16;

fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn snapshot(after_secret: &[u8]) -> Vec<u8> {
    with_checksum([&b"tidegate\x01\0\0\0"[..], &[0; 16], after_secret].concat())
}

pub fn state_file(input: &[u8]) {
    let decoded = state::decode(&snapshot(input), b"", MAX_KEYS, WallTime::ZERO);
    assert!(!matches!(decoded, Err(Unreadable::Newer(_))));
}

/// One batch, after an empty snapshot. If a crash has cut the batch short, the snapshot is still read.
pub fn state_journal(input: &[u8]) {
    let file = snapshot(&[0; 24]);
    let checksum = &file[file.len() - 4..];
    let batch = with_checksum(input.into());
    let journal = [b"tidejrnl\x01\0\0\0", checksum, &batch].concat();
    let decode = |journal| state::decode(&file, journal, MAX_KEYS, WallTime::ZERO);
    assert!(!matches!(decode(&journal), Err(Unreadable::Newer(_))));
    assert!(decode(&journal[..journal.len() - 1]).is_ok());
}

/// No line after the first costs the whole file.
pub fn usage_journal(input: &[u8]) {
    let file = [b"{\"version\":1,\"node\":\"a\"}\n", input].concat();
    assert!(state::decode_billing(&file).is_ok());
}
