//! Why an alternate does not qualify.

use std::time::Duration;

use kuik_core::{Repo, content::Mismatch, text::some_of};
use oci_registry::Error;
use withdrawals::Withdrawn;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Registry(Error),
    #[error(
        "{0}; the pod has no pull secret that {1} accepts, and cannot gain one: if the nodes hold \
         the login, start the controller with --cloud-logins or set skipProbe"
    )]
    Credentials(Error, String),
    #[error("it shows the image, but does not serve all of it: {0}")]
    Incomplete(Error),
    #[error("it did not answer within {0:?}")]
    Timeout(Duration),
    #[error("{0}")]
    Mismatch(#[from] Mismatch),
    #[error("{0}")]
    Withdrawn(#[from] Withdrawn),
}

impl Refusal {
    /// What an error of `repo` means.
    pub fn of(error: Error, repo: &Repo) -> Self {
        match error {
            Error::Unauthorized { .. } => Self::Credentials(error, repo.registry().into()),
            _ => Self::Registry(error),
        }
    }
}

/// What is known of the image that an alternate is sought for.
#[derive(Clone, Copy)]
pub enum Original {
    Exists,
    /// Nothing is known to have run it.
    Unproven,
}

/// What each alternate answered, as a sentence.
pub fn explain(refusals: &[(String, Refusal)], original: Original) -> String {
    let answers = refusals
        .iter()
        .map(|(alternate, refusal)| format!("[{alternate}: {refusal}]"));
    let is_missing =
        |(_, refusal): &(_, Refusal)| matches!(refusal, Refusal::Registry(Error::NotFound { .. }));
    let answers = some_of(answers, 8);
    if !refusals.iter().all(is_missing) {
        return answers;
    }
    match original {
        Original::Exists => format!("it has not been copied to any alternate: {answers}"),
        Original::Unproven => {
            format!("no alternate has this tag, which may be mistyped: {answers}")
        }
    }
}
