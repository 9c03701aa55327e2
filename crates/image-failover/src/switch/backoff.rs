//! Which alternates a failing container may move to now, given its target's earlier switches.
//!
//! Each switch starts a pause, which doubles with each further one. During the pause a pod may only
//! follow its target's last switch. A repository that the target has left is tried after the
//! others, and only after twice the pause.

use std::time::Duration;

use jiff::Timestamp;
use kuik_core::{ImageRef, api::failover::Switch, equivalence::Alternate};

const MAX_DOUBLINGS: usize = 4;

#[derive(Debug, PartialEq)]
pub struct Options {
    /// In the order to try them.
    pub alternates: Vec<Alternate>,
    /// Whether the target was switched too recently for a new switch. The pod may still follow that
    /// one.
    pub is_cooling: bool,
    /// When more will be allowed, if anything is held back.
    pub more_at: Option<Timestamp>,
}

fn pause(history: &[Switch], first: Duration) -> Duration {
    let doublings = history.len().saturating_sub(1).min(MAX_DOUBLINGS);
    first.saturating_mul(1 << doublings)
}

/// When a pause that began with `switch` ends. Stored times are cut to the second, so one is added.
fn end_of_pause(switch: &Switch, pause: Duration) -> Timestamp {
    let end = switch.time.0.checked_add(pause + Duration::from_secs(1));
    end.unwrap_or(Timestamp::MAX)
}

/// When a target with this history, the oldest first, may be switched again.
pub fn next_switch(history: &[Switch], first: Duration) -> Option<Timestamp> {
    Some(end_of_pause(history.last()?, pause(history, first)))
}

fn is_same_image(written: &str, alternate: &Alternate) -> bool {
    written.parse::<ImageRef>().as_ref() == Ok(&alternate.image)
}

pub fn options(
    mut alternates: Vec<Alternate>,
    history: &[Switch],
    first: Duration,
    now: Timestamp,
) -> Options {
    let cooling_until = next_switch(history, first).filter(|time| *time > now);
    let is_active = |alternate: &Alternate| {
        history
            .last()
            .is_some_and(|last| is_same_image(&last.new_image, alternate))
    };
    let may_return_at = |alternate: &Alternate| {
        let departure = history
            .iter()
            .rfind(|switch| is_same_image(&switch.old_image, alternate))?;
        Some(end_of_pause(departure, pause(history, first) * 2))
    };
    let held_until = |alternate: &Alternate| {
        if is_active(alternate) {
            return None;
        }
        let allowed_at = may_return_at(alternate).max(cooling_until);
        allowed_at.filter(|time| *time > now)
    };

    let more_at = alternates.iter().filter_map(held_until).min();
    alternates.retain(|alternate| held_until(alternate).is_none());
    alternates.sort_by_key(|alternate| (!is_active(alternate), may_return_at(alternate)));
    Options {
        alternates,
        is_cooling: cooling_until.is_some(),
        more_at,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::switch;

    /// The options of a pod that fails on `failing`, where the list is `a`, `b` and `c`.
    fn allowed(failing: &str, history: &[(i64, &str, &str)], now: i64) -> (String, Option<i64>) {
        let at = |second| Timestamp::from_second(second).unwrap();
        let others = ["a", "b", "c"].into_iter().filter(|name| *name != failing);
        let alternates = others
            .map(|name| Alternate {
                written: name.into(),
                image: name.parse().unwrap(),
            })
            .collect();
        let history: Vec<_> = history
            .iter()
            .map(|(second, old, new)| switch(Default::default(), old, new, at(*second)))
            .collect();
        let options = options(alternates, &history, Duration::from_secs(60), at(now));
        let names = options
            .alternates
            .into_iter()
            .map(|alternate| alternate.written);
        (names.collect(), options.more_at.map(Timestamp::as_second))
    }

    #[test]
    fn a_first_failure_may_go_anywhere() {
        assert_eq!(allowed("a", &[], 0), ("bc".into(), None));
    }

    #[test]
    fn a_sibling_follows_the_active_switch_at_once_and_nowhere_else() {
        assert_eq!(allowed("a", &[(0, "a", "c")], 1), ("c".into(), Some(61)));
        assert_eq!(allowed("a", &[(0, "a", "c")], 61), ("cb".into(), None));
    }

    #[test]
    fn an_alternate_that_failed_on_the_node_waits_longer_than_the_next() {
        assert_eq!(
            allowed("b", &[(0, "a", "b")], 60),
            (String::new(), Some(61))
        );
        assert_eq!(allowed("b", &[(0, "a", "b")], 61), ("c".into(), Some(121)));
        let twice = [(0, "a", "b"), (61, "b", "c")];
        assert_eq!(allowed("c", &twice, 200), (String::new(), Some(241)));
        assert_eq!(allowed("c", &twice, 302), ("ab".into(), None));
    }
}
