//! One line of the doctor's report. Whatever is not in order has a remedy.

use serde::Serialize;

use crate::output::{Finding, printable};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    /// kuik works, with a limit that is worth knowing.
    Warning,
    Problem,
    /// It could not be checked.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub topic: &'static str,
    pub outcome: Outcome,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

/// What a check is about, in a word or two.
#[derive(Clone, Copy)]
pub struct Topic(pub &'static str);

impl Topic {
    pub fn ok(self, message: impl Into<String>) -> Check {
        self.check(Outcome::Ok, message, None)
    }

    pub fn warning(self, message: impl Into<String>, remedy: impl Into<String>) -> Check {
        self.check(Outcome::Warning, message, Some(remedy.into()))
    }

    pub fn problem(self, message: impl Into<String>, remedy: impl Into<String>) -> Check {
        self.check(Outcome::Problem, message, Some(remedy.into()))
    }

    pub fn unknown(self, message: impl Into<String>, remedy: impl Into<String>) -> Check {
        self.check(Outcome::Unknown, message, Some(remedy.into()))
    }

    fn check(self, outcome: Outcome, message: impl Into<String>, remedy: Option<String>) -> Check {
        Check {
            topic: self.0,
            outcome,
            message: message.into(),
            remedy,
        }
    }
}

impl Check {
    pub fn passes(&self) -> bool {
        matches!(self.outcome, Outcome::Ok | Outcome::Warning)
    }
}

pub fn for_people(checks: &[Check]) -> String {
    const OUTCOME_WIDTH: usize = 9;
    const TOPIC_WIDTH: usize = 16;

    let mut text = String::new();
    for check in checks {
        let word = format!("{:?}", check.outcome).to_lowercase();
        let word = format!("{word:<OUTCOME_WIDTH$}");
        let word = match check.outcome {
            Outcome::Warning => console::style(word).yellow().to_string(),
            _ => Finding::fine_if(check.passes()).paint(&word),
        };
        let message = printable(&check.message);
        text += &format!("{word}{:<TOPIC_WIDTH$}{message}\n", check.topic);
        if let Some(remedy) = &check.remedy {
            let indent = " ".repeat(OUTCOME_WIDTH + TOPIC_WIDTH);
            text += &format!("{indent}remedy: {}\n", printable(remedy));
        }
    }
    text
}
