//! Decides whether an image is public, from what upstream tells a client without a login.

use kuik_core::{
    Digest,
    record::{Record, Visibility},
};
use oci_registry::Error;

/// What upstream has said to one credential, or to none, about an image.
#[derive(Clone, Debug)]
pub enum Permission {
    Allowed,
    /// It wants another login.
    Denied,
    /// It has answered 404. Registries do so for a deleted image, and some for a private one.
    Hidden,
    /// It has answered 403. Registries do so for a private image, and firewalls for a busy client.
    Forbidden,
    /// Its answer settles nothing.
    Unknown(Error),
}

impl From<Error> for Permission {
    fn from(error: Error) -> Self {
        match error {
            Error::Unauthorized { status: 403, .. } => Self::Forbidden,
            Error::Unauthorized { .. } => Self::Denied,
            Error::NotFound { .. } => Self::Hidden,
            error => Self::Unknown(error),
        }
    }
}

/// The visibility of the image `root`, which a login has fetched. `stored` is the copy that it
/// would replace.
///
/// In doubt, content that is new is private. The error says that the stored copy should stay
/// instead, because to replace it would lock out nodes that are served now.
pub fn decide(
    anonymous: Permission,
    root: &Digest,
    stored: Option<&Record>,
) -> Result<Visibility, Error> {
    let earlier = stored.map_or(Visibility::Private, |stored| stored.visibility);
    let is_known_public =
        earlier == Visibility::Public && stored.is_some_and(|stored| stored.root == *root);

    match anonymous {
        Permission::Allowed => Ok(Visibility::Public),
        Permission::Forbidden | Permission::Unknown(_) if is_known_public => Ok(Visibility::Public),
        Permission::Unknown(error) if earlier != Visibility::Private => Err(error),
        Permission::Denied
        | Permission::Hidden
        | Permission::Forbidden
        | Permission::Unknown(_) => Ok(Visibility::Private),
    }
}

#[cfg(test)]
mod tests {
    use Visibility::{Private, Public, Unchecked};
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn doubt_neither_closes_a_public_image_nor_opens_new_content() {
        let unknown = || Permission::Unknown(Error::Invalid("a web page".into()));
        for (anonymous, earlier, root, expected) in [
            (unknown(), Some(Public), "same", Some(Public)),
            (Permission::Forbidden, Some(Public), "same", Some(Public)),
            (Permission::Denied, Some(Public), "same", Some(Private)),
            (unknown(), Some(Public), "new", None),
            (Permission::Forbidden, Some(Public), "new", Some(Private)),
            (unknown(), Some(Unchecked), "same", None),
            (unknown(), Some(Private), "same", Some(Private)),
            (unknown(), None, "new", Some(Private)),
            (Permission::Allowed, Some(Private), "same", Some(Public)),
        ] {
            let stored = earlier.map(|visibility| Record {
                visibility,
                ..Record::new(
                    "a:1".parse().unwrap(),
                    Digest::of("same"),
                    Timestamp::UNIX_EPOCH,
                )
            });
            let decided = decide(anonymous.clone(), &Digest::of(root), stored.as_ref());
            assert_eq!(decided.ok(), expected, "{anonymous:?}, {earlier:?}, {root}");
        }
    }
}
