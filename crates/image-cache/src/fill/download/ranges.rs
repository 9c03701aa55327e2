//! Decides whether the rest of a blob is split, and into which ranges. Nothing here does I/O.

use std::{ops::Range, time::Duration};

/// How many connections one blob has at most.
pub const CONNECTIONS: usize = 8;
/// A shorter rest is not split.
const LEAST_SPLIT_BYTES: u64 = 16 << 20;
/// Each range costs a round trip or two, which a short one would not pay for.
const LEAST_RANGE_BYTES: u64 = 4 << 20;
/// Readers get a range only after all before it, so a long one would hold them up.
const MOST_RANGE_BYTES: u64 = 32 << 20;
/// The first connection is watched for this long before its rate is believed.
const MEASURING_TIME: Duration = Duration::from_millis(100);
/// A rest that the first connection brings within this long is left to it.
const SHORT_REST: Duration = Duration::from_millis(500);

/// Whether to split `rest`, given that one connection has `brought` so many bytes in `elapsed`.
pub fn is_worth_splitting(rest: u64, brought: u64, elapsed: Duration) -> bool {
    let bytes_per_second = brought as f64 / elapsed.as_secs_f64();
    rest >= LEAST_SPLIT_BYTES
        && elapsed >= MEASURING_TIME
        && rest as f64 > bytes_per_second * SHORT_REST.as_secs_f64()
}

/// The rest of a blob in ranges of one length, of which each connection gets as many as the others.
#[derive(Clone, Copy)]
pub struct Ranges {
    start: u64,
    end: u64,
    length: u64,
}

impl Ranges {
    pub fn of(rest: Range<u64>) -> Self {
        let bytes = rest.end - rest.start;
        let count = bytes
            .div_ceil(MOST_RANGE_BYTES)
            .max(1)
            .next_multiple_of(CONNECTIONS as u64);
        Self {
            start: rest.start,
            end: rest.end,
            length: bytes.div_ceil(count).max(LEAST_RANGE_BYTES),
        }
    }

    /// The range after the one that `offset` lies in.
    pub fn after(self, offset: u64) -> Option<Range<u64>> {
        let passed = (offset - self.start) / self.length + 1;
        let start = self
            .start
            .saturating_add(passed.saturating_mul(self.length));
        (start < self.end).then(|| start..self.end.min(start.saturating_add(self.length)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn only_a_large_rest_on_a_connection_that_is_known_to_be_slow_is_split() {
        let tenth = Duration::from_millis(100);
        assert!(is_worth_splitting(100 * MIB, MIB, tenth));
        assert!(!is_worth_splitting(15 * MIB, MIB, tenth));
        assert!(!is_worth_splitting(100 * MIB, 50 * MIB, tenth));
        assert!(!is_worth_splitting(100 * MIB, 0, Duration::ZERO));
    }

    #[test]
    fn the_ranges_follow_each_other_to_the_end_and_share_the_connections_evenly() {
        for (rest, count) in [
            (7..20 * MIB, 5),
            (7..80_000_000, 8),
            (MIB..2_000_000_000, 64),
        ] {
            let ranges = Ranges::of(rest.clone());
            let first = ranges.after(rest.start);
            let next = |range: &Range<u64>| ranges.after(range.start);
            let others: Vec<_> = std::iter::successors(first, next).collect();
            assert_eq!(others.len() + 1, count);
            assert!(others.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!(others[count - 2].end, rest.end);
        }
    }
}
