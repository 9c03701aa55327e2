//! Durations as Go writes them (`1h30m`, `1.5h`, `500ms`), which is how Kubernetes manifests spell
//! them.
//!
//! ```
//! use kuik_core::duration;
//!
//! assert_eq!(duration::parse("1h30m")?.as_secs(), 5400);
//! assert!(duration::parse("1d").is_err());
//! # Ok::<(), duration::InvalidDuration>(())
//! ```

use std::time::Duration;

use crate::text::shorten;

/// Go counts nanoseconds in a signed number, which sets this limit.
const LONGEST: Duration = Duration::from_nanos(i64::MAX as u64);

/// Text that is not a duration.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a duration: write numbers with the units h, m, s or ms, such as 1h30m, up to \
     292 years"
)]
pub struct InvalidDuration(String);

/// Reads a duration that is not negative.
pub fn parse(text: &str) -> Result<Duration, InvalidDuration> {
    let invalid = || InvalidDuration(shorten(text, 64).into());
    let parsed: kube::core::Duration = text.parse().map_err(|_| invalid())?;
    let duration = Duration::from(parsed);
    // kube takes a text without any number for zero, which would turn some settings off.
    let has_number = text.contains(|character: char| character.is_ascii_digit());
    if !has_number || parsed.is_negative() || duration > LONGEST {
        return Err(invalid());
    }
    Ok(duration)
}

/// Like [`parse`], and also takes days in front, as in `7d` or `1d12h`. That is for flags. A field of a
/// resource takes only what the tool that it comes from takes.
pub fn parse_with_days(text: &str) -> Result<Duration, InvalidDuration> {
    let Some((days, rest)) = text.split_once('d') else {
        return parse(text);
    };
    let invalid = || InvalidDuration(shorten(text, 64).into());
    let days: u16 = days.parse().map_err(|_| invalid())?;
    parse(&format!("{}h{rest}", u32::from(days) * 24)).map_err(|_| invalid())
}

/// A time as a status holds it.
pub fn whole_second(time: jiff::Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// The start of a wait, in the whole seconds that a status holds. Rounding up never cuts it short.
pub fn next_second(time: jiff::Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_second(time.as_second() + 1).unwrap_or(time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_spellings_are_read() {
        for (text, millis) in [
            ("1h30m", 5_400_000),
            ("1.5h", 5_400_000),
            ("500ms", 500),
            (".5s", 500),
            ("1.1h", 3_960_000),
            ("0", 0),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn the_rest_is_refused() {
        for text in [
            "",
            "5",
            "1d",
            "-1s",
            "h",
            "+",
            "300000000h",
            "1 h",
            "1h5",
            "1.2.3s",
            "9999999999999999999999999999999999999999h",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
