//! Turns a request into checked values. No source ever uses anything else of a path.

use std::borrow::Cow;

use http::{Method, StatusCode};
use kuik_core::{
    Digest, Reference, Repo,
    rewrite::{self, Proxy},
};
use oci_registry::Credential;
use tokio_rustls::rustls::pki_types::CertificateDer;

use crate::{ErrorCode, Part, Refusal, head::RequestHead, range};

/// A request for a manifest, a blob or a list of referrers.
#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    /// The repositories that the name can stand for, the likelier first. There is at least one.
    /// There are two where a dash may have been the colon before a port.
    pub candidate_repos: Vec<Repo>,
    /// What is asked of the repository.
    pub wanted: Wanted,
    /// Whether the runtime asks us as a mirror, and so goes on to upstream if we have nothing.
    pub is_mirrored: bool,
    pub(crate) request: RequestHead,
}

/// What is asked of a repository.
#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    /// A manifest or an index.
    Manifest(Reference),
    /// A layer or a configuration.
    Blob(Digest),
    /// The manifests that name another as their subject.
    Referrers {
        /// That other manifest.
        subject: Digest,
        /// The only type that is of interest, if there is one.
        artifact_type: Option<String>,
    },
}

impl Wanted {
    /// One word for a label or a log.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Manifest(_) => "manifest",
            Self::Blob(_) => "blob",
            Self::Referrers { .. } => "referrers",
        }
    }
}

/// What a request is for.
#[derive(Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "nearly every request is a pull, which a box would cost an allocation"
)]
pub(crate) enum Route {
    /// `/v2/`, by which a client checks that this is a registry.
    VersionCheck,
    Pull(Pull),
}

impl Pull {
    /// A request of our own for a manifest, to give to a source.
    pub fn manifest(repo: &Repo, reference: &Reference) -> Self {
        let wanted = Wanted::Manifest(reference.clone());
        Self::new(repo, &format!("manifests/{reference}"), wanted)
    }

    /// A request of our own for a blob, from the byte `start` on.
    pub fn blob(repo: &Repo, digest: &Digest, start: u64) -> Self {
        let wanted = Wanted::Blob(digest.clone());
        Self::new(repo, &format!("blobs/{digest}"), wanted).starting_at(start)
    }

    /// The same request, for all that follows the first `start` bytes.
    pub fn starting_at(mut self, start: u64) -> Self {
        self.request.range = (start > 0).then(|| format!("bytes={start}-"));
        self
    }

    /// The registry is named as containerd names it to a mirror, which leaves no doubt about it.
    fn new(repo: &Repo, resource: &str, wanted: Wanted) -> Self {
        let request = RequestHead {
            target: format!("/v2/{}/{resource}", repo.path()),
            ..RequestHead::default()
        };
        let pull = Self {
            candidate_repos: vec![repo.clone()],
            wanted,
            is_mirrored: true,
            request,
        };
        pull.with_param("ns", repo.registry())
    }

    /// The same request with one more parameter in its query.
    pub fn with_param(mut self, name: &str, value: &str) -> Self {
        let target = &mut self.request.target;
        target.push(if target.contains('?') { '&' } else { '?' });
        *target += &form_urlencoded::Serializer::new(String::new())
            .append_pair(name, value)
            .finish();
        self
    }

    /// A parameter of its query.
    pub fn param(&self, name: &str) -> Option<Cow<'_, str>> {
        let (_, query) = self.request.target.split_once('?')?;
        param(query, name)
    }

    /// Whether it may be for less than a whole blob.
    pub fn has_range(&self) -> bool {
        self.request.range.is_some()
    }

    /// The chain that the caller has shown, and has the key of. Nothing else of it is checked.
    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        self.request.certificates.as_deref().unwrap_or_default()
    }

    /// Whether only the reply's headers are wanted.
    pub fn is_head(&self) -> bool {
        self.request.method == Method::HEAD
    }

    /// The caller's bearer token, if it came over TLS.
    pub fn token(&self) -> Option<&str> {
        self.request.bearer_token.as_deref()
    }

    /// The login that the kubelet has chosen for this pull. A runtime shows it to its mirror after
    /// [`Refusal::challenge`]. Under a rewritten name the kubelet finds none.
    pub fn login(&self) -> Option<&Credential> {
        self.request.login.as_ref().filter(|_| self.is_mirrored)
    }

    /// The part that is asked for of a blob of `size` bytes.
    pub fn part(&self, size: u64) -> Result<Part, Refusal> {
        range::requested(self.request.range.as_deref(), size).ok_or_else(|| {
            let status = StatusCode::RANGE_NOT_SATISFIABLE;
            Refusal::new(
                status,
                ErrorCode::SizeInvalid,
                "the range starts past the end",
            )
            .with_header("content-range", &format!("bytes */{size}"))
        })
    }

    /// The refusal for an image that nothing in the cluster names.
    pub fn unknown(&self) -> Refusal {
        let code = match self.wanted {
            Wanted::Blob(_) => ErrorCode::BlobUnknown,
            Wanted::Manifest(_) | Wanted::Referrers { .. } => ErrorCode::ManifestUnknown,
        };
        let message = "kuik serves only images that a pod, a workload or a CachedImage names";
        Refusal::new(StatusCode::NOT_FOUND, code, message)
    }
}

