//! How the image cache points a pod's images at the node proxy, and how the originals are read
//! back.
//!
//! A path cannot hold a colon, so a registry's port is written with a dash. That loses something:
//! `registry-5000/app` is also a repository on Docker Hub. An annotation on the pod therefore keeps
//! the original.
//!
//! ```
//! use kuik_core::rewrite::{Proxy, see_through};
//!
//! let rewritten = Proxy::new(7439).rewrite("registry:5000/app:1").unwrap();
//! assert_eq!(rewritten, "localhost:7439/registry-5000/app:1");
//! assert_eq!(see_through(&rewritten, Some("registry:5000/app:1")), "registry:5000/app:1");
//! ```

use crate::{ImageRef, Repo, image::split_registry, names};

/// The port that the node proxy listens on unless told otherwise.
pub const DEFAULT_PROXY_PORT: u16 = 7439;
/// The label on pods that the webhook has seen.
pub const MANAGED_LABEL: &str = "kuik.enix.io/managed";
/// The annotation that is `"true"` on pods whose images are rewritten.
pub const REWRITE_ANNOTATION: &str = "kuik.enix.io/rewrite-images";
/// The annotation by which the cache's first webhook leaves a rewrite to its last, which removes it.
pub const PENDING_ANNOTATION: &str = "kuik.enix.io/rewrite-pending";
/// The annotation in which the repair records how it has moved a pod between names.
pub const MOVES_ANNOTATION: &str = "kuik.enix.io/moves";
/// The reason of the event on a pod whose image the API server would not have changed.
pub const MOVE_REFUSED: &str = "MoveRefused";
/// The reason of the event on a pod whose runtime reports the mirror's 404 in the place of its
/// registry's own error.
pub const PULL_ERROR_HIDDEN: &str = "PullErrorHidden";
/// The reason of that event if the registry wants a login.
pub const PULL_REFUSAL_HIDDEN: &str = "PullRefusalHidden";
/// The label that, with the value `ignore`, keeps a pod or a namespace away from the cache.
pub const POLICY_LABEL: &str = "kube-image-keeper.enix.io/image-caching-policy";

/// What the path of a [`Proxy::mirror_location`] starts with. No registry can have this name.
const MIRROR_PATH: &str = "mirror.kuik.invalid/";

/// Which of a pod's lists a container is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ContainerKind {
    /// `initContainers`, sidecars included.
    Init,
    /// `containers`.
    Main,
    /// `ephemeralContainers`.
    Ephemeral,
}

impl ContainerKind {
    /// The list's name in the pod spec.
    pub fn field(self) -> &'static str {
        match self {
            Self::Init => "initContainers",
            Self::Main => "containers",
            Self::Ephemeral => "ephemeralContainers",
        }
    }

    /// The annotation that holds a container's image as its author wrote it.
    pub fn original_key(self, container: &str) -> String {
        let prefix = match self {
            Self::Init => "original-init-image-",
            Self::Main | Self::Ephemeral => "original-image-",
        };
        names::container_key(prefix, container)
    }
}

/// The annotation that holds a volume's image as its author wrote it.
pub fn original_volume_key(volume: &str) -> String {
    names::container_key("original-volume-image-", volume)
}

/// The node proxy's address as it appears in image names.
#[derive(Clone, Debug)]
pub struct Proxy {
    port: u16,
    prefix: String,
}

impl Proxy {
    /// The proxy on `localhost:<port>`.
    pub fn new(port: u16) -> Self {
        Self {
            port,
            prefix: format!("localhost:{port}/"),
        }
    }

    /// Its host and port.
    pub fn address(&self) -> &str {
        self.prefix.trim_end_matches('/')
    }

    /// The proxy that `image` would be pulled through, if its registry is a port of `localhost`.
    pub fn named_in(image: &str) -> Option<Self> {
        let (port, _) = image.strip_prefix("localhost:")?.split_once('/')?;
        Some(Self::new(port.parse().ok()?))
    }

