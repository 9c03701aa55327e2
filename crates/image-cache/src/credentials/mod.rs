//! Whose logins may fetch an image, and which of them upstream accepts.
//!
//! The cache keeps no credentials of its own. It fetches an image with the pull secrets of those who
//! use it, with the kubelet's credential providers, and with its identity in a cloud. Each login
//! that upstream accepts is stored as a *grant*, so that the cache can still tell who may have a
//! private image during an outage.

mod check;
mod grants;
mod login;
mod pull_secrets;
mod visibility;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kuik_core::{ImageRef, Repo};
use oci_registry::{Credential, Remote, logins::CredentialProviders};
use registry_access::clouds::Clouds;
use registry_access::pull_secrets::PullIdentity;

pub use self::{
    check::{CHECK_DEADLINE, Recheck, Verdict},
    grants::Grants,
    login::Login,
    pull_secrets::PullSecrets,
};
use crate::demand::{Demand, Use};

/// The most sets of pull secrets of one namespace that are read for one fill.
const MAX_IDENTITIES_PER_NAMESPACE: usize = 256;
/// The most problems with pull secrets that an error tells of.
const MAX_SECRET_PROBLEMS: usize = 5;

/// Reads the logins for a repository.
pub struct Credentials {
    pub secrets: Arc<PullSecrets>,
    pub registry: oci_registry::Client,
    pub providers: CredentialProviders,
    pub clouds: Clouds,
    pub demand: Arc<Demand>,
    pub grants: Grants,
}

/// A repository, with the logins that were found for it.
#[derive(Clone)]
pub struct Upstream {
    /// This tries each login in turn, and then anonymous access.
    pub remote: Remote,
    pub logins: Vec<Login>,
    /// What was wrong with the pull secrets and the credential providers.
    pub problems: Vec<String>,
}

impl Upstream {
    pub fn has_login(&self) -> bool {
        self.logins
            .iter()
            .any(|login| !login.credentials().is_empty())
    }
}

/// What is done with the credential providers and the cloud that match a repository.
#[derive(Clone, Copy, PartialEq)]
pub enum Providers {
    /// They are run, which may wait for a cloud's login service.
    Run,
    /// They are only named. That is enough to look up their grants.
    NameOnly,
}

impl Credentials {
    /// The logins that the users of `image` have for `repo`, which is its own or an equivalent.
    pub async fn of_users(&self, image: &ImageRef, repo: &Repo) -> Upstream {
        let identities = identities(&self.demand, image);
        Box::pin(self.of(&identities, repo, Providers::Run)).await
    }

    /// The logins that the users of any image of `repo` have, and that its registry has accepted.
    pub async fn accepted_for(&self, repo: &Repo) -> Upstream {
        let identities = identities_with(&self.demand, &Use::Repo(repo.clone()), repo);
        let found = Box::pin(self.of(&identities, repo, Providers::Run)).await;
        let mut accepted = Vec::new();
        for login in found.logins {
            // A login whose grant cannot be read is left out, and so nothing is learnt by it.
            if matches!(self.grants.is_accepted(repo, &login).await, Ok(true)) {
                accepted.push(login);
            }
        }
        self.upstream(repo, accepted, found.problems)
    }

    /// The logins of `identities` for `repo`. Their pull secrets come before the providers.
    pub async fn of(
        &self,
        identities: &[Arc<PullIdentity>],
        repo: &Repo,
        providers: Providers,
    ) -> Upstream {
        let mut logins = Vec::new();
        let mut problems = Vec::new();
        for identity in identities {
            // What could not be read is among the problems, which a failed fill reports. A missing
            // login only ever refuses, and no audience is published while one is unread.
            let (Ok(found) | Err(found)) = self.secrets.credentials(identity, repo).await;
            extend_without_repeats(
                &mut logins,
                found.credentials.into_iter().map(Login::Secret),
            );
            extend_without_repeats(&mut problems, found.problems);
        }
        problems.truncate(MAX_SECRET_PROBLEMS);

        for provider in self.providers.matching(repo) {
            let mut credentials = Vec::new();
            if providers == Providers::Run {
                match provider.credentials(repo).await {
                    Ok(found) => credentials = found,
                    Err(error) => problems.push(error.to_string()),
                }
            }
            logins.push(Login::Provider {
                name: provider.name().into(),
                credentials,
            });
        }

        if let Some(cloud) = self.clouds.hosting(repo) {
            let mut credentials = Vec::new();
            if providers == Providers::Run {
                match self.clouds.log_in(cloud, repo).await {
                    Ok(credential) => credentials.push(credential),
                    Err(error) => problems.push(error.to_string()),
                }
            }
            logins.push(Login::Provider {
                name: cloud.login_name().into(),
                credentials,
            });
        }

        self.upstream(repo, logins, problems)
    }

