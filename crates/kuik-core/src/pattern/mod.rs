//! Regular expressions in Go's syntax, which is what the manifests and flags of the replaced tools
//! hold.
//!
//! Go and the `regex` crate match alike but spell some things differently, such as `\Q…\E`, `a{,3}`
//! and `[a&&b]`. A pattern is therefore read by Go's rules and written out again, with every
//! literal escaped.
//!
//! ```
//! use kuik_core::pattern::Pattern;
//!
//! let pattern: Pattern = r"^main-[a-f0-9]+-(?P<ts>\d+)".parse()?;
//! assert!(!pattern.is_match("dev-3fa2-1700"));
//! assert_eq!(pattern.template("$ts").expand("main-3fa2-1700").unwrap(), "1700");
//! # Ok::<(), kuik_core::pattern::InvalidPattern>(())
//! ```

mod template;
mod translate;

use std::str::FromStr;

use derive_more::Display;
use regex::{Regex, RegexBuilder};

pub use self::template::Template;
use crate::text::shorten;

const MAX_PATTERN_LEN: usize = 4096;
const MAX_COMPILED_BYTES: usize = 2 << 20;

/// Text that Go would not compile, or that passes a limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid regular expression '{pattern}': {why}")]
pub struct InvalidPattern {
    pattern: String,
    why: String,
}

/// A compiled pattern. It is not anchored.
#[derive(Clone, Debug, Display)]
#[display("{text}")]
pub struct Pattern {
    /// As it was written.
    text: String,
    regex: Regex,
    /// The name of each group from the first on, which is empty for a group without one. They are
    /// kept here because Go lets names repeat, and start with a digit.
    group_names: Vec<String>,
}

impl FromStr for Pattern {
    type Err = InvalidPattern;

    fn from_str(text: &str) -> Result<Self, InvalidPattern> {
        let invalid = |why: &str| InvalidPattern {
            pattern: shorten(text, 200).into(),
            why: why.into(),
        };
        if text.len() > MAX_PATTERN_LEN {
            return Err(invalid(&format!(
                "it is longer than {MAX_PATTERN_LEN} bytes"
            )));
        }
        let translation = translate::from_go(text).map_err(invalid)?;
        let regex = RegexBuilder::new(&translation.pattern)
            .size_limit(MAX_COMPILED_BYTES)
            .build()
            .map_err(|error| invalid(&cause_of(&error)))?;
        Ok(Self {
            text: text.into(),
            regex,
            group_names: translation.group_names,
        })
    }
}

/// The last line of the crate's error. The lines before it quote our translation, which the user
/// has never seen.
fn cause_of(error: &regex::Error) -> String {
    let message = error.to_string();
    let last_line = message.lines().last().unwrap_or_default();
    last_line.trim_start_matches("error: ").into()
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

crate::serde_as_text!(Pattern);

impl Pattern {
    /// Whether it matches anywhere in `text`.
    pub fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }

    /// Reads a template by the rules of Go's `Regexp.Expand`: `$1`, `$name`, `${name}` and `$$`.
    pub fn template(self, text: &str) -> Template {
        Template::new(self.regex, &self.group_names, text)
    }
}

#[cfg(test)]
mod tests;
