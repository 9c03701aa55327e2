//! The outside programs that tests run, and where they are found.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// Where a program is installed from when it is not on `PATH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A pinned conda-forge package.
    Conda(&'static str),
    /// Another version of a program, from such a package in a prefix of its own.
    OtherVersion {
        /// The pinned package.
        package: &'static str,
        /// The program's name in there.
        program: &'static str,
    },
    /// The first of these Debian packages that the release has, unpacked without installing it.
    Debian(&'static [&'static str]),
}

/// Every program, by name.
pub const TOOLS: &[(&str, Source)] = &[
    ("etcd", Source::Conda("etcd=3.4.16")),
    ("kube-apiserver", Source::Conda("kubernetes-server=1.34.3")),
    (
        "kube-controller-manager",
        Source::Conda("kubernetes-server=1.34.3"),
    ),
    ("kube-scheduler", Source::Conda("kubernetes-server=1.34.3")),
    ("kubectl", Source::Conda("kubernetes-client=1.34.3")),
    ("crane", Source::Conda("crane=0.21.6")),
    ("skopeo", Source::Conda("skopeo=1.22.0")),
    ("oras", Source::Conda("oras=1.2.3")),
    ("cosign", Source::Conda("cosign=3.0.4")),
    ("openssl", Source::Conda("openssl=3.5.4")),
    ("weed", Source::Conda("seaweedfs=4.18")),
    ("flux", Source::Conda("flux=2.8.8")),
    ("helm", Source::Conda("kubernetes-helm=4.2.0")),
    (
        "helm3",
        Source::OtherVersion {
            package: "kubernetes-helm=3.19.0",
            program: "helm",
        },
    ),
    ("trivy", Source::Conda("trivy=0.70.0")),
    ("cargo-nextest", Source::Conda("cargo-nextest=0.9.132")),
    ("actionlint", Source::Conda("actionlint=1.7.12")),
    ("shellcheck", Source::Conda("shellcheck=0.11.0")),
    ("promtool", Source::Debian(&["promtool", "prometheus"])),
    ("prometheus", Source::Debian(&["prometheus"])),
    ("docker-registry", Source::Debian(&["docker-registry"])),
];

/// What only the benchmarks need.
pub const BENCH_TOOLS: &[(&str, Source)] = &[
    ("nginx", Source::Conda("nginx=1.31.1")),
    ("wrk", Source::Conda("wrk=4.2.0")),
];

/// The directory of links to the installed programs.
pub fn bin() -> PathBuf {
    crate::target().join("tools/bin")
}

/// A program from `PATH`.
pub fn on_path(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

/// A program that was installed, or else one from `PATH`.
pub fn find(name: &str) -> Result<PathBuf> {
    let installed = Some(bin().join(name)).filter(|path| path.is_file());
    installed
        .or_else(|| on_path(name))
        .with_context(|| format!("{name} is missing: run `cargo xtask tools`"))
}
