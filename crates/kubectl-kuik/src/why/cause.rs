//! What a failed pull is down to, by the runtime's words and by kuik's events. Nothing here does I/O.

use image_usage::pods::Waiting;
use kuik_core::rewrite::{PULL_ERROR_HIDDEN, PULL_REFUSAL_HIDDEN};

/// The words in which containerd, CRI-O and the kubelet report each cause, in lower case.
const NO_ANSWER: [&str; 11] = [
    "429",
    "too many requests",
    "toomanyrequests",
    "500 internal",
    "502 bad",
    "503 service",
    "504 gateway",
    "timeout",
    "deadline exceeded",
    "connection refused",
    "no such host",
];
const LOGIN: [&str; 5] = [
    "unauthorized",
    "403 forbidden",
    "access denied",
    "authorization failed",
    "no basic auth credentials",
];
const NOT_FOUND: [&str; 2] = ["not found", "manifest unknown"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The node's signature policy refuses the image.
    Policy,
    /// The registry is down, hangs or limits the rate.
    NoAnswer,
    /// It has refused the pod's login, or wants one.
    Login,
    NotFound,
    Unknown,
}

impl Cause {
    /// The cause that the proxy has found behind the mirror's "not found", by its event's reason.
    pub fn behind_mirror(reason: &str) -> Option<Self> {
        match reason {
            PULL_ERROR_HIDDEN => Some(Self::NoAnswer),
            PULL_REFUSAL_HIDDEN => Some(Self::Login),
            _ => None,
        }
    }

    pub fn of(failure: &Waiting) -> Self {
        if failure.is_refused_by_policy() {
            return Self::Policy;
        }
        // Names stand in these messages too, and a port or a digest can hold any digits.
        let words = failure.message.split_whitespace();
        let words: Vec<_> = words.filter(|word| !word.contains(['/', '@'])).collect();
        let text = format!(" {}", words.join(" ").to_lowercase());
        let has_any = |phrases: &[&str]| {
            phrases
                .iter()
                .any(|phrase| text.contains(&format!(" {phrase}")))
        };
        if has_any(&LOGIN) {
            Self::Login
        } else if has_any(&NO_ANSWER) {
            Self::NoAnswer
        } else if has_any(&NOT_FOUND) {
            Self::NotFound
        } else {
            Self::Unknown
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_words_of_the_runtimes_give_their_cause_and_no_name_does() {
        for (message, cause) in [
            (
                "failed to resolve reference \"r.example:4290/timeout:1\": r.example:4290/timeout:1: not found",
                Cause::NotFound,
            ),
            (
                "reading manifest 1 in r.example/app: manifest unknown",
                Cause::NotFound,
            ),
            (
                "unexpected status from HEAD request to https://r.example/v2/app: 401 Unauthorized",
                Cause::Login,
            ),
            (
                "pull access denied, repository does not exist or may require authorization",
                Cause::Login,
            ),
            (
                "unexpected status from HEAD request: 429 Too Many Requests",
                Cause::NoAnswer,
            ),
            ("dial tcp 192.0.2.1:443: i/o timeout", Cause::NoAnswer),
            (
                "Back-off pulling image: SignatureValidationFailed: Source image rejected",
                Cause::Policy,
            ),
            (
                "Back-off pulling image \"r.example/unauthorized:1\"",
                Cause::Unknown,
            ),
        ] {
            let failure = Waiting {
                reason: "ErrImagePull".into(),
                message: message.into(),
            };
            assert_eq!(Cause::of(&failure), cause, "{message}");
        }
    }
}
