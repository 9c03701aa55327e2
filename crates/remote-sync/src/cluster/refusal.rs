//! Why an object could not be written, in words that fit a status.

use controller_kit::describe;
use kube::core::response::StatusCause;
use kuik_core::text::some_of;

use crate::package::{Id, Object, Release};

/// A cause can quote a whole pod template before it says what is wrong with it.
const MAX_CAUSE_LEN: usize = 260;

#[derive(Debug)]
pub enum Refusal {
    /// The cluster does not serve the object's kind in this version.
    NotServed(String),
    Api(kube::Error),
    /// Nothing has answered, which says nothing of the object.
    Unsettled(String),
    Other(String),
}

impl From<kube::Error> for Refusal {
    fn from(error: kube::Error) -> Self {
        Self::Api(error)
    }
}

impl Refusal {
    /// The HTTP status, if the API server has answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Api(kube::Error::Api(status)) => Some(status.code),
            _ => None,
        }
    }

    /// Whether the cause is the object, and not a cluster that is busy or cannot be reached.
    pub fn is_final(&self) -> bool {
        match self {
            Self::NotServed(_) | Self::Other(_) => true,
            Self::Unsettled(_) => false,
            Self::Api(_) => matches!(self.code(), Some(400 | 403 | 404 | 405 | 413 | 422)),
        }
    }

    /// A phrase that names the object, and quotes nothing confidential.
    pub fn phrase(&self, release: &Release, object: &Object, id: &Id) -> String {
        if release.is_confidential(object) {
            self.describe_without_values(id)
        } else {
            self.describe(id)
        }
    }

    fn describe(&self, id: &Id) -> String {
        let why = match self {
            Self::NotServed(version) => {
                format!("the cluster does not serve this kind in version {version}")
            }
            Self::Api(error) => invalid_fields(error).unwrap_or_else(|| describe(error)),
            Self::Unsettled(why) | Self::Other(why) => why.clone(),
        };
        format!("{id}: {}", without_middle(&why))
    }

    /// Like [`Self::describe`], with only the reason and the fields. The API server and webhooks
    /// quote the values that they refuse.
    fn describe_without_values(&self, id: &Id) -> String {
        let Self::Api(error @ kube::Error::Api(status)) = self else {
            return self.describe(id);
        };
        let fields = causes(error)
            .iter()
            .filter(|cause| !cause.field.is_empty())
            .map(|cause| format!("{} ({})", cause.field, cause.reason));
        let why = format!(
            "refused with {} {} {}",
            status.code,
            status.reason,
            some_of(fields, 3)
        );
        format!("{id}: {}", without_middle(why.trim_end()))
    }
}

/// A failure to read or delete an object, as a phrase that names it.
pub fn describe_failure(id: &Id, error: kube::Error) -> String {
    if id.kind == "Secret" {
        Refusal::Api(error).describe_without_values(id)
    } else {
        Refusal::Api(error).describe(id)
    }
}

pub fn causes(error: &kube::Error) -> &[StatusCause] {
    match error {
        kube::Error::Api(status) => status
            .details
            .as_ref()
            .map_or(&[], |details| &details.causes),
        _ => &[],
    }
}

/// The first invalid field, with its own cause. In the whole message, that could be cut out.
fn invalid_fields(error: &kube::Error) -> Option<String> {
    let (first, others) = causes(error).split_first()?;
    if first.field.is_empty() {
        return None;
    }
    let why = format!("{}: {}", first.field, first.message);
    Some(match others.len() {
        0 => why,
        more => format!("{why} (and {more} more)"),
    })
}

/// What is wrong comes first, and why comes last.
fn without_middle(text: &str) -> String {
    if text.len() <= MAX_CAUSE_LEN {
        return text.into();
    }
    let start = &text[..text.floor_char_boundary(MAX_CAUSE_LEN * 2 / 5)];
    let end = &text[text.ceil_char_boundary(text.len() - MAX_CAUSE_LEN * 3 / 5)..];
    format!("{start}…{end}")
}