/// `proxy` is the address that rewritten image names start with.
pub(crate) fn route(mut request: RequestHead, proxy: &Proxy) -> Result<Route, Refusal> {
    if request.method != Method::GET && request.method != Method::HEAD {
        return Err(Refusal::new(
            StatusCode::METHOD_NOT_ALLOWED,
            ErrorCode::Unsupported,
            "the cache is read-only",
        ));
    }
    let target = request.target.as_str();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    if matches!(path, "/v2" | "/v2/") {
        return Ok(Route::VersionCheck);
    }

    // The path is read from the right, since a repository may have a segment called `manifests`.
    let path = path.strip_prefix("/v2/").ok_or_else(unsupported)?;
    let (path, reference) = path.rsplit_once('/').ok_or_else(unsupported)?;
    let (name, collection) = path.rsplit_once('/').ok_or_else(unsupported)?;
    let wanted = wanted(collection, reference, query)?;

    let mirrored_name = mirrored_name(name, query, proxy);
    let candidate_repos = match &mirrored_name {
        Some(full_name) => full_name.parse().into_iter().collect(),
        None => rewrite::repositories(name),
    };
    if candidate_repos.is_empty() {
        return Err(invalid(
            ErrorCode::NameInvalid,
            "the repository name is invalid",
        ));
    }
    // A blob's entity tag is its digest. A client that holds part of anything else gets the whole.
    if let (Some(condition), Wanted::Blob(digest)) = (&request.if_range, &wanted)
        && *condition != format!("\"{digest}\"")
    {
        request.range = None;
    }
    Ok(Route::Pull(Pull {
        candidate_repos,
        wanted,
        is_mirrored: mirrored_name.is_some(),
        request,
    }))
}

fn wanted(collection: &str, reference: &str, query: &str) -> Result<Wanted, Refusal> {
    // Some clients escape the colon of a digest. No other escape is part of a valid reference.
    let reference = reference.replace("%3A", ":").replace("%3a", ":");
    let digest = || {
        reference
            .parse::<Digest>()
            .map_err(|why| invalid(ErrorCode::DigestInvalid, why))
    };
    match collection {
        "manifests" => match reference.parse() {
            Ok(reference) => Ok(Wanted::Manifest(reference)),
            Err(why) if reference.contains(':') => Err(invalid(ErrorCode::DigestInvalid, why)),
            // No manifest has such a name, and the specification wants that said.
            Err(why) => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                ErrorCode::ManifestUnknown,
                why,
            )),
        },
        "blobs" => Ok(Wanted::Blob(digest()?)),
        "referrers" => Ok(Wanted::Referrers {
            subject: digest()?,
            artifact_type: param(query, "artifactType").map(Into::into),
        }),
        _ => Err(unsupported()),
    }
}

/// containerd names the registry in `ns` when it uses us as a mirror. If that registry is the proxy
/// itself, the name is a rewritten one like any other. CRI-O has the registry in the path.
fn mirrored_name(name: &str, query: &str, proxy: &Proxy) -> Option<String> {
    let full_name = match param(query, "ns") {
        Some(registry) => format!("{registry}/{name}"),
        None => rewrite::mirrored_name(name)?,
    };
    proxy.strip(&full_name).is_none().then_some(full_name)
}

fn param<'a>(query: &'a str, name: &str) -> Option<Cow<'a, str>> {
    let (_, value) = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name)?;
    Some(value)
}

fn unsupported() -> Refusal {
    let message = "only manifests, blobs and referrers are served";
    Refusal::new(StatusCode::NOT_FOUND, ErrorCode::Unsupported, message)
}

fn invalid(code: ErrorCode, why: impl ToString) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, code, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The candidates of a request for `target`, or the status of its refusal.
    fn candidates(target: &str) -> Result<Vec<String>, u16> {
        let request = RequestHead {
            target: target.into(),
            ..RequestHead::default()
        };
        match route(request, &Proxy::new(7439)) {
            Ok(Route::Pull(pull)) => Ok(pull.candidate_repos.iter().map(Repo::to_string).collect()),
            Ok(Route::VersionCheck) => Ok(Vec::new()),
            Err(refusal) => Err(refusal.status().as_u16()),
        }
    }

    #[test]
    fn repositories_may_be_called_like_the_collections() {
        let found = candidates("/v2/r.example/manifests/blobs/tags/manifests/1");
        assert_eq!(found.unwrap(), ["r.example/manifests/blobs/tags"]);
    }

    #[test]
    fn a_mirror_request_has_one_candidate_and_a_dash_has_two() {
        let mirrored = candidates("/v2/reg-1/app/manifests/1?ns=r.example%3A5000");
        assert_eq!(mirrored.unwrap(), ["r.example:5000/reg-1/app"]);
        for target in [
            "/v2/reg-1/app/manifests/1",
            "/v2/reg-1/app/manifests/1?ns=localhost%3A7439",
        ] {
            assert_eq!(
                candidates(target).unwrap(),
                ["docker.io/reg-1/app", "reg:1/app"]
            );
        }
    }

    #[test]
    fn paths_that_climb_are_refused() {
        for target in [
            "/v2/../manifests/1",
            "/v2/a/blobs/sha256:..%2f..",
            "/v2/a/manifests/sha256:..",
            "/v2/a/manifests/1?ns=..",
        ] {
            assert_eq!(candidates(target), Err(400), "{target}");
        }
        assert_eq!(candidates("/v2/a/blobs/../../x"), Err(404));
        assert_eq!(candidates("/v2/a/manifests/.."), Err(404));
    }
}
