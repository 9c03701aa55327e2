//! Makes the proxy containerd's first host for every registry, and takes it out again.
//!
//! containerd reads `<config_path>/<registry>/hosts.toml`, or `_default/hosts.toml` for a registry
//! without a directory. A registry with a directory does not get the default, so each is edited.
//!
//! `config_path` may list Docker's `certs.d` second. containerd stops at the first `_default` that
//! it finds, so ours would hide the certificates there. Each of Docker's registries therefore gets
//! a directory of ours that points to its certificates.

mod block;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use kuik_core::bounded::Limit;

use crate::files::{NEW_FILE_MODE, names_in, replace_file};

const DEFAULT: &str = "_default";
const HOSTS_FILE: &str = "hosts.toml";
const MAX_FILE: Limit = Limit::kibibytes(64);

/// Where containerd looks for a registry's settings.
#[derive(Clone)]
pub struct Directories {
    /// Its `config_path`, which is written to.
    pub hosts: PathBuf,
    /// Docker's `certs.d`, which is only read.
    pub docker: PathBuf,
}

/// What the files should say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mirror {
    /// The proxy on this port of the loopback is the first host.
    OnPort(u16),
    /// They are as they would be without kuik.
    Removed,
}

/// What one round of writing has found.
#[derive(Default)]
pub struct Findings {
    /// A sentence for each file that was left alone.
    pub skipped: HashSet<String>,
    /// A file of Docker's that our `_default` would hide. While there is one, there is no default.
    pub hidden: Option<PathBuf>,
}

/// The directories that exist only for the mirror's sake.
#[derive(Default)]
struct OwnDirectories {
    /// By the directory's name, the paths of the certificates that it must keep in use.
    certificates: BTreeMap<String, Vec<String>>,
    hidden: Option<PathBuf>,
}

/// Puts the mirror into every registry's file, or takes it out. This blocks.
pub fn configure(directories: &Directories, mirror: Mirror) -> io::Result<Findings> {
    fs::create_dir_all(&directories.hosts)?;
    let own = own_directories(directories)?;

    let mut names: BTreeSet<String> = names_in(&directories.hosts)?.into_iter().collect();
    names.extend(own.certificates.keys().cloned());
    // The default comes last, so that it never stands while a registry that it hides lacks its own.
    let (default, registries): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| name == DEFAULT);

    let mut skipped = HashSet::new();
    for name in registries.into_iter().chain(default) {
        let directory = directories.hosts.join(&name);
        let inherited = own.certificates.get(&name);
        if inherited.is_some() {
            fs::create_dir_all(&directory)?;
        }
        if !directory.is_dir() {
            continue;
        }
        let would_hide = name == DEFAULT && own.hidden.is_some();
        let mirror = if would_hide { Mirror::Removed } else { mirror };
        if let Err(error) =
            configure_registry(&directory, mirror, inherited.map_or(&[], Vec::as_slice))
        {
            let file = directory.join(HOSTS_FILE);
            skipped.insert(format!("{} is left as it is: {error}", file.display()));
        }
        if inherited.is_some() || would_hide {
            // This fails unless the directory is empty, in which case it would only hide Docker's.
            let _ = fs::remove_dir(&directory);
        }
    }
    Ok(Findings {
        skipped,
        hidden: own.hidden,
    })
}

fn own_directories(directories: &Directories) -> io::Result<OwnDirectories> {
    let mut own = OwnDirectories::default();
    // A default of the user's hides Docker's directory already, and must go on applying.
    if !has_user_settings(&directories.hosts.join(DEFAULT))? {
        for name in names_in(&directories.docker)? {
            let dockers = directories.docker.join(&name);
            if !dockers.is_dir() || has_user_settings(&directories.hosts.join(&name))? {
                continue;
            }
            if dockers.join(HOSTS_FILE).exists() {
                own.hidden = Some(dockers.join(HOSTS_FILE));
                continue;
            }
            let path_of = |file| dockers.join(file).display().to_string();
            let files = names_in(&dockers)?.into_iter().map(path_of).collect();
            own.certificates.insert(name, files);
        }
    }
    if own.hidden.is_none() {
        own.certificates.entry(DEFAULT.into()).or_default();
    }
    Ok(own)
}

/// `inherited` are the paths of the files that Docker's directory has for the same registry.
fn configure_registry(directory: &Path, mirror: Mirror, inherited: &[String]) -> io::Result<()> {
    let mut path = directory.join(HOSTS_FILE);
    let mut mode = NEW_FILE_MODE;
    let before = match fs::metadata(&path) {
        Ok(metadata) => {
            // A link must stay a link, so the file that it points to is the one to replace.
            path = path.canonicalize()?;
            mode = metadata.permissions().mode();
            Some(read_hosts_file(&path)?)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let after = match mirror {
        Mirror::OnPort(port) => {
            let neighbours = [&names_in(directory)?, inherited].concat();
            let text = block::with_mirror(before.as_deref(), port, &neighbours);
            Some(text.map_err(|error| io::Error::other(error.message()))?)
        }
        Mirror::Removed => before.as_deref().and_then(block::without_mirror),
    };
    if after == before {
        return Ok(());
    }
    match after {
        Some(text) => replace_file(&path, &text, mode),
        None => fs::remove_file(path),
    }
}

/// Whether a registry's directory holds anything but a file that we have made.
fn has_user_settings(directory: &Path) -> io::Result<bool> {
    match &names_in(directory)?[..] {
        [] => Ok(false),
        [only] if only == HOSTS_FILE => match read_hosts_file(&directory.join(HOSTS_FILE)) {
            Ok(text) => Ok(block::without_mirror(&text).is_some()),
            // A file that cannot be read is not one of ours.
            Err(_) => Ok(true),
        },
        _ => Ok(true),
    }
}

fn read_hosts_file(path: &Path) -> io::Result<String> {
    String::from_utf8(MAX_FILE.read(File::open(path)?)?).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directories(root: &Path, docker_file: &str) -> Directories {
        let directories = Directories {
            hosts: root.join("containerd"),
            docker: root.join("docker"),
        };
        fs::create_dir_all(directories.docker.join("r.example")).unwrap();
        fs::write(directories.docker.join("r.example").join(docker_file), "").unwrap();
        directories
    }

    #[test]
    fn an_authority_in_dockers_directory_stays_in_use_and_nothing_is_left_behind() {
        let root = tempfile::tempdir().unwrap();
        let directories = directories(root.path(), "ca.crt");
        for _ in 0..2 {
            configure(&directories, Mirror::OnPort(7439)).unwrap();
            let made = fs::read_to_string(directories.hosts.join("r.example/hosts.toml")).unwrap();
            assert!(
                made.contains(&format!(
                    "ca = [{:?}]",
                    directories.docker.join("r.example/ca.crt")
                )),
                "{made}"
            );
        }
        assert_eq!(
            names_in(&directories.hosts).unwrap(),
            [DEFAULT, "r.example"]
        );
        configure(&directories, Mirror::Removed).unwrap();
        assert!(names_in(&directories.hosts).unwrap().is_empty());
    }

    #[test]
    fn a_hosts_file_in_dockers_directory_is_never_hidden() {
        let root = tempfile::tempdir().unwrap();
        let directories = directories(root.path(), HOSTS_FILE);
        let findings = configure(&directories, Mirror::OnPort(7439)).unwrap();
        assert_eq!(
            findings.hidden,
            Some(directories.docker.join("r.example/hosts.toml"))
        );
        assert!(names_in(&directories.hosts).unwrap().is_empty());
    }
}
