//! The command line. The doc comments of its types are its help text.

use std::{num::NonZeroU16, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};
use controller_kit::flags::at_least_a_second;
use kuik_core::{
    Digest, ImageRef, Repo,
    selector::{InvalidSelector, Selector},
};
use registry_access::RegistryFlags;

use crate::controllers::Controller;

/// Says whether the cluster would survive a registry's outage, and manages kuik's image cache
#[derive(Parser)]
#[command(name = crate::NAME, bin_name = "kubectl kuik", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Subcommand)]
pub enum Command {
    /// Tells for each workload which images would fail to pull. Exits with 0 if none, 1 if some
    /// might, 2 on an error
    Audit(AuditFlags),
    /// Shows each controller's health, and what needs attention in any namespace. Exits with 1 if
    /// something does
    Status,
    /// Says what an install needs on this cluster, or proves that one works. Exits with 1 if it
    /// finds a problem, or cannot check something
    Doctor(DoctorFlags),
    /// Tells what has happened to a pod's images, and what to try next
    Why {
        /// A pod's name, or a workload such as deployment/web
        #[arg(value_name = "POD|KIND/NAME")]
        target: String,
    },
    /// Shows and changes what the image cache keeps
    Cache {
        #[command(subcommand)]
        command: CacheCommand,
    },
    /// Has every controller stop serving, keeping and choosing an image, and shows who still has it.
    /// Deleting the ImageWithdrawal lifts that
    Withdraw(WithdrawFlags),
    /// Approves, rolls back or retries a revision of a RemoteRootSyncSet
    Release {
        #[command(subcommand)]
        command: ReleaseCommand,
    },
    /// Writes cached images to an OCI layout
    Export(ExportFlags),
    /// Puts the images of an OCI layout or an archive into the cache
    Import(ImportFlags),
    /// Removes controllers, and leaves no pod and no finalizer waiting for them. Their resources and
    /// the cache's volume stay
    Uninstall(UninstallFlags),
    /// Prints a shell's completions for kubectl-kuik. For `kubectl kuik`, link
    /// kubectl_complete-kuik to this program
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args, Clone)]
#[command(next_help_heading = "As in kubectl")]
pub struct Shared {
    /// A kubeconfig file [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace to look in [default: the context's]
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,
    /// A label selector: of pods and workloads for audit, and of CachedImages for export and cache
    /// list
    #[arg(short = 'l', long, global = true)]
    pub selector: Option<String>,
    /// How results are printed
    #[arg(short, long, global = true, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Wide,
    Json,
    Yaml,
}

#[derive(Args)]
pub struct AuditFlags {
    /// Suppose that this registry is down. Repeats [default: each image's own]
    #[arg(long, value_name = "REGISTRY", value_delimiter = ',', value_parser = registry)]
    pub down: Vec<String>,
    /// Ask no registry. Alternates then count by the image failover's last check, and no image
    /// shows as gone
    #[arg(long)]
    pub no_probe: bool,
    #[command(flatten)]
    pub probes: ProbeFlags,
}

#[derive(Subcommand)]
pub enum ReleaseCommand {
    /// Lets a revision go to a wave that waits for approval
    Approve {
        /// The name of a RemoteRootSyncSet
        resource: String,
        /// The revision that it is rolling out, as kubectl get remoterootsyncsets shows it
        revision: String,
        /// The wave [default: the lowest that waits]
        #[arg(long, value_name = "NUMBER", allow_negative_numbers = true)]
        wave: Option<i32>,
    },
    /// Takes each target that has a revision back to its last good one. A later revision is rolled
    /// out as usual
    Rollback(RevisionFlags),
    /// Rolls a revision out again that has failed, or has been rolled back
    Retry(RevisionFlags),
}

#[derive(Args)]
pub struct RevisionFlags {
    /// The name of a RemoteRootSyncSet
    pub resource: String,
    /// A revision [default: its newest]
    pub revision: Option<String>,
}

#[derive(Args)]
pub struct WithdrawFlags {
    /// A digest, alone or after a name and @, or a tag, which is resolved now
    #[arg(value_name = "IMAGE", value_parser = withdrawn_image)]
    pub image: WithdrawnImage,
    /// Why. Pods that are refused the image are told this
    #[arg(long, value_name = "TEXT", required_unless_present = "dry_run")]
    pub reason: Option<String>,
    /// Only show who has it. With -o yaml, that is a manifest for Git
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub probes: ProbeFlags,
}

/// What is to be withdrawn.
#[derive(Clone)]
pub enum WithdrawnImage {
    Digest(Digest),
    Named(ImageRef),
}

fn withdrawn_image(text: &str) -> anyhow::Result<WithdrawnImage> {
    // As a name, a digest that is cut short would be a tag of the repository `sha256`.
    if text.starts_with("sha256:") || text.starts_with("sha512:") {
        return Ok(WithdrawnImage::Digest(text.parse()?));
    }
    let (_, reference) = ImageRef::split(text);
    let image = text.parse()?;
    anyhow::ensure!(!reference.is_empty(), "it has neither a tag nor a digest");
    Ok(WithdrawnImage::Named(image))
}