    /// `image` as it is pulled through the proxy, unless a runtime would refuse that name.
    pub fn rewrite(&self, image: &str) -> Option<String> {
        let rewritten = match split_registry(image) {
            (Some(registry), path) => {
                format!("{}{}/{path}", self.prefix, registry.replace(':', "-"))
            }
            (None, _) => format!("{}{image}", self.prefix),
        };
        rewritten.parse::<ImageRef>().is_ok().then_some(rewritten)
    }

    /// Where a runtime that names no registry to its mirror, as CRI-O, finds `repo`.
    pub fn mirror_location(&self, repo: &Repo) -> String {
        // No host has two underscores in a row, and a path may.
        let registry = repo.registry().replace(':', "__");
        format!("{}{MIRROR_PATH}{registry}/{}", self.prefix, repo.path())
    }

    /// What follows the proxy's address, if `image` is pulled through it.
    pub fn strip<'a>(&self, image: &'a str) -> Option<&'a str> {
        image.strip_prefix(&self.prefix)
    }

    /// Whether the rewritten name of `image` would lead to no other repository that `is_proxied`.
    ///
    /// `registry:5000/app` and Docker Hub's `registry-5000/app` rewrite alike, so the second of
    /// them to come must keep its name.
    pub fn is_name_free(&self, image: &str, is_proxied: impl Fn(&Repo) -> bool) -> bool {
        let (Ok(parsed), Some(rewritten)) = (image.parse::<ImageRef>(), self.rewrite(image)) else {
            return false;
        };
        let (path, ..) = ImageRef::split(self.strip(&rewritten).unwrap_or_default());
        let candidates = repositories(path);
        let own = parsed.repo();
        let is_rival = |other: &Repo| other != own && is_proxied(other);
        candidates.contains(own) && !candidates.iter().any(is_rival)
    }

    /// The repositories that the proxy may be asked for by a pull of `image`.
    ///
    /// Any host counts that has the proxy's port, since a node has many names for its loopback.
    pub fn repositories_behind(&self, image: &str) -> Vec<Repo> {
        let (name, _) = ImageRef::split(image);
        let (Some(registry), path) = split_registry(name) else {
            return Vec::new();
        };
        match registry.rsplit_once(':') {
            Some((_, port)) if port.parse() == Ok(self.port) => repositories(path),
            _ => Vec::new(),
        }
    }

    /// The image that the author of a container wrote.
    ///
    /// The annotation is believed only if it rewrites to `image`, since pod specs get copied and
    /// edited. Without it, `is_known` settles whether a dash stood for a port.
    pub fn original(
        &self,
        image: &str,
        annotation: Option<&str>,
        is_known: impl Fn(&ImageRef) -> bool,
    ) -> String {
        let Some(rest) = self.strip(image) else {
            return image.into();
        };
        if let Some(annotation) = annotation
            && self.rewrites_to(annotation, image)
        {
            return annotation.into();
        }
        let mut candidates = candidate_names(rest);
        let known = candidates
            .iter()
            .position(|name| name.parse().is_ok_and(|image| is_known(&image)));
        candidates.swap_remove(known.unwrap_or(0))
    }

    fn rewrites_to(&self, written: &str, image: &str) -> bool {
        self.rewrite(written).as_deref() == Some(image)
    }
}

/// The image as it was written, for those who do not know the proxy's port.
///
/// Any port but the usual one may be a registry of the user's, so there the annotation must show
/// the rewrite.
pub fn see_through(image: &str, annotation: Option<&str>) -> String {
    if let Some(annotation) = annotation
        && Proxy::named_in(image).is_some_and(|proxy| proxy.rewrites_to(annotation, image))
    {
        return annotation.into();
    }
    Proxy::new(DEFAULT_PROXY_PORT).original(image, None, |_| false)
}