    /// The same upstream with one more login, which is tried first.
    pub fn with_first_login(&self, upstream: Upstream, login: Login) -> Upstream {
        let mut logins = vec![login];
        extend_without_repeats(&mut logins, upstream.logins);
        self.upstream(upstream.remote.repo(), logins, upstream.problems)
    }

    fn upstream(&self, repo: &Repo, logins: Vec<Login>, problems: Vec<String>) -> Upstream {
        let mut credentials: Vec<_> = logins
            .iter()
            .flat_map(Login::credentials)
            .cloned()
            .collect();
        credentials.push(Credential::Anonymous);
        Upstream {
            remote: self.registry.remote(repo, credentials),
            logins,
            problems,
        }
    }
}

/// Whose credentials may fetch an image: first those who use it, and then its Repository.
pub fn identities(demand: &Demand, image: &ImageRef) -> Vec<Arc<PullIdentity>> {
    let mut key = Use::Image(image.clone());
    if !demand.has(&key) {
        // Nobody names the child of an index, so it is fetched for all users of its repository.
        key = Use::Repo(image.repo().clone());
    }
    identities_with(demand, &key, image.repo())
}

fn identities_with(demand: &Demand, key: &Use, repo: &Repo) -> Vec<Arc<PullIdentity>> {
    let mut of_users = BTreeSet::new();
    for usage in demand.usages(key) {
        of_users.insert(usage.identity.clone());
    }
    of_users.extend(demand.admitted.identity(key));
    for cached_image in demand.cached_images.find(key) {
        of_users.extend(cached_image.identities().map(Arc::new));
    }

    let mut identities: Vec<_> = of_users.into_iter().collect();
    // Those that name secrets are the likelier to have some, so the limit falls on the others.
    identities.sort_by_key(|identity| identity.secrets.is_empty());
    let mut identities = one_namespace_after_another(identities);
    for repository in demand.repositories.find(repo) {
        identities.extend(repository.pull_identity().map(Arc::new));
    }
    identities
}

/// The first identity of each namespace, then the second of each, and so on. So however many
/// useless secrets one namespace has, those of another are tried early.
pub fn one_namespace_after_another(identities: Vec<Arc<PullIdentity>>) -> Vec<Arc<PullIdentity>> {
    let mut counts = BTreeMap::<Arc<str>, usize>::new();
    let mut ranked = Vec::new();
    for identity in identities {
        let count = counts.entry(identity.namespace.clone()).or_default();
        if *count < MAX_IDENTITIES_PER_NAMESPACE {
            ranked.push((*count, identity));
        }
        *count += 1;
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, identity)| identity).collect()
}

fn extend_without_repeats<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::demand::testing::{add_pod, demand};

    #[test]
    fn an_image_is_fetched_with_its_own_users_secrets_and_a_child_with_its_repositorys() {
        let demand = demand(Default::default());
        for (secret, image) in [
            ("first", "app:1"),
            ("second", "app:2"),
            ("third", "other:1"),
        ] {
            let containers = json!([{"name": "c", "image": image}]);
            let spec = json!({"containers": containers, "imagePullSecrets": [{"name": secret}]});
            add_pod(&demand, secret, spec);
        }
        let secrets_for = |image: &str| -> Vec<String> {
            let identities = identities(&demand, &image.parse().unwrap());
            let secrets = identities.iter().flat_map(|identity| &identity.secrets);
            secrets.map(ToString::to_string).collect()
        };
        assert_eq!(secrets_for("app:1"), ["first"]);
        let child = format!("app@{}", kuik_core::Digest::of("child"));
        assert_eq!(secrets_for(&child), ["first", "second"]);
    }

    #[test]
    fn the_secrets_of_one_namespace_neither_crowd_out_nor_hold_up_those_of_another() {
        let identity = |namespace: &str, number: usize| PullIdentity {
            namespace: namespace.into(),
            service_account: None,
            secrets: vec![format!("secret-{number}").into()],
        };
        let crowd = (0..300).map(|number| identity("crowd", number));
        let all = crowd.chain([identity("owner", 0)]).map(Arc::new);
        let ordered = one_namespace_after_another(all.collect());
        assert_eq!(&*ordered[1].namespace, "owner");
        assert_eq!(ordered.len(), MAX_IDENTITIES_PER_NAMESPACE + 1);
    }
}
