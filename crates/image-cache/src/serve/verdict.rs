//! What a pod gets of a stored image, given what its registry says to the pod's login. Nothing here
//! does I/O.

use kuik_core::Digest;
use oci_registry::{Error, Finding};

/// What a registry has said about a name. Each text is the cause, for people.
#[derive(Clone, Debug, PartialEq)]
pub enum RegistryAnswer {
    /// The name stands for this digest.
    Shows(Digest),
    /// Nothing in time, a 5xx, or a reply of the wrong shape.
    Silent(String),
    /// 429. Another login may have a quota of its own.
    Throttles(String),
    /// 404.
    Lacks(String),
    /// 401 or 403.
    RefusesLogin(String),
    /// A policy of the registry keeps the image from everyone.
    BlocksImage(String),
}

impl From<Finding<Digest>> for RegistryAnswer {
    fn from(finding: Finding<Digest>) -> Self {
        match finding {
            Finding::Present(digest) => Self::Shows(digest),
            Finding::Absent(error) => Self::Lacks(error.to_string()),
            Finding::Unknown(error) => {
                let cause = error.to_string();
                match error {
                    Error::Unauthorized { .. } => Self::RefusesLogin(cause),
                    _ if error.is_refusal() => Self::BlocksImage(cause),
                    _ if error.is_rate_limit() => Self::Throttles(cause),
                    _ => Self::Silent(cause),
                }
            }
        }
    }
}

/// What was known of a login and the stored digest before the registry answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entitlement {
    /// The digest was public.
    Public,
    /// The login has had the digest, and an administrator lets it go on having that.
    Tolerated,
    /// The registry's last answer about the login was to accept it.
    Accepted,
    None,
}

/// What a login gets. Each text is the cause, for people.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The digest that the registry has just named, whether or not it is stored.
    Current(Digest),
    /// The stored digest.
    LastKnown(String),
    /// Nothing on the strength of this login, which the registry has neither refused nor accepted.
    Unvouched(String),
    Refused(String),
}

/// Whether [`judge`] depends on what the registry says to other logins.
pub fn depends_on_other_logins(answer: &RegistryAnswer, entitlement: Entitlement) -> bool {
    judge(answer.clone(), entitlement, true) != judge(answer.clone(), entitlement, false)
}

/// `is_shown_to_others` tells a private image from a deleted one, for which registries give the
/// same answers.
pub fn judge(
    answer: RegistryAnswer,
    entitlement: Entitlement,
    is_shown_to_others: bool,
) -> Verdict {
    use RegistryAnswer::{BlocksImage, Lacks, RefusesLogin, Shows, Silent, Throttles};

    match (answer, entitlement) {
        (Shows(digest), _) => Verdict::Current(digest),
        (BlocksImage(cause), _) => Verdict::Refused(cause),
        (Silent(cause) | Throttles(cause) | Lacks(cause), Entitlement::None) => {
            Verdict::Unvouched(cause)
        }
        (Silent(cause) | Throttles(cause), _)
        | (Lacks(cause) | RefusesLogin(cause), Entitlement::Tolerated) => Verdict::LastKnown(cause),
        (Lacks(cause) | RefusesLogin(cause), _) if is_shown_to_others => Verdict::Refused(cause),
        // Docker Hub refuses every login for a repository that has been deleted.
        (Lacks(cause), _) | (RefusesLogin(cause), Entitlement::Public) => Verdict::LastKnown(cause),
        (RefusesLogin(cause), _) => Verdict::Refused(cause),
    }
}

impl Verdict {
    /// A pod has several logins, and gets the best that any of them gets.
    pub fn better_of(self, other: Self) -> Self {
        let rank = |verdict: &Self| match verdict {
            Self::Current(_) => 0,
            Self::LastKnown(_) => 1,
            Self::Unvouched(_) => 2,
            Self::Refused(_) => 3,
        };
        std::cmp::min_by_key(self, other, rank)
    }

    pub fn is_served(&self) -> bool {
        matches!(self, Self::Current(_) | Self::LastKnown(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_answer_gives_each_login_what_the_manual_says() {
        use RegistryAnswer::{BlocksImage, Lacks, RefusesLogin, Shows, Silent, Throttles};

        // The columns are a public image, and then a tolerated, an accepted and an unknown login.
        let why = String::new;
        for (answer, is_shown_to_others, expected) in [
            (Shows(Digest::of("new")), false, "new new new new"),
            (Silent(why()), false, "old old old no"),
            (Throttles(why()), true, "old old old no"),
            (Lacks(why()), false, "old old old no"),
            (Lacks(why()), true, "refused old refused no"),
            (RefusesLogin(why()), false, "old old refused refused"),
            (RefusesLogin(why()), true, "refused old refused refused"),
            (BlocksImage(why()), false, "refused refused refused refused"),
        ] {
            let word = |entitlement| match judge(answer.clone(), entitlement, is_shown_to_others) {
                Verdict::Current(_) => "new",
                Verdict::LastKnown(_) => "old",
                Verdict::Unvouched(_) => "no",
                Verdict::Refused(_) => "refused",
            };
            let entitlements = [
                Entitlement::Public,
                Entitlement::Tolerated,
                Entitlement::Accepted,
                Entitlement::None,
            ];
            assert_eq!(entitlements.map(word).join(" "), expected, "{answer:?}");
        }
    }
}
