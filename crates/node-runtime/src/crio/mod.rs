//! Makes the proxy CRI-O's first mirror, by one file in `registries.conf.d`.
//!
//! That format has no entry for all registries, so the file has one for each repository. An entry
//! replaces whichever would apply without it, and so repeats that one's settings.

mod entries;
mod policy;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use kuik_core::{Repo, bounded::Limit, rewrite::Proxy};

use self::{entries::Registries, policy::Policy};
use crate::files::{NEW_FILE_MODE, names_in, replace_file};

const DROP_INS: &str = "registries.conf.d";
/// Files are read in the order of their names, and a later entry replaces an earlier one.
const OWN_FILE: &str = "zz-kuik.conf";
const HEADER: &str =
    "# The proxy of kuik's image cache writes this file, and removes it when it stops.\n\n";
const MAX_FILE: Limit = Limit::mebibytes(4);
/// CRI-O goes through all entries for each pull.
const MAX_REPOSITORIES: usize = 5000;

/// Where CRI-O has its settings.
#[derive(Clone)]
pub struct Directories {
    /// The one with `registries.conf`. Only its `registries.conf.d` is written to.
    pub containers: PathBuf,
    /// CRI-O's own, which is only read for its signature policies.
    pub crio: PathBuf,
}

impl Directories {
    /// The file that is written.
    pub fn own_file(&self) -> PathBuf {
        self.containers.join(DROP_INS).join(OWN_FILE)
    }
}

/// What one round of writing has done.
#[derive(Default)]
pub struct Written {
    /// The repositories that have the mirror.
    pub mirrored: BTreeSet<Repo>,
    /// A sentence for each that was left alone.
    pub skipped: BTreeSet<String>,
}

/// Gives `repos` the mirror, and lets the runtime speak plain HTTP to it. This blocks.
///
/// If the node's own settings cannot be read, the file is removed, since it might override them.
pub fn configure(
    directories: &Directories,
    proxy: &Proxy,
    repos: &BTreeSet<Repo>,
) -> io::Result<Written> {
    let (known, policies) = match read_settings(directories) {
        Ok(settings) => settings,
        Err(error) => return remove(directories).and(Err(error)),
    };
    let mut own = Registries::trusting(proxy);
    let mut written = Written::default();
    for repo in repos {
        let entry = if written.mirrored.len() == MAX_REPOSITORIES {
            Err("the limit of repositories is reached")
        } else if policies
            .iter()
            .any(|policy| policy.wants_signature_of(repo))
        {
            // CRI-O would look for the signature under the mirror's name, and then refuse the image.
            Err("a signature policy applies to it")
        } else {
            known.with_mirror(repo, proxy)
        };
        match entry {
            Ok(entry) => {
                own.registry.push(entry);
                written.mirrored.insert(repo.clone());
            }
            Err(why) => {
                let sentence = format!("{repo} gets no mirror, since {why}");
                written.skipped.insert(sentence);
            }
        }
    }

    let path = directories.own_file();
    let text =
        HEADER.to_owned() + &toml_edit::ser::to_string_pretty(&own).map_err(io::Error::other)?;
    if read(&path)?.as_ref() != Some(&text) {
        replace_file(&path, &text, NEW_FILE_MODE)?;
    }
    Ok(written)
}