#[derive(Args)]
pub struct ProbeFlags {
    /// How long a registry has to answer for one image
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = at_least_a_second)]
    pub probe_timeout: Duration,
    #[command(flatten)]
    pub registries: RegistryFlags,
}

#[derive(Args)]
pub struct DoctorFlags {
    /// The registry that kuik's own images will come from [default: that of its pods]
    #[arg(long, value_name = "REGISTRY", value_parser = registry)]
    pub image_registry: Option<String>,
    /// A label selector of the nodes that are to pull [default: every Linux node]
    #[arg(long, value_name = "SELECTOR", value_parser = selector)]
    pub nodes: Option<String>,
    /// How long a node has to pull
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = at_least_a_second)]
    pub timeout: Duration,
}

#[derive(Args)]
#[group(skip)]
pub struct UninstallFlags {
    /// The controllers to remove [default: all that are installed]
    #[arg(value_name = "CONTROLLER")]
    pub controllers: Vec<Controller>,
    /// Do it. Without this, it only says what it would do
    #[arg(long)]
    pub yes: bool,
    #[command(flatten)]
    pub pods: uninstall::UninstallFlags,
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Shows each image with its size, its use and its state. -n shows those that a namespace uses
    List,
    /// Shows the bytes and the limit of each namespace. Exits with 1 if a limit keeps an image out
    Usage,
    /// Caches images. Unless something uses them, they expire
    Add(Images),
    /// Caches images, and keeps them while nothing uses them
    Retain(Images),
    /// Caches images, and has nodes pull and keep them. This needs the component peers
    Warm(WarmFlags),
    /// Lets retained or warmed images expire once nothing uses them
    Release(Images),
    /// Asks upstream whether tags have moved or gained signatures
    Refresh(Images),
    /// Lets a held tag follow to its new digest
    Accept {
        /// The tag. With @ and a digest after it, just that digest is accepted, also ahead of the move
        #[arg(value_name = "IMAGE")]
        image: ImageRef,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(Args)]
pub struct Images {
    /// Images as a pod would name them
    #[arg(required_unless_present = "filename", value_name = "IMAGE", value_parser = written)]
    pub images: Vec<WrittenImage>,
    /// A file of manifests, or with one image to a line. - is standard input. Repeats
    #[arg(short, long, value_name = "FILE")]
    pub filename: Vec<PathBuf>,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Args)]
pub struct WarmFlags {
    #[command(flatten)]
    pub images: Images,
    /// A label selector of the nodes, such as pool=gpu [default: every Linux node]
    #[arg(long, value_name = "SELECTOR", value_parser = selector)]
    pub nodes: Option<String>,
    /// How many nodes pull at once [default: 3]
    #[arg(long, value_name = "N")]
    pub max_concurrent_nodes: Option<NonZeroU16>,
}

#[derive(Args)]
pub struct Wait {
    /// Wait until the cache has done it. Exits with 1 if it fails to
    #[arg(long)]
    pub wait: bool,
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = at_least_a_second)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct ExportFlags {
    /// A new directory, or a layout to add to
    pub directory: PathBuf,
    /// The images to write [default: all that are Ready, or those of -n and -l]
    #[arg(value_name = "IMAGE")]
    pub images: Vec<ImageRef>,
}

#[derive(Args)]
pub struct ImportFlags {
    /// An OCI layout, or an archive as docker save writes it, with or without gzip
    #[arg(value_name = "PATH")]
    pub path: PathBuf,
    /// The images to take. Where the layout has only a tag or no name, these give the names [default: all]
    #[arg(value_name = "IMAGE")]
    pub images: Vec<ImageRef>,
    /// Serve the images to every pod. Otherwise they are as private as the export says
    #[arg(long)]
    pub public: bool,
    /// Let the images expire while nothing uses them
    #[arg(long)]
    pub no_retain: bool,
    #[command(flatten)]
    pub wait: Wait,
}

/// An image from the command line, or from a file.
#[derive(Clone)]
pub struct WrittenImage {
    pub written: String,
    /// The image as a registry sees it.
    pub image: ImageRef,
}

pub fn written(text: &str) -> Result<WrittenImage, kuik_core::InvalidReference> {
    Ok(WrittenImage {
        written: text.into(),
        image: text.parse::<ImageRef>()?.pulled(),
    })
}

fn selector(text: &str) -> Result<String, InvalidSelector> {
    text.parse::<Selector>()?;
    Ok(text.into())
}

/// A registry as image names have it: `index.docker.io` is `docker.io`.
fn registry(text: &str) -> Result<String, &'static str> {
    let without_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
    let host = without_scheme.trim_end_matches('/');
    // A word that is no host, or a host with a path, would become part of the repository's path.
    match format!("{host}/a/b").parse::<Repo>() {
        Ok(repo) if repo.path() == "a/b" => Ok(repo.registry().into()),
        _ => Err("write a registry's host, such as docker.io or registry.example:5000"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_is_normalized_and_a_word_that_is_none_is_refused() {
        assert_eq!(
            registry("https://index.docker.io/").as_deref(),
            Ok("docker.io")
        );
        assert_eq!(registry("R.example:5000").as_deref(), Ok("r.example:5000"));
        assert!(
            ["dockerhub", "r.example/team", ""]
                .map(registry)
                .iter()
                .all(Result::is_err)
        );
    }
}
