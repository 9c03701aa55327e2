//! One way to log in to a registry, and what it is known by.

use oci_registry::Credential;

#[derive(Clone, PartialEq)]
pub enum Login {
    /// This comes from a pull secret. It is known by its content, so a secret that is edited must
    /// be accepted anew.
    Secret(Credential),
    /// This comes from a credential provider or a cloud. It is known by its name, because its
    /// tokens keep changing, and in an outage it may give none.
    Provider {
        name: String,
        credentials: Vec<Credential>,
    },
    /// A node has shown this to its mirror, and it is in no pull secret of that node's pods. It is
    /// known by its account alone, because its password changes every few hours.
    Node(Credential),
}

impl Login {
    pub const ANONYMOUS: Self = Self::Secret(Credential::Anonymous);

    pub fn credentials(&self) -> &[Credential] {
        match self {
            Self::Secret(credential) | Self::Node(credential) => std::slice::from_ref(credential),
            Self::Provider { credentials, .. } => credentials,
        }
    }

    /// What its fingerprint is made of. This is part of the store's format.
    pub(super) fn identifying_parts(&self) -> Vec<&str> {
        match self {
            Self::Secret(Credential::Anonymous) => Vec::new(),
            Self::Secret(Credential::Basic { username, password }) => {
                vec!["basic", username, password]
            }
            Self::Secret(Credential::IdentityToken(token)) => vec!["identity", token],
            Self::Secret(Credential::RegistryToken(token)) => vec!["registry", token],
            Self::Provider { name, .. } => vec!["provider", name],
            Self::Node(Credential::Basic { username, .. }) => vec!["node", username],
            // A runtime shows its mirror nothing but a username and a password.
            Self::Node(_) => vec!["node", ""],
        }
    }
}
