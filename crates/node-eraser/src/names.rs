//! The many names of an image on a node, and lists that name images.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use kuik_core::{
    Digest, ImageRef, InvalidReference, Repo,
    rewrite::{self, DEFAULT_PROXY_PORT, Proxy},
    text::shorten,
};

use node_runtime::cri::Image;

/// The shortest start of an ID that counts, which is what `crictl images` prints.
const SHORT_ID_LEN: usize = 12;

const FULL_ID_LEN: usize = 64;

/// Everything that an image answers to, normalized.
#[derive(Default)]
pub struct Aliases {
    id: String,
    /// Its ID, tags, digests, and digests with their repositories.
    names: Vec<String>,
    pub repos: Vec<Repo>,
}

impl Aliases {
    /// `proxy_port` is that of the image cache, where it is not the usual one.
    pub fn of(image: &Image, proxy_port: Option<u16>) -> Self {
        let ports = [DEFAULT_PROXY_PORT].into_iter().chain(proxy_port);
        let proxies: Vec<_> = ports.map(Proxy::new).collect();
        let id = normalize(&image.id);
        let mut aliases = Self {
            names: vec![id.clone()],
            id,
            repos: Vec::new(),
        };
        for name in image.repo_tags.iter().chain(&image.repo_digests) {
            aliases.names.push(normalize(name));
            aliases.add(name);
            // An image that came through the cache is also the image that its pod's author wrote.
            if let Some(proxy) = proxies.iter().find(|proxy| proxy.strip(name).is_some()) {
                aliases.add(&proxy.original(name, None, |_| false));
            }
        }
        aliases
    }

    fn add(&mut self, name: &str) {
        let Ok(image) = name.parse::<ImageRef>() else {
            return;
        };
        self.names.push(image.pulled().to_string());
        if !self.repos.contains(image.repo()) {
            self.repos.push(image.repo().clone());
        }
    }

    /// What the image would be if a port of `localhost` in its names were the cache's. That is a
    /// guess, which may keep an image and must never remove one.
    pub fn behind_any_proxy(image: &Image) -> Self {
        let mut aliases = Self::default();
        for name in image.repo_tags.iter().chain(&image.repo_digests) {
            if Proxy::named_in(name).is_some()
                && let Ok(proxied) = name.parse::<ImageRef>()
            {
                for repo in rewrite::repositories(proxied.repo().path()) {
                    aliases
                        .names
                        .push(repo.image(proxied.reference()).to_string());
                    aliases.repos.push(repo);
                }
            }
        }
        aliases
    }

    pub fn is_named_pause(&self) -> bool {
        self.repos.iter().any(|repo| {
            let name = repo.path().rsplit('/').next().unwrap_or_default();
            name == "pause" || name.ends_with("-pause") || name.starts_with("pause-")
        })
    }
}

/// The one spelling of a name in use. A digest stands for itself, whichever repository it came
/// with.
fn normalize(name: &str) -> String {
    let as_id = format!("sha256:{name}").parse::<Digest>();
    if let Ok(digest) = as_id.or_else(|_| name.parse()) {
        return digest.to_string();
    }
    let Ok(image) = name.parse::<ImageRef>() else {
        return name.into();
    };
    match image.digest() {
        Some(digest) => digest.to_string(),
        None => image.to_string(),
    }
}

fn is_id(hex: &str) -> bool {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    (SHORT_ID_LEN..=FULL_ID_LEN).contains(&hex.len()) && hex.bytes().all(is_digit)
}

/// A set of images, by name or by pattern.
#[derive(Debug, Default)]
pub struct Names {
    everything: bool,
    exact: HashSet<String>,
    short_ids: Vec<String>,
    repos: HashSet<Repo>,
    prefixes: Vec<String>,
    /// What precedes the first colon of each entry that ends in `:*`.
    stems: Vec<String>,
}

