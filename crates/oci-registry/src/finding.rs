//! The three things that a registry can say of an image.

use crate::Error;

/// Whether a registry has something.
///
/// A caller that meets [`Finding::Unknown`] keeps what it knew before.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding<T> {
    /// It has it.
    Present(T),
    /// It says that it does not have it.
    Absent(Error),
    /// Its answer settles nothing: a timeout, a refusal, a 429, a 5xx, or a reply of the wrong
    /// shape.
    Unknown(Error),
}

impl<T> Finding<T> {
    /// For a caller to whom an absence is an answer, and who needs no more of it.
    pub fn into_answer(self) -> Result<Option<T>, Error> {
        match self {
            Self::Present(value) => Ok(Some(value)),
            Self::Absent(_) => Ok(None),
            Self::Unknown(error) => Err(error),
        }
    }

    /// For a caller to whom an absence is an error like any other.
    pub fn into_result(self) -> Result<T, Error> {
        match self {
            Self::Present(value) => Ok(value),
            Self::Absent(error) | Self::Unknown(error) => Err(error),
        }
    }
}

impl<T> From<Result<T, Error>> for Finding<T> {
    fn from(answer: Result<T, Error>) -> Self {
        match answer {
            Ok(value) => Self::Present(value),
            Err(error @ Error::NotFound { .. }) => Self::Absent(error),
            Err(error) => Self::Unknown(error),
        }
    }
}