/// The repository's name, if `path` is that of a [`Proxy::mirror_location`].
pub fn mirrored_name(path: &str) -> Option<String> {
    let (registry, rest) = path.strip_prefix(MIRROR_PATH)?.split_once('/')?;
    Some(format!("{}/{rest}", registry.replace("__", ":")))
}

/// Whether an image is written without its registry. containerd takes that for Docker Hub, and
/// CRI-O goes through the node's own list of registries.
pub fn is_short_name(image: &str) -> bool {
    split_registry(image).0.is_none()
}

/// The repositories that a path under the proxy can stand for, the likelier first.
pub fn repositories(path: &str) -> Vec<Repo> {
    candidate_names(path)
        .iter()
        .filter_map(|text| text.parse().ok())
        .collect()
}

/// The one or two names that rewrite to `path`, the likelier first.
///
/// A first segment that ends in `-5000` may have ended in `:5000`. That is the likelier if what
/// comes before looks like a host.
fn candidate_names(path: &str) -> Vec<String> {
    let Some((first, rest)) = path.split_once('/') else {
        return vec![path.into()];
    };
    match first.rsplit_once('-') {
        Some((host, port)) if port.parse::<u16>().is_ok() => {
            let with_port = format!("{host}:{port}/{rest}");
            if host == "localhost" || host.contains('.') {
                vec![with_port, path.into()]
            } else {
                vec![path.into(), with_port]
            }
        }
        _ => vec![path.into()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_images_never_share_a_rewritten_name() {
        let proxy = Proxy::new(DEFAULT_PROXY_PORT);
        let is_free_beside = |other: &str| {
            proxy.is_name_free("registry-5000/app:1", |repo| {
                *repo == other.parse().unwrap()
            })
        };
        assert!(is_free_beside("registry-5000/app"));
        assert!(!is_free_beside("registry:5000/app"));
    }

    #[test]
    fn the_image_is_kept_as_written() {
        let proxy = Proxy::new(7439);
        assert_eq!(
            proxy.rewrite("nginx:1.27").unwrap(),
            "localhost:7439/nginx:1.27"
        );
        assert_eq!(
            proxy.rewrite("reg.example:5000/app").unwrap(),
            "localhost:7439/reg.example-5000/app"
        );
    }

    #[test]
    fn names_that_would_be_invalid_are_not_rewritten() {
        for image in [
            "[::1]:5000/app",
            "Reg.Example/app",
            &format!("r.example/{}", "a".repeat(240)),
        ] {
            assert!(image.parse::<ImageRef>().is_ok());
            assert_eq!(Proxy::new(7439).rewrite(image), None, "{image}");
        }
    }

    #[test]
    fn a_dash_is_settled_by_the_annotation_then_by_what_is_known() {
        let proxy = Proxy::new(7439);
        let image = "localhost:7439/registry-5000/app:1";
        assert_eq!(
            proxy.original(image, Some("registry:5000/app:1"), |_| false),
            "registry:5000/app:1"
        );
        assert_eq!(
            proxy.original(image, None, |known| !known.repo().is_docker_hub()),
            "registry:5000/app:1"
        );
        assert_eq!(
            proxy.original(image, Some("stale:2"), |_| false),
            "registry-5000/app:1"
        );
        assert_eq!(
            proxy.original("localhost:7439/r.example-5000/app", None, |_| false),
            "r.example:5000/app"
        );
        assert_eq!(
            proxy.original("localhost:5001/app:1", Some("nginx"), |_| true),
            "localhost:5001/app:1"
        );
    }

    #[test]
    fn another_port_is_seen_through_only_with_its_annotation() {
        assert_eq!(
            see_through("localhost:7439/r.example-5000/a:1", None),
            "r.example:5000/a:1"
        );
        assert_eq!(see_through("localhost:8000/a:1", Some("a:1")), "a:1");
        assert_eq!(
            see_through("localhost:8000/a:1", Some("b:1")),
            "localhost:8000/a:1"
        );
    }
}
