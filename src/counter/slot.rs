//! How a counter lies in memory: a key, and one 128-bit word that changes by compare-and-swap.

use super::class::{CLASS_BITS, ClassId};
use super::key::Key;
use super::rate::{USAGE_BITS, Usage};
use memmap2::MmapMut;
use portable_atomic::AtomicU128;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub(super) const SLOTS: usize = 8;

const REFUSED: u128 = 1 << USAGE_BITS;
const CLASS_SHIFT: u32 = USAGE_BITS + 1;
const GENERATION_SHIFT: u32 = CLASS_SHIFT + CLASS_BITS;

/// From the top: a generation (9 bits), the class, whether it has refused, and the usage.
///
/// The generation changes with the slot's owner, so a swap that was prepared for the last owner
/// fails even where the new one's usage is the same to the nanosecond.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Word(u128);

impl Word {
    /// Zero in a slot that is unused, or is changing hands.
    pub fn class(self) -> ClassId {
        (self.0 >> CLASS_SHIFT) as ClassId & ((1 << CLASS_BITS) - 1)
    }

    pub fn has_refused(self) -> bool {
        self.0 & REFUSED != 0
    }

    pub fn usage(self) -> Usage {
        Usage(self.0 & (REFUSED - 1))
    }

    pub fn with(self, class: ClassId, refused: bool, usage: Usage) -> Self {
        let generation = self.0 >> GENERATION_SHIFT << GENERATION_SHIFT;
        Self(generation | u128::from(class) << CLASS_SHIFT | u128::from(refused) << USAGE_BITS | usage.0)
    }
}

/// Three cache lines: one of keys, two of words. A key of zero marks a slot that was never used.
#[repr(C, align(64))]
pub(super) struct Bucket {
    keys: [AtomicU64; SLOTS],
    words: [AtomicU128; SLOTS],
}

impl Bucket {
    pub fn slot(&self, index: usize) -> Slot<'_> {
        Slot { key: &self.keys[index], word: &self.words[index] }
    }

    /// Compares all the keys: leaving early would be a branch that cannot be predicted.
    #[inline]
    pub fn find(&self, key: Key) -> Option<Slot<'_>> {
        let mut found = SLOTS;
        for (index, held) in self.keys.iter().enumerate() {
            found = std::hint::select_unpredictable(held.load(Acquire) == key.get(), index, found);
        }
        (found < SLOTS).then(|| self.slot(found))
    }

    /// Slots are first used in order, so no key lies beyond a bucket whose last slot is unused.
    pub fn has_filled(&self) -> bool {
        self.keys[SLOTS - 1].load(Acquire) != 0
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    key: &'a AtomicU64,
    word: &'a AtomicU128,
}

impl Slot<'_> {
    pub fn key(&self) -> Option<Key> {
        Key::new(self.key.load(Acquire))
    }

    pub fn word(&self) -> Word {
        Word(self.word.load(Acquire))
    }

    /// The word, if the slot is still this key's. The key is checked after the word is read.
    #[inline]
    pub fn word_of(&self, key: Key) -> Option<Word> {
        let word = self.word();
        (word.class() != 0 && self.key() == Some(key)).then_some(word)
    }

    #[inline]
    pub fn swap(&self, old: Word, new: Word) -> bool {
        self.word.compare_exchange(old.0, new.0, AcqRel, Acquire).is_ok()
    }

    /// Gives the slot to `key`, unless its owner has moved it on from `old`. The shard is held.
    pub fn take(&self, old: Word, key: Key, class: ClassId, refused: bool, usage: Usage) -> bool {
        let vacant = Word(old.0.wrapping_add(1 << GENERATION_SHIFT)).with(0, false, Usage(0));
        if !self.swap(old, vacant) {
            return false;
        }
        self.key.store(key.get(), Release);
        self.word.store(vacant.with(class, refused, usage).0, Release);
        true
    }
}

/// The buckets, in memory that the kernel supplies page by page, as callers arrive.
pub(super) struct Buckets(MmapMut);

impl Buckets {
    pub fn new(count: usize) -> std::io::Result<Self> {
        MmapMut::map_anon(count * size_of::<Bucket>()).map(Self)
    }
}

impl std::ops::Deref for Buckets {
    type Target = [Bucket];

    #[inline]
    #[expect(unsafe_code, reason = "writing the zeros would make 48 MB resident at rest")]
    fn deref(&self) -> &[Bucket] {
        // SAFETY: the mapping is writable, page-aligned, zero-filled and lives as long as `self`. A
        // bucket holds only atomic integers, for which zero is valid, and nothing else reaches it.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<Bucket>()) }
    }
}
