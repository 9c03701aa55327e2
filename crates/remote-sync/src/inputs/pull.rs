//! Pulls the package that a resource names, and refuses one that is unsigned, invalid or empty.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use kuik_core::{
    Digest, ImageRef, Reference, Repo,
    api::sync::{Oci, SyncSpec},
    failure::Failure,
};
use oci_registry::{
    Remote,
    logins::{Cloud, CloudLogins},
    signatures::PublicKey,
};
use parking_lot::Mutex;
use registry_access::{
    pull_secrets::{self, Found, PullIdentity},
    trust,
};

use crate::package::{self, Package};

/// The objects of one digest, or why it has none.
type Parsed = Result<Arc<Package>, String>;

/// What the last pull for a resource has learned, so that the next need not ask for it again.
#[derive(Default)]
pub struct Pulled {
    /// The last content that was read, good or bad.
    content: Option<Arc<Parsed>>,
    /// The last digest that had a good signature, and the keys that were trusted then.
    verified: Option<(Digest, Vec<PublicKey>)>,
}

pub struct Puller {
    client: kube::Client,
    registry: oci_registry::Client,
    logins: CloudLogins,
    /// The packages that are in use, by repository and digest.
    packages: Mutex<HashMap<ImageRef, Weak<Parsed>>>,
}

impl Puller {
    pub fn new(client: kube::Client, registry: oci_registry::Client) -> Self {
        Self {
            client,
            registry,
            logins: CloudLogins::default(),
            packages: Mutex::default(),
        }
    }

    pub async fn pull(
        &self,
        namespace: &str,
        spec: &SyncSpec,
        pulled: &mut Pulled,
    ) -> Result<(Digest, Arc<Package>), Failure> {
        let image = package_image(spec)?;
        let oci = &spec.template.oci;
        let field = "spec.template.oci.verify";
        let keys = trust::keys(&self.client, namespace, field, oci.verify.as_ref()).await?;
        let found = self.credentials(namespace, oci, image.repo()).await?;
        let pull_failed = |error: oci_registry::Error| {
            let causes = with_secret_problems(&error, &found.problems);
            Failure::retrying("PullFailed", format!("cannot pull {image}: {causes}"))
        };
        let not_applied = |why: &str| format!("{image} is not applied: {why}");

        let remote = self
            .registry
            .remote(image.repo(), found.credentials.clone());
        let digest = remote
            .digest(&image.reference())
            .await
            .map_err(pull_failed)?;
        // Nothing of a package is read before its signature is known to be good.
        if let Some(keys) = keys {
            let proof = (digest.clone(), keys);
            if pulled.verified.as_ref() != Some(&proof) {
                let verified = remote.verify(&digest, &proof.1).await;
                verified.map_err(|why| {
                    Failure::retrying(trust::UNVERIFIED, not_applied(&why.to_string()))
                })?;
                pulled.verified = Some(proof);
            }
        }

        // The registry has now shown this digest to this resource, so it may share another's copy.
        let pinned = image.repo().image(Reference::Digest(digest.clone()));
        let parsed = self
            .download_once(&remote, pinned)
            .await
            .map_err(pull_failed)?;
        pulled.content = Some(parsed.clone());
        match &*parsed {
            Err(why) => Err(Failure::stalled("InvalidPackage", not_applied(why))),
            Ok(package) if package.objects.is_empty() && !spec.allow_empty => {
                let why = "it has no objects; set spec.allowEmpty if that is meant";
                Err(Failure::stalled("EmptyPackage", not_applied(why)))
            }
            Ok(package) => Ok((digest, package.clone())),
        }
    }

    async fn credentials(&self, namespace: &str, oci: &Oci, repo: &Repo) -> Result<Found, Failure> {
        if let Some(cloud) = Cloud::of(oci.provider)
            && oci.secret_ref.is_none()
        {
            return match self.logins.credential(cloud, repo.registry()).await {
                Ok(credential) => Ok(Found {
                    credentials: vec![credential],
                    ..Found::default()
                }),
                Err(error) => Err(Failure::retrying("PullFailed", error.to_string())),
            };
        }
        let names = oci.secret_ref.iter();
        let identity = PullIdentity {
            namespace: namespace.into(),
            service_account: None,
            secrets: names.map(|secret| secret.name.as_str().into()).collect(),
        };
        Ok(pull_secrets::credentials(&self.client, &identity, repo).await)
    }

    async fn download_once(
        &self,
        remote: &Remote,
        pinned: ImageRef,
    ) -> Result<Arc<Parsed>, oci_registry::Error> {
        let in_use = self.packages.lock().get(&pinned).and_then(Weak::upgrade);
        let parsed = match in_use {
            Some(parsed) => parsed,
            None => match package::pull(remote, &pinned.reference()).await {
                Ok(package) => Arc::new(Ok(Arc::new(package))),
                Err(package::Error::Invalid(why)) => Arc::new(Err(why)),
                Err(package::Error::Registry(error)) => return Err(error),
            },
        };
        let mut packages = self.packages.lock();
        packages.retain(|_, package| package.strong_count() > 0);
        packages.insert(pinned, Arc::downgrade(&parsed));
        Ok(parsed)
    }
}

/// A registry's error, followed by the Secrets that could not be used, which may be its cause.
pub fn with_secret_problems(error: &oci_registry::Error, problems: &[String]) -> String {
    let mut causes = vec![error.to_string()];
    causes.extend_from_slice(problems);
    causes.join("; ")
}

fn package_image(spec: &SyncSpec) -> Result<ImageRef, Failure> {
    if !matches!(spec.template.source_format.as_str(), "" | "oci") {
        return Err(Failure::invalid_spec(
            "spec.template.sourceFormat must be oci: push the package to a registry, and set \
             spec.template.oci.repository",
        ));
    }
    package::parse_reference(&spec.template.oci.repository)
        .map_err(|why| Failure::invalid_spec(format!("spec.template.oci.repository: {why}")))
}
