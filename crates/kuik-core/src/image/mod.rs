//! Image references, by the grammar of the distribution project.

mod grammar;

use std::{fmt, str::FromStr, sync::Arc};

use derive_more::Display;

pub(crate) use self::grammar::split_registry;
use self::grammar::{MAX_TAG_LEN, is_path_segment, is_registry};
pub use self::grammar::{is_loopback_host, is_tag};
use crate::{Digest, InvalidDigest, digest::is_lowercase_hex};

const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_ALIASES: [&str; 3] = [DOCKER_HUB, "index.docker.io", "registry-1.docker.io"];
const MAX_NAME_LEN: usize = 255;

/// Why text is not an image reference.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidReference {
    /// There is no text.
    #[error("it is empty")]
    Empty,
    /// It is a URL.
    #[error("it must not start with a scheme such as https://")]
    Scheme,
    /// The first segment is neither a host nor a path segment.
    #[error("the registry is not a host name or address with an optional port")]
    Registry,
    /// The path breaks the grammar.
    #[error(
        "the repository must be lowercase letters and digits, joined by '/', '.', '_', '__' or \
         dashes"
    )]
    Path,
    /// The name is longer than runtimes accept.
    #[error("the registry and repository together pass {MAX_NAME_LEN} characters")]
    TooLong,
    /// The tag breaks the grammar.
    #[error(
        "a tag is 1 to {MAX_TAG_LEN} letters, digits, '_', '.' or '-', and does not start with \
         '.' or '-'"
    )]
    Tag,
    /// The digest breaks the grammar.
    #[error(transparent)]
    Digest(#[from] InvalidDigest),
    /// A bare repository was expected.
    #[error("a repository has no tag or digest")]
    NotBare,
    /// It is the ID of an image on a node.
    #[error("64 hex digits are an image ID, which no registry serves")]
    ImageId,
}

/// A normalized repository: `nginx` is `docker.io/library/nginx`.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Display)]
#[display("{name}")]
pub struct Repo {
    name: Arc<str>,
    /// The position of the slash that ends the registry.
    slash: usize,
}

impl Repo {
    fn parse_name(name: &str) -> Result<Self, InvalidReference> {
        if name.len() == 64 && is_lowercase_hex(name) {
            return Err(InvalidReference::ImageId);
        }
        let (registry, path) = split_registry(name);
        let registry = registry.unwrap_or(DOCKER_HUB).to_ascii_lowercase();
        if !is_registry(&registry) {
            return Err(InvalidReference::Registry);
        }
        if !path.split('/').all(is_path_segment) {
            return Err(InvalidReference::Path);
        }
        let is_on_hub = DOCKER_HUB_ALIASES.contains(&registry.as_str());
        let registry = if is_on_hub { DOCKER_HUB } else { &registry };
        let name = if is_on_hub && !path.contains('/') {
            format!("{registry}/library/{path}")
        } else {
            format!("{registry}/{path}")
        };
        if name.len() > MAX_NAME_LEN {
            return Err(InvalidReference::TooLong);
        }
        Ok(Self {
            name: name.into(),
            slash: registry.len(),
        })
    }

    /// Normalizes the start of repository names, given with its last slash: `shop/` is
    /// `docker.io/shop/`.
    pub fn normalize_prefix(prefix: &str) -> Result<String, InvalidReference> {
        // Two more segments keep Docker Hub's `library/` from being added.
        let repo: Self = format!("{prefix}x/x").parse()?;
        Ok(repo.as_str().strip_suffix("x/x").unwrap_or_default().into())
    }

    /// The host with its port, if any: `registry.example:5000`.
    pub fn registry(&self) -> &str {
        &self.name[..self.slash]
    }

    /// The path within the registry: `library/nginx`.
    pub fn path(&self) -> &str {
        &self.name[self.slash + 1..]
    }

    /// Registry and path together.
    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// Whether the registry is Docker Hub.
    pub fn is_docker_hub(&self) -> bool {
        self.registry() == DOCKER_HUB
    }

