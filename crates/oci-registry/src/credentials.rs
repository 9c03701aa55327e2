//! The ways to prove who we are to a registry. None of them is ever printed.

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};

/// One way to prove who we are to a registry.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Credential {
    /// No proof. Many registries still hand out a token.
    Anonymous,
    /// Sent to the registry or to its token service, whichever it asks for.
    Basic {
        /// The account.
        username: String,
        /// Its password.
        password: String,
    },
    /// An OAuth refresh token, exchanged at the token service.
    IdentityToken(String),
    /// A bearer token that the registry takes as it is.
    RegistryToken(String),
}

impl Credential {
    /// A username with its password.
    pub fn basic(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self::Basic {
            username: username.into(),
            password: password.into(),
        }
    }

    /// Reads what [`Self::encoded`] gives.
    pub fn from_encoded(text: &str) -> Option<Self> {
        let decoded = String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok()?;
        let (username, password) = decoded.split_once(':')?;
        Some(Self::basic(username, password))
    }

    /// The value of an `Authorization: Basic` header, without the scheme.
    pub fn encoded(&self) -> Option<String> {
        let Self::Basic { username, password } = self else {
            return None;
        };
        Some(BASE64_STANDARD.encode(format!("{username}:{password}")))
    }

    /// Every spelling of the secret that a server could echo.
    pub(crate) fn secrets(&self) -> Vec<String> {
        match self {
            Self::Anonymous => Vec::new(),
            Self::Basic { password, .. } => self
                .encoded()
                .into_iter()
                .chain([password.clone()])
                .collect(),
            Self::IdentityToken(token) | Self::RegistryToken(token) => vec![token.clone()],
        }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Anonymous => "Anonymous",
            Self::Basic { .. } => "Basic(..)",
            Self::IdentityToken(_) => "IdentityToken(..)",
            Self::RegistryToken(_) => "RegistryToken(..)",
        })
    }
}
