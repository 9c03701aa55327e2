//! Asks upstream who may have an image, and stores the answer as grants.

use std::{io, time::Duration};

use futures::{FutureExt, StreamExt};
use kuik_core::{
    Reference,
    record::{Record, Visibility},
};
use oci_registry::{Credential, Error, Finding, Retry};

use super::{
    Grants, Login, Upstream,
    visibility::{self, Permission},
};

/// How long upstream gets to judge all the credentials of one pass.
pub const CHECK_DEADLINE: Duration = Duration::from_secs(12);
/// How long it gets for one. That takes three answers where there is a token service.
const PERMISSION_DEADLINE: Duration = Duration::from_secs(10);
const CHECKS_AT_ONCE: usize = 4;

/// Which logins upstream is asked about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Recheck {
    /// Only those that have no grant yet.
    NewLogins,
    /// All of them, so that a grant can be withdrawn.
    AllLogins,
}

/// What came of checking some logins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Upstream wants no credentials any more.
    Public,
    /// At least one is accepted, and the rest are refused.
    Accepted,
    /// At least one is accepted, and about another nothing is settled.
    PartlyAccepted,
    Refused,
}

/// Why there is no verdict.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error(transparent)]
    Upstream(#[from] Error),
    #[error("the store failed: {0}")]
    Store(#[from] io::Error),
}

impl Upstream {
    /// Who may have an image that has just been fetched from here, in the place of `stored`.
    pub async fn visibility(
        &self,
        record: &Record,
        stored: Option<&Record>,
    ) -> Result<Visibility, Error> {
        let anonymous = match self.remote.accepted_credential() {
            Some(Credential::Anonymous) => Permission::Allowed,
            _ => self.permission(&Credential::Anonymous, record).await,
        };
        visibility::decide(anonymous, &record.root, stored)
    }

    /// Grants the login that has just fetched a private image. Upstream is not asked again.
    pub async fn grant_accepted_login(&self, grants: &Grants, record: &Record) {
        let Some(accepted) = self.remote.accepted_credential() else {
            return;
        };
        for login in &self.logins {
            if login.credentials().contains(accepted) {
                grants.accept(self.remote.repo(), login, &record.root).await;
            }
        }
    }

    /// Asks upstream about the logins. Those that it accepts are granted, and those that it refuses
    /// lose their grant.
    pub async fn check_credentials(
        &self,
        grants: &Grants,
        record: &Record,
        recheck: Recheck,
    ) -> Result<Verdict, CheckError> {
        let repo = self.remote.repo();
        let mut due = Vec::new();
        let mut is_any_accepted = false;
        for login in &self.logins {
            if recheck == Recheck::NewLogins && grants.is_accepted(repo, login).await? {
                is_any_accepted = true;
            } else {
                due.push(login.clone());
            }
        }
        if due.is_empty() && is_any_accepted {
            return Ok(Verdict::Accepted);
        }

        // Each answer is stored as it comes, so that a slow one costs no other login its grant.
        let anonymous = self.permission(&Credential::Anonymous, record);
        let anonymous = anonymous.boxed().shared();
        let mut checks = Vec::new();
        for login in due {
            let anonymous = anonymous.clone();
            checks.push(async move {
                let permission = self.permission_of(&login, record).await;
                match permission {
                    // An open registry takes any password, which must not count once it is closed.
                    Permission::Allowed if !matches!(anonymous.await, Permission::Allowed) => {
                        grants.accept(repo, &login, &record.root).await;
                    }
                    Permission::Denied => grants.refuse(repo, &login).await,
                    _ => {}
                }
                (login, permission)
            });
        }
        let answers = futures::stream::iter(checks).buffer_unordered(CHECKS_AT_ONCE);
        let (anonymous, answers) = tokio::join!(anonymous, answers.collect::<Vec<_>>());
        if matches!(anonymous, Permission::Allowed) {
            return Ok(Verdict::Public);
        }

        let mut shown_to = None;
        let mut is_any_hidden = false;
        for (login, permission) in &answers {
            match permission {
                Permission::Allowed => shown_to = Some(login),
                Permission::Hidden | Permission::Forbidden => is_any_hidden = true,
                _ => {}
            }
        }
        let is_shown = shown_to.is_some();
        // The image may have been deleted between two of those answers.
        let mut is_still_shown = false;
        if let Some(login) = shown_to.filter(|_| is_any_hidden) {
            let permission = self.permission_of(login, record).await;
            is_still_shown = matches!(permission, Permission::Allowed);
        }
        let mut unsettled = None;
        for (login, permission) in answers {
            match permission {
                // Alone, a 404 may be a deleted image and a 403 a firewall. Neither is if another
                // login is shown the image.
                Permission::Hidden | Permission::Forbidden if is_still_shown => {
                    grants.refuse(repo, &login).await;
                }
                Permission::Unknown(error) => unsettled = Some(error),
                _ => {}
            }
        }
        match (is_shown || is_any_accepted, unsettled, anonymous) {
            (true, Some(_), _) => Ok(Verdict::PartlyAccepted),
            (true, None, _) => Ok(Verdict::Accepted),
            (false, Some(error), _) | (false, None, Permission::Unknown(error)) => {
                Err(error.into())
            }
            (false, None, _) => Ok(Verdict::Refused),
        }
    }

    /// The best answer that any of a login's credentials gets.
    async fn permission_of(&self, login: &Login, record: &Record) -> Permission {
        let mut best = None;
        for credential in login.credentials() {
            match self.permission(credential, record).await {
                Permission::Allowed => return Permission::Allowed,
                _ if matches!(best, Some(Permission::Unknown(_))) => {}
                other => best = Some(other),
            }
        }
        // A provider that gave no credential has not been refused.
        best.unwrap_or_else(|| Permission::Unknown(Error::Invalid("there is no login".into())))
    }

    /// Asks by HEAD whether upstream shows the image to one credential.
    async fn permission(&self, credential: &Credential, record: &Record) -> Permission {
        let remote = self
            .remote
            .with_credential(credential.clone())
            .with_retry(Retry::ONCE)
            .with_stall_timeout(PERMISSION_DEADLINE);

        let mut finding = remote.find(&Reference::Digest(record.root.clone())).await;
        // Registries drop a manifest once its tag has moved on.
        if matches!(finding, Finding::Absent(_)) && record.image.digest().is_none() {
            finding = remote.find(&record.image.reference()).await;
        }
        match finding {
            Finding::Present(_) => Permission::Allowed,
            Finding::Absent(error) | Finding::Unknown(error) => error.into(),
        }
    }
}
