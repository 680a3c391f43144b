//! What is kept of one stream of a background process: its latest bytes, and its very first.

use std::collections::VecDeque;
use std::ops::Range;

pub struct Ring {
    capacity: usize,
    /// The first half of `capacity`, from when the ring had to drop any of that.
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Ring {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, head: Vec::new(), tail: VecDeque::new(), total: 0 }
    }

    /// How many bytes have ever come.
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn held(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        if self.total > self.capacity as u64 && self.head.is_empty() {
            self.head =
                self.tail.iter().chain(bytes).take(self.capacity.div_ceil(2)).copied().collect();
        }
        let bytes = &bytes[bytes.len().saturating_sub(self.capacity)..];
        self.tail.drain(..(self.tail.len() + bytes.len()).saturating_sub(self.capacity));
        // A `VecDeque` could double past the capacity, and in time touches every page that it has.
        let needed = self.tail.len() + bytes.len();
        if needed > self.tail.capacity() {
            self.tail.reserve_exact((2 * needed).min(self.capacity) - self.tail.len());
        }
        self.tail.extend(bytes);
    }

    /// How many bytes from `from` on are gone, and up to `most` of those that follow.
    pub fn read(&self, from: u64, most: usize) -> (u64, Vec<u8>) {
        let oldest = self.total - self.tail.len() as u64;
        let from = from.min(self.total);
        let start = from.saturating_sub(oldest) as usize;
        (oldest.saturating_sub(from), self.copy(start..self.tail.len().min(start + most)))
    }

    /// The output for a command's result: the first bytes, how many are missing, and the last bytes.
    pub fn ends(&self) -> (Vec<u8>, u64, Vec<u8>) {
        let missing = self.total - self.tail.len() as u64;
        (self.head.clone(), missing, self.copy(self.head.len()..self.tail.len()))
    }

    fn copy(&self, Range { start, end }: Range<usize>) -> Vec<u8> {
        let (front, back) = self.tail.as_slices();
        let split = front.len();
        [
            &front[start.min(split)..end.min(split)],
            &back[start.saturating_sub(split)..end.saturating_sub(split)],
        ]
        .concat()
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_byte_is_given_or_counted_as_lost(lengths in proptest::collection::vec(0..50usize, 0..12), capacity in 1..60usize, from in 0..300usize) {
        let all: Vec<u8> = (0..lengths.iter().sum()).map(|at: usize| (at % 251) as u8).collect();
        let (mut ring, mut rest) = (Ring::new(capacity), &all[..]);
        lengths.iter().for_each(|length| ring.push(rest.split_off(..*length).unwrap()));

        let (from, oldest) = (from.min(all.len()), all.len().saturating_sub(capacity));
        let start = from.max(oldest);
        assert_eq!(ring.read(from as u64, 20), ((start - from) as u64, all[start..all.len().min(start + 20)].to_vec()));
        let (head, missing, tail) = ring.ends();
        assert_eq!((head.len() + tail.len(), missing), (all.len().min(capacity), oldest as u64));
        assert!(all.starts_with(&head) && all.ends_with(&tail));
    }
}