/// Leaves the settings as they would be without kuik. This blocks.
pub fn remove(directories: &Directories) -> io::Result<()> {
    match fs::remove_file(directories.own_file()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn read_settings(directories: &Directories) -> io::Result<(Registries, Vec<Policy>)> {
    let Directories { containers, crio } = directories;
    let mut registries = Registries::default();
    let mut paths = vec![containers.join("registries.conf")];
    paths.extend(files_in(&containers.join(DROP_INS), ".conf")?);
    paths.retain(|path| *path != directories.own_file());
    for path in paths {
        if let Some(text) = read(&path)? {
            registries.add(
                toml_edit::de::from_str(&text).map_err(|error| invalid(&path, error.message()))?,
            );
        }
    }

    let mut policies = Vec::new();
    let mut paths = vec![containers.join("policy.json"), crio.join("policy.json")];
    paths.extend(files_in(&crio.join("policies"), ".json")?);
    for path in paths {
        if let Some(text) = read(&path)? {
            policies.push(
                serde_json::from_str(&text).map_err(|error| invalid(&path, &error.to_string()))?,
            );
        }
    }
    Ok((registries, policies))
}

fn files_in(directory: &Path, ending: &str) -> io::Result<Vec<PathBuf>> {
    let mut names = names_in(directory)?;
    names.retain(|name| name.ends_with(ending));
    Ok(names.iter().map(|name| directory.join(name)).collect())
}

/// Gives `None` for a file that does not exist.
fn read(path: &Path) -> io::Result<Option<String>> {
    let bytes = match File::open(path).and_then(|file| MAX_FILE.read(file)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(|error| invalid(path, &error.to_string()))?,
    };
    let text =
        kuik_core::text::decode(&bytes).map_err(|error| invalid(path, &error.to_string()))?;
    Ok(Some(text.into()))
}

fn invalid(path: &Path, why: &str) -> io::Error {
    io::Error::other(format!("cannot read {}: {why}", path.display()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    struct Node {
        directories: Directories,
        _root: tempfile::TempDir,
    }

    impl Node {
        fn with(files: &[(&str, &str)]) -> Self {
            let root = tempfile::tempdir().unwrap();
            for directory in ["containers/registries.conf.d", "crio/policies"] {
                fs::create_dir_all(root.path().join(directory)).unwrap();
            }
            for (path, text) in files {
                fs::write(root.path().join(path), text).unwrap();
            }
            let directories = Directories {
                containers: root.path().join("containers"),
                crio: root.path().join("crio"),
            };
            Self {
                directories,
                _root: root,
            }
        }

        /// The entries that are written for `repos`, after the one for the proxy itself.
        fn entries(&self, repos: &[&str]) -> io::Result<Vec<Value>> {
            let repos = repos.iter().map(|repo| repo.parse().unwrap()).collect();
            configure(&self.directories, &Proxy::new(7439), &repos)?;
            let text = fs::read_to_string(self.directories.own_file())?;
            let file: Value = toml_edit::de::from_str(&text).unwrap();
            let entries = file["registry"].as_array().unwrap();
            let own =
                json!({"prefix": "localhost:7439", "location": "localhost:7439", "insecure": true});
            assert_eq!(entries[0], own);
            Ok(entries[1..].into())
        }
    }

    #[test]
    fn an_entry_keeps_what_the_node_says_of_its_repository() {
        let main =
            "\u{feff}# ours\r\n[[registry]]\r\nlocation = 'r.example:5000'\r\nblocked = true\r\n";
        let drop_in = r#"
            [[registry]]
            location = "r.example:5000"
            insecure = true
            mirror-by-digest-only = true
            mirror = [{location = "near.example/all"}]
        "#;
        let node = Node::with(&[
            ("containers/registries.conf", main),
            ("containers/registries.conf.d/10.conf", drop_in),
        ]);
        let expected = json!({
            "prefix": "r.example:5000/shop/web",
            "location": "r.example:5000/shop/web",
            "insecure": true,
            "mirror": [
                {"location": "localhost:7439/mirror.kuik.invalid/r.example__5000/shop/web", "insecure": true},
                {"location": "near.example/all/shop/web", "pull-from-mirror": "digest-only"},
            ],
        });
        // The second round finds the file of the first.
        for _ in 0..2 {
            assert_eq!(
                node.entries(&["r.example:5000/shop/web"]).unwrap(),
                std::slice::from_ref(&expected)
            );
        }
        remove(&node.directories).unwrap();
        assert!(!node.directories.own_file().exists());
    }

    #[test]
    fn what_is_blocked_remapped_or_signed_gets_no_mirror() {
        let registries = r#"
            [[registry]]
            prefix = "*.blocked.example"
            blocked = true
            [[registry]]
            prefix = "moved.example/a"
            location = "elsewhere.example/b"
        "#;
        let policy = |scope: &str| {
            let scopes = json!({scope: [{"type": "sigstoreSigned"}]});
            json!({"default": [{"type": "insecureAcceptAnything"}], "transports": {"docker": scopes}}).to_string()
        };
        let node = Node::with(&[
            (
                "containers/registries.conf",
                "[registries.block]\nregistries = ['old.example']",
            ),
            ("containers/registries.conf.d/10.conf", registries),
            ("containers/policy.json", &policy("quay.io/release")),
            (
                "crio/policies/shop.json",
                &policy("docker.io/library/nginx:1"),
            ),
        ]);
        let repos = [
            "eu.blocked.example/app",
            "moved.example/a/app",
            "moved.example/about",
            "old.example/app",
            "quay.io/release/app",
            "quay.io/releases",
            "nginx",
        ];
        let entries = node.entries(&repos).unwrap();
        let prefixes: Vec<_> = entries.iter().map(|entry| &entry["prefix"]).collect();
        assert_eq!(prefixes, ["moved.example/about", "quay.io/releases"]);
    }

    #[test]
    fn settings_that_cannot_be_read_take_the_mirror_out() {
        let node = Node::with(&[]);
        assert_eq!(node.entries(&["nginx"]).unwrap().len(), 1);
        fs::write(
            node.directories.containers.join("registries.conf"),
            "[[registry",
        )
        .unwrap();
        let error = node.entries(&["nginx"]).unwrap_err();
        assert!(error.to_string().contains("registries.conf"), "{error}");
        assert!(!node.directories.own_file().exists());
    }
}
