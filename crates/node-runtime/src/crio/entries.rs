//! The entries of `registries.conf`. Nothing here does I/O.

use std::collections::BTreeMap;

use kuik_core::{Repo, rewrite::Proxy};
use serde::{Deserialize, Serialize};

/// One file, or all of a node's in the order in which they are read.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Registries {
    pub registry: Vec<Entry>,
    /// The lists of the first format, by their names: `search`, `insecure` and `block`.
    #[serde(skip_serializing)]
    registries: BTreeMap<String, OldList>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OldList {
    registries: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Entry {
    /// The names that it applies to. If this is empty, those under `location`.
    prefix: String,
    location: String,
    #[serde(skip_serializing_if = "is_false")]
    insecure: bool,
    #[serde(skip_serializing)]
    blocked: bool,
    #[serde(skip_serializing)]
    mirror_by_digest_only: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mirror: Vec<Mirror>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "kebab-case")]
struct Mirror {
    location: String,
    #[serde(skip_serializing_if = "is_false")]
    insecure: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pull_from_mirror: Option<String>,
}

fn is_false(value: &bool) -> bool {
    !value
}

/// What follows `prefix` in the name of `repo`, if that is under it. A prefix such as `*.example.com`
/// stands for hosts.
pub fn rest_after<'a>(prefix: &str, repo: &'a Repo) -> Option<&'a str> {
    let name = repo.as_str();
    if let Some(domain) = prefix.strip_prefix('*') {
        let host = repo.registry().split(':').next()?;
        return host.ends_with(domain).then(|| &name[host.len()..]);
    }
    // A prefix without a port applies to every port of its host.
    let rest = name.strip_prefix(prefix)?;
    (rest.is_empty() || rest.starts_with(['/', ':'])).then_some(rest)
}

impl Entry {
    fn prefix(&self) -> &str {
        let stated = if self.prefix.is_empty() {
            &self.location
        } else {
            &self.prefix
        };
        stated.trim_end_matches('/')
    }
}

impl Registries {
    /// The one entry that lets the runtime pull rewritten names. From 1.35 on, it trusts no loopback.
    pub fn trusting(proxy: &Proxy) -> Self {
        let entry = Entry {
            prefix: proxy.address().into(),
            location: proxy.address().into(),
            insecure: true,
            ..Entry::default()
        };
        Self {
            registry: vec![entry],
            ..Self::default()
        }
    }

    /// Takes in a later file.
    pub fn add(&mut self, file: Self) {
        for (kind, list) in file.registries {
            for location in list.registries.into_iter().filter(|_| kind != "search") {
                self.registry.push(Entry {
                    location,
                    insecure: kind == "insecure",
                    blocked: kind == "block",
                    ..Entry::default()
                });
            }
        }
        self.registry.extend(file.registry);
    }

    /// The entry that puts the proxy before all else that `repo` is pulled from, or else why there must
    /// be none.
    pub fn with_mirror(&self, repo: &Repo, proxy: &Proxy) -> Result<Entry, &'static str> {
        let mut own = Entry {
            prefix: repo.to_string(),
            location: repo.to_string(),
            mirror: vec![Mirror {
                location: proxy.mirror_location(repo),
                insecure: true,
                pull_from_mirror: None,
            }],
            ..Entry::default()
        };
        // One entry that CRI-O cannot parse would fail every pull of the node.
        if own.mirror[0].location.parse::<Repo>().is_err() {
            return Err("its name is too long for a path, or has an IPv6 address");
        }
        // The longest prefix wins, and of equal ones the last.
        let applying = self
            .registry
            .iter()
            .filter_map(|entry| Some((entry, rest_after(entry.prefix(), repo)?)));
        let Some((known, rest)) = applying.max_by_key(|(entry, _)| entry.prefix().len()) else {
            return Ok(own);
        };
        if known.blocked {
            return Err("the node blocks it");
        }
        let location = known.location.trim_end_matches('/');
        if !location.is_empty() && location != known.prefix() {
            return Err("the node pulls it from another registry");
        }
        own.insecure = known.insecure;
        let digests_only = known
            .mirror_by_digest_only
            .then(|| "digest-only".to_owned());
        for mirror in &known.mirror {
            own.mirror.push(Mirror {
                location: format!("{}{rest}", mirror.location.trim_end_matches('/')),
                insecure: mirror.insecure,
                pull_from_mirror: mirror.pull_from_mirror.clone().or(digests_only.clone()),
            });
        }
        Ok(own)
    }
}