    /// The image that `reference` names in this repository.
    pub fn image(&self, reference: Reference) -> ImageRef {
        let (tag, digest) = match reference {
            Reference::Tag(tag) => (Some(tag), None),
            Reference::Digest(digest) => (None, Some(digest)),
        };
        ImageRef::new(self.clone(), tag, digest)
    }
}

impl FromStr for Repo {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        let image: ImageRef = text.parse()?;
        let (_, tag_and_digest) = ImageRef::split(text);
        if tag_and_digest.is_empty() {
            Ok(image.repo().clone())
        } else {
            Err(InvalidReference::NotBare)
        }
    }
}

/// What a registry is asked for: a tag or a digest.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Display)]
pub enum Reference {
    /// A name that can move. Parse it, to know that it is safe in a URL.
    Tag(Arc<str>),
    /// Exact content.
    Digest(Digest),
}

impl FromStr for Reference {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        if text.contains(':') {
            Ok(Self::Digest(text.parse()?))
        } else {
            Ok(Self::Tag(parse_tag(text)?))
        }
    }
}

/// A normalized image reference. With neither tag nor digest written, the tag is `latest`.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageRef {
    /// An image is the key of many tables, which share one copy of it.
    parts: Arc<Parts>,
}

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Parts {
    repo: Repo,
    tag: Option<Arc<str>>,
    digest: Option<Digest>,
}

impl ImageRef {
    fn new(repo: Repo, tag: Option<Arc<str>>, digest: Option<Digest>) -> Self {
        let parts = Arc::new(Parts { repo, tag, digest });
        Self { parts }
    }

    /// Splits an image as written into its name and the rest (`:tag`, `@digest`, both or nothing).
    pub fn split(text: &str) -> (&str, &str) {
        let before_digest = text.split('@').next().unwrap_or(text);
        let last_segment = before_digest.rfind('/').map_or(0, |slash| slash + 1);
        // A colon in an earlier segment belongs to the registry's port.
        match before_digest[last_segment..].find(':') {
            Some(colon) => text.split_at(last_segment + colon),
            None => text.split_at(before_digest.len()),
        }
    }

    /// The repository.
    pub fn repo(&self) -> &Repo {
        &self.parts.repo
    }

    /// The tag, absent only when the image is named by digest alone.
    pub fn tag(&self) -> Option<&str> {
        self.parts.tag.as_deref()
    }

    /// The digest that pins the image.
    pub fn digest(&self) -> Option<&Digest> {
        self.parts.digest.as_ref()
    }

    /// What a runtime asks the registry for. A digest wins over a tag.
    pub fn reference(&self) -> Reference {
        match self.digest() {
            Some(digest) => Reference::Digest(digest.clone()),
            None => Reference::Tag(self.parts.tag.clone().unwrap_or_else(|| "latest".into())),
        }
    }

    /// The image as a registry sees it: without the tag, when there is also a digest.
    pub fn pulled(&self) -> Self {
        if self.tag().is_some() && self.digest().is_some() {
            self.repo().image(self.reference())
        } else {
            self.clone()
        }
    }
}

impl FromStr for ImageRef {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        if text.is_empty() {
            return Err(InvalidReference::Empty);
        }
        if text.contains("://") {
            return Err(InvalidReference::Scheme);
        }
        let (name, rest) = Self::split(text);
        let repo = Repo::parse_name(name)?;
        let (before_digest, digest) = match rest.split_once('@') {
            Some((before, digest)) => (before, Some(digest.parse()?)),
            None => (rest, None),
        };
        let tag = match before_digest.strip_prefix(':') {
            Some(tag) => Some(parse_tag(tag)?),
            None if digest.is_some() => None,
            None => Some("latest".into()),
        };
        Ok(Self::new(repo, tag, digest))
    }
}

impl fmt::Debug for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.repo().as_str())?;
        if let Some(tag) = self.tag() {
            write!(f, ":{tag}")?;
        }
        if let Some(digest) = self.digest() {
            write!(f, "@{digest}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

crate::serde_as_text!(ImageRef);
crate::serde_as_text!(Repo);

fn parse_tag(tag: &str) -> Result<Arc<str>, InvalidReference> {
    if is_tag(tag) {
        Ok(tag.into())
    } else {
        Err(InvalidReference::Tag)
    }
}

#[cfg(test)]
mod tests;