impl Names {
    /// Names as runtimes and pods have them. None is refused.
    pub fn in_use(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            exact: names
                .into_iter()
                .map(|name| normalize(name.as_ref()))
                .collect(),
            ..Self::default()
        }
    }

    /// Adds what a person wrote: a name, a digest, an ID, `*`, `prefix/*` or `repository:*`.
    pub fn add(&mut self, entry: &str) -> Result<()> {
        let added = self.add_parsed(entry);
        added.map_err(|why| anyhow!("{:?} is not an image: {why}", shorten(entry, 300)))
    }

    fn add_parsed(&mut self, entry: &str) -> Result<(), InvalidReference> {
        let hex = entry.strip_prefix("sha256:").unwrap_or(entry);
        if entry == "*" {
            self.everything = true;
        } else if is_id(hex) && hex.len() == FULL_ID_LEN {
            self.exact.insert(format!("sha256:{hex}"));
        } else if is_id(hex) {
            self.short_ids.push(format!("sha256:{hex}"));
        } else if let Some(repo) = entry.strip_suffix(":*") {
            self.repos.insert(repo.parse()?);
            self.stems.extend(entry.split(':').next().map(Into::into));
        } else if let Some(prefix) = entry.strip_suffix("/*") {
            self.prefixes
                .push(Repo::normalize_prefix(&format!("{prefix}/"))?);
        } else {
            let image: ImageRef = entry.parse()?;
            self.exact.insert(image.pulled().to_string());
        }
        Ok(())
    }

    /// Reads the list in `field`. An error names the entry, as in `images[1]`.
    pub fn parse(field: &str, entries: &[String]) -> Result<Self> {
        let mut names = Self::default();
        for (index, entry) in entries.iter().enumerate() {
            names
                .add(entry)
                .map_err(|why| anyhow!("{field}[{index}]: {why}"))?;
        }
        Ok(names)
    }

    /// Eraser takes `web:*` for any name that starts with `web`, and so for `web-worker:1` too.
    pub fn would_cover_in_eraser(&self, image: &Image) -> bool {
        let mut names = image.repo_tags.iter().chain(&image.repo_digests);
        names.any(|name| self.stems.iter().any(|stem| name.starts_with(stem)))
    }

    /// The first of the image's names that is in the set as such, and not by a pattern.
    pub fn exact_match<'a>(&self, image: &'a Aliases) -> Option<&'a str> {
        let mut names = image.names.iter();
        names
            .find(|name| self.exact.contains(*name))
            .map(String::as_str)
    }

    /// Whether the set could cover an image that has this name. Only a node can tell what an ID or a
    /// digest stands for.
    pub fn may_cover(&self, name: &ImageRef) -> bool {
        let mut aliases = Aliases::default();
        aliases.add(&name.to_string());
        let is_by_content = |entry: &String| entry.starts_with("sha256:") || entry.contains('@');
        self.covers(&aliases) || !self.short_ids.is_empty() || self.exact.iter().any(is_by_content)
    }

    pub fn covers(&self, image: &Aliases) -> bool {
        let covers_repo = |repo: &Repo| {
            self.repos.contains(repo)
                || self
                    .prefixes
                    .iter()
                    .any(|prefix| repo.as_str().starts_with(prefix))
        };
        self.everything
            || self.exact_match(image).is_some()
            || image.repos.iter().any(covers_repo)
            || self
                .short_ids
                .iter()
                .any(|start| image.id.starts_with(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(entry: &str, tag: &str) -> bool {
        let image = Image {
            id: Digest::of("id").to_string(),
            repo_tags: vec![tag.into()],
            ..Image::default()
        };
        Names::parse("images", &[entry.into()])
            .unwrap()
            .covers(&Aliases::of(&image, None))
    }

    #[test]
    fn entries_cover_what_they_say_and_no_more() {
        let id = Digest::of("id");
        for (entry, tag) in [
            ("alpine:3.7", "docker.io/library/alpine:3.7"),
            ("reg.example:5000/app:*", "reg.example:5000/app:1"),
            ("docker.io/library/*", "localhost:7439/nginx:1"),
            (id.hex(), "a:1"),
            (&id.hex()[..13], "a:1"),
        ] {
            assert!(covers(entry, tag), "{entry} and {tag}");
        }
        for (entry, tag) in [
            ("alpine", "docker.io/library/alpine:3.7"),
            ("reg.example:5000/app:*", "reg.example:5000/app-two:1"),
            ("reg.example:5000/app:*", "reg.example:5000/b:1"),
            ("docker.io/lib/*", "docker.io/library/nginx:1"),
        ] {
            assert!(!covers(entry, tag), "{entry} and {tag}");
        }
    }

    #[test]
    fn an_error_names_the_entry() {
        let error = Names::parse("images", &["a".into(), "Not Valid".into()]).unwrap_err();
        assert!(error.to_string().starts_with("images[1]"));
    }
}
