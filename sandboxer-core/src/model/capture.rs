//! The kept part of a stream of output: its first half and its last half, with a marker between.

use std::collections::VecDeque;

use bytes::Bytes;

/// A smaller chunk is copied. A larger one is held as it is, since in a flood it is soon dropped.
const HELD: usize = sandboxer_guest::wire::MAX_CHUNK * 3 / 4;

pub struct Capture {
    cap: usize,
    head: Vec<u8>,
    /// The tail is these chunks, and then `loose`. The first chunk may start before the tail does.
    chunks: VecDeque<Bytes>,
    /// The bytes in `chunks`.
    chunked: usize,
    loose: Vec<u8>,
    total: u64,
}

/// What a finished [`Capture`] has kept.
pub struct Kept {
    pub bytes: Vec<u8>,
    /// How many bytes the stream had.
    pub total: u64,
    pub is_cut: bool,
}

impl Capture {
    pub fn new(cap: usize) -> Self {
        Self {
            cap,
            head: Vec::new(),
            chunks: VecDeque::new(),
            chunked: 0,
            loose: Vec::new(),
            total: 0,
        }
    }

    pub fn push(&mut self, bytes: &Bytes) {
        self.skip(bytes.len() as u64);
        let (head, rest) = bytes.split_at(bytes.len().min(cut_of(self.cap) - self.head.len()));
        self.head.extend_from_slice(head);

        let is_held = rest.len() >= HELD;
        if !is_held {
            self.loose.extend_from_slice(rest);
        }
        if is_held || self.loose.len() >= HELD {
            let loose = std::mem::take(&mut self.loose).into_boxed_slice().into();
            for chunk in [loose].into_iter().chain(is_held.then(|| bytes.slice_ref(rest))) {
                self.chunked += chunk.len();
                self.chunks.push_back(chunk);
            }
        }
        while let Some(first) = self.chunks.front().filter(|first| first.len() <= self.excess()) {
            self.chunked -= first.len();
            self.chunks.pop_front();
        }
    }

    /// How much longer the tail is than it may be.
    fn excess(&self) -> usize {
        (self.chunked + self.loose.len()).saturating_sub(self.cap - cut_of(self.cap))
    }

    /// Counts bytes that were dropped before they got here.
    pub fn skip(&mut self, bytes: u64) {
        self.total = self.total.saturating_add(bytes).min(i64::MAX as u64);
    }

    /// What was kept, with any cut marked.
    pub fn finish(self) -> Kept {
        let (mut bytes, total) = self.ends();
        let is_cut = total > bytes.len() as u64;
        // A caller that keeps nothing has no two ends to take for one.
        if is_cut && !bytes.is_empty() {
            mark_cut(&mut bytes, total);
        }
        Kept { bytes, total, is_cut }
    }

    /// Both ends, joined, and how many bytes there were.
    fn ends(mut self) -> (Vec<u8>, u64) {
        let mut excess = self.excess();
        for chunk in self.chunks.into_iter().chain([self.loose.into()]) {
            let dropped = excess.min(chunk.len());
            self.head.extend_from_slice(&chunk[dropped..]);
            excess -= dropped;
        }
        (self.head, self.total)
    }
}

/// Where bytes are missing from `kept` bytes of a stream that had more.
fn cut_of(kept: usize) -> usize {
    kept.div_ceil(2)
}

/// Puts the marker between the two ends, and drops any character that the cut has split.
fn mark_cut(ends: &mut Vec<u8>, total: u64) {
    let cut = cut_of(ends.len());
    let last = &ends[cut.saturating_sub(3)..cut];
    let unfinished = last.utf8_chunks().last().map_or(0, |chunk| {
        let is_a_start = str::from_utf8(chunk.invalid()).is_err_and(|it| it.error_len().is_none());
        if is_a_start { chunk.invalid().len() } else { 0 }
    });
    let continued = ends[cut..].iter().take(3).take_while(|byte| *byte & 0xc0 == 0x80).count();
    let missing = total - (ends.len() - unfinished - continued) as u64;
    ends.splice(cut - unfinished..cut + continued, mark(missing).into_bytes());
}

fn mark(missing: u64) -> String {
    format!("\n[... {missing} bytes truncated ...]\n")
}

/// What was kept of `total` bytes, as text. Where that is nothing, the text says so.
pub fn text(kept: &[u8], total: u64) -> String {
    if kept.is_empty() && total > 0 { mark(total) } else { String::from_utf8_lossy(kept).into() }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_ends_are_kept_however_the_bytes_arrive(lengths in vec(0..40usize, 0..12), cap in 0..200usize, is_large: bool) {
            let scale = if is_large { HELD / 30 } else { 1 };
            let (cap, pattern) = (cap * scale, Vec::from_iter(0..=250));
            let all = Bytes::from(pattern.repeat(2 * scale)).slice(..lengths.iter().sum::<usize>() * scale);
            let (mut capture, mut rest) = (Capture::new(cap), all.clone());
            for length in lengths {
                capture.push(&rest.split_to(length * scale));
                prop_assert!(capture.excess() < 2 * HELD);
            }
            let expected = match all.len() <= cap {
                true => all.to_vec(),
                false => [&all[..cap - cap / 2], &all[all.len() - cap / 2..]].concat(),
            };
            prop_assert_eq!(capture.ends(), (expected, all.len() as u64));
        }

        #[test]
        fn a_cut_never_breaks_a_character(original in "[aé€😀]{0,40}", cap in 0..100usize) {
            let mut capture = Capture::new(cap);
            capture.push(&original.clone().into());
            let kept = capture.finish();
            let shown = text(&kept.bytes, kept.total);
            prop_assert!(cap == 0 || shown.as_bytes() == kept.bytes);
            prop_assert!(!shown.contains(char::REPLACEMENT_CHARACTER));
            prop_assert_eq!(shown.contains("bytes truncated"), original.len() > cap);
        }
    }
}
