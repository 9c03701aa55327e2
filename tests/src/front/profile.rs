//! The registries that people have, each as the ways in which it differs from docker-registry.
//!
//! A front with a profile is a stand-in. It does what the source beside each line reports, and none
//! has been compared with the real service. Whatever is not listed is docker-registry's behaviour.

use super::Auth;

/// The password of the account `user`, in every profile.
pub const PASSWORD: &str = "profile-password";

/// One registry.
#[derive(Clone)]
pub struct Profile {
    /// A name that is also a valid name of a Kubernetes object.
    pub name: &'static str,
    /// How it asks for a login.
    pub auth: Auth,
    /// What else it does.
    pub quirks: &'static [Quirk],
}

/// One difference from docker-registry 2.8.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    /// It has the referrers API.
    ListsReferrers,
    /// It tells a quota in the replies about manifests.
    TellsQuota,
    /// It answers 401 to an anonymous request about a repository that does not exist.
    HidesMissingRepositories,
    /// It takes a push only into a repository that has been created.
    NeedsRepositories,
    /// It answers 401 to the HEAD of a blob, whatever the login.
    RefusesBlobHeads,
    /// It answers 403 for a tag that does not exist.
    RefusesMissingTags,
    /// It answers the tag `sha256-<hex>` with the manifest of that digest.
    TakesTagsForDigests,
    /// It answers 405 to every deletion.
    CannotDelete,
    /// It deletes a manifest only once each of its tags has been deleted.
    KeepsTaggedManifests,
    /// It lists tags in pages.
    PagesTags(Paging),
}

/// How the pages of a tag list are cut and linked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Paging {
    /// The most tags on a page, whatever the request asks for.
    pub largest: usize,
    /// What leads to the next page.
    pub link: Link,
}

/// The `Link` header of a page that is not the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// It leads to the next page.
    Right,
    /// There is none.
    Missing,
    /// Its path has this before `/v2/`, and is answered with 400.
    Prefixed(&'static str),
    /// Its path lacks the first part of the repository's name.
    Shortened,
}

const fn pages(largest: usize, link: Link) -> Quirk {
    Quirk::PagesTags(Paging { largest, link })
}

const TOKEN: Auth = Auth::Token {
    secret: Some(PASSWORD),
    field: "token",
    expires_in: Some(300),
};

const fn token_without_lifetime(field: &'static str) -> Auth {
    Auth::Token {
        secret: Some(PASSWORD),
        field,
        expires_in: None,
    }
}

/// Every profile.
pub const ALL: [Profile; 12] = [
    DOCKER_HUB,
    ECR,
    ECR_PUBLIC,
    ACR,
    ARTIFACT_REGISTRY,
    GHCR,
    QUAY,
    GITLAB,
    HARBOR,
    NEXUS_GROUP,
    NEXUS_CONNECTOR,
    ARTIFACTORY,
];

/// Docker Hub.
pub const DOCKER_HUB: Profile = Profile {
    name: "docker-hub",
    auth: Auth::Hub(&[PASSWORD]),
    quirks: &[
        // Docker's page "Docker Hub pull usage and limits".
        Quirk::TellsQuota,
        // jupyterhub/binderhub, issue 1664.
        Quirk::HidesMissingRepositories,
    ],
};

/// A private registry of Amazon ECR.
pub const ECR: Profile = Profile {
    name: "ecr",
    // Amazon's page "Private registry authentication in Amazon ECR".
    auth: Auth::Basic(PASSWORD),
    quirks: &[
        // Amazon's page "Pushing a Docker image to an Amazon ECR private repository".
        Quirk::NeedsRepositories,
        // Amazon's announcement of support for version 1.1 of OCI's specifications.
        Quirk::ListsReferrers,
    ],
};

/// Amazon ECR Public.
pub const ECR_PUBLIC: Profile = Profile {
    name: "ecr-public",
    auth: TOKEN,
    // aws/containers-roadmap, issue 2671.
    quirks: &[Quirk::RefusesBlobHeads],
};

/// Azure Container Registry.
pub const ACR: Profile = Profile {
    name: "acr",
    // Azure/acr, `docs/AAD-OAuth.md`.
    auth: token_without_lifetime("access_token"),
    // Microsoft's page "Manage OCI artifacts and supply chain artifacts with ORAS".
    quirks: &[Quirk::ListsReferrers],
};

/// Google's Artifact Registry.
pub const ARTIFACT_REGISTRY: Profile = Profile {
    name: "artifact-registry",
    auth: TOKEN,
    // enix/kube-image-keeper, issue 636.
    quirks: &[Quirk::KeepsTaggedManifests],
};

/// GitHub's container registry. It lacks the referrers API, as docker-registry does.
pub const GHCR: Profile = Profile {
    name: "ghcr",
    auth: TOKEN,
    // podman-container-tools/skopeo, issue 1880.
    quirks: &[Quirk::CannotDelete],
};

/// Quay.
pub const QUAY: Profile = Profile {
    name: "quay",
    // quay/quay, `endpoints/v2/v2auth.py`.
    auth: token_without_lifetime("token"),
    // TritonDataCenter/node-docker-registry-client, issue 12.
    quirks: &[pages(50, Link::Right)],
};

/// GitLab's container registry.
pub const GITLAB: Profile = Profile {
    name: "gitlab",
    // gitlabhq/gitlabhq, `container_registry_authentication_service.rb`.
    auth: token_without_lifetime("token"),
    // oras-project/oras-go, issue 1396.
    quirks: &[Quirk::TakesTagsForDigests],
};

/// Harbor.
pub const HARBOR: Profile = Profile {
    name: "harbor",
    auth: TOKEN,
    // goharbor/harbor, `src/server/registry/referrers.go` and `tag.go`.
    quirks: &[Quirk::ListsReferrers, pages(usize::MAX, Link::Right)],
};

/// A group of repositories in Nexus.
pub const NEXUS_GROUP: Profile = Profile {
    name: "nexus-group",
    auth: Auth::Basic(PASSWORD),
    // sonatype/nexus-public, issues 117 and 209.
    quirks: &[pages(usize::MAX, Link::Missing)],
};

/// A repository of Nexus on a port of its own.
pub const NEXUS_CONNECTOR: Profile = Profile {
    name: "nexus-connector",
    auth: Auth::Basic(PASSWORD),
    // sonatype/nexus-public, issue 1011.
    quirks: &[pages(usize::MAX, Link::Prefixed("/repository/docker"))],
};

/// A virtual repository of Artifactory.
pub const ARTIFACTORY: Profile = Profile {
    name: "artifactory",
    auth: TOKEN,
    quirks: &[
        // sigstore/cosign, issue 2973.
        Quirk::RefusesMissingTags,
        // renovatebot/renovate, issue 15080.
        pages(usize::MAX, Link::Shortened),
        // oras-project/oras, issue 2047.
        Quirk::ListsReferrers,
    ],
};
