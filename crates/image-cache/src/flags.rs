//! The command line. The comments on the fields are its help, and the reference in the docs.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use cache_client::route::{OPERATOR_LABELS, RewritePolicy, Settings};
use clap::{Arg, Args, Parser};
use controller_kit::{
    flags as kit,
    flags::{ProcessFlags, at_least_a_second},
};
use kuik_core::{
    Platform, duration, pattern::Pattern, rewrite::DEFAULT_PROXY_PORT, transfer::CACHE_NAME,
};
use oci_registry::signatures::{InvalidKey, PublicKey};
use registry_access::{RegistryFlags, clouds::CloudFlags};

use crate::demand::{DefaultTagHold, Defaults, TagHoldPolicy, bytes};

const SECONDS_PER_DAY: u64 = 86_400;
const DIRECTORY_SCRUB_RATE: u64 = 8 << 20;

/// Keeps every image in use pullable when its registry is gone
#[derive(Parser)]
#[command(name = CACHE_NAME, version)]
pub enum Command {
    /// Runs the reconcilers, the webhook and the pull API
    Controller(Box<ControllerFlags>),
    /// Admits and repairs pods without a store, by the settings that the controller publishes
    #[command(mut_args = hide_unless_for_routers)]
    Router(Box<ControllerFlags>),
    /// Serves one node's runtime from the cache, or from upstream while the cache is away
    Proxy(Box<ProxyFlags>),
    /// Gives pods their image names back, stops the controller and removes its finalizers, so that it
    /// can be deleted. The chart's hook runs this
    Uninstall(uninstall::UninstallFlags),
}

#[derive(Args)]
pub struct ControllerFlags {
    /// The directory that holds the cached images, or s3://BUCKET[/PREFIX] with the usual AWS_*
    /// variables
    #[arg(long, value_name = "DIR|URL", default_value = "/var/lib/kuik")]
    pub store: PathBuf,
    /// The most that this cluster's images may take, such as 45Gi. Unused images are evicted to stay within it
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub store_limit: Option<u64>,
    /// The most that one namespace's images may take, unless it has the annotation
    /// kuik.enix.io/cache-limit [default: nine tenths of the room that the others leave]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub namespace_limit: Option<u64>,
    /// A cluster that has used this bucket and is gone for good, by the ID in the event
    /// ClusterSilent. Its images may then leave the store. Repeats
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub forget_clusters: Vec<String>,
    /// How many bytes a second are read to check stored content against its digests. 0 turns that
    /// off [default: 8Mi for a directory, and 0 for a bucket, whose reads cost money]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub scrub_rate: Option<u64>,
    /// The pause between two checks of the whole store
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = at_least_a_second)]
    pub scrub_interval: Duration,
    /// Whether a pod may ever be pointed at the proxy
    #[arg(long, default_value_t = true)]
    pub rewrite_images: bool,
    /// When a new pod is pointed at the proxy. Either way, a pod that fails to pull is moved to its
    /// other name
    #[arg(long, value_name = "POLICY", value_enum, default_value_t = RewritePolicy::OnFailure)]
    pub rewrite_policy: RewritePolicy,
    /// Whether the proxies are their runtimes' mirror, which their own --containerd-hosts-dir makes
    /// them [default: only with --rewrite-images=false]
    #[arg(
        long,
        value_name = "BOOL",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true"
    )]
    pub runtime_mirror: Option<bool>,
    #[command(flatten)]
    pub tag_timeout: TagTimeout,
    /// Go on serving a login that its registry has begun to refuse, with the digests that it had. A
    /// Repository's serveRefusedLogins does that for one repository
    #[arg(long)]
    pub serve_refused_logins: bool,
    /// Keep pods on the known digest when a tag moves, in the repositories whose whole names match.
    /// Repeats. A Repository's holdMovedTags takes the place of these three flags
    #[arg(long, value_name = "REGEX")]
    pub hold_moved_tags: Vec<Pattern>,
    /// Release the new digest of such a tag once the cache has seen it for this long
    #[arg(long, value_name = "DURATION", value_parser = at_least_a_second, requires = "hold_moved_tags")]
    pub hold_minimum_age: Option<Duration>,
    /// Release it once this key has signed it. The value is the text of cosign.pub. Repeats
    #[arg(long, value_name = "PEM", value_parser = public_key, requires = "hold_moved_tags", allow_hyphen_values = true)]
    pub hold_public_key: Vec<PublicKey>,
    /// The most bytes a second that are downloaded for images which no node waits for, such as 20Mi.
    /// 0 sets no limit. Either way, those downloads pause while pods pull
    #[arg(long, value_name = "BYTES", default_value = "0", value_parser = bytes)]
    pub background_bandwidth: u64,
    /// Run as the subcommand router does
    #[arg(long)]
    pub route_only: bool,
    /// Fill from nodes what upstream cannot supply, send the nodes of a rollout to each other, and
    /// pull ahead. The proxies need --containerd-socket
    #[arg(long)]
    pub peers: bool,
    /// Pull a workload's new images onto the nodes that run its pods, and those of DaemonSets onto
    /// new nodes
    #[arg(long, requires = "peers")]
    pub auto_pull_ahead: bool,
    /// With --peers, how old a node without a ready proxy may get before its start-up taint is
    /// lifted anyway
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = at_least_a_second)]
    pub startup_taint_deadline: Duration,
    #[command(flatten)]
    pub clouds: CloudFlags,
    /// A kubelet CredentialProviderConfig, or a directory of them, whose plugins log in to cloud
    /// registries
    #[arg(
        long,
        value_name = "PATH",
        requires = "image_credential_provider_bin_dir"
    )]
    pub image_credential_provider_config: Option<PathBuf>,
    /// The directory of those plugins
    #[arg(
        long,
        value_name = "DIR",
        requires = "image_credential_provider_config"
    )]
    pub image_credential_provider_bin_dir: Option<PathBuf>,
    /// Where to serve the read-only pull API, with and without TLS
    #[arg(long, value_name = "ADDR", default_value = "[::]:5000")]
    pub pull_addr: SocketAddr,
    /// Where to serve the admission webhook
    #[arg(long, value_name = "ADDR", default_value = "[::]:9443")]
    pub webhook_addr: SocketAddr,
    /// A directory with tls.crt and tls.key for the webhook and the pull API [default: the
    /// controller issues and rotates its own]
    #[arg(long, value_name = "DIR")]
    pub webhook_cert_dir: Option<PathBuf>,
    /// How long a certificate of our own is valid. It is replaced after two thirds of that
    #[arg(long, value_name = "DURATION", default_value = "2160h", value_parser = at_least_a_second)]
    pub webhook_cert_lifetime: Duration,
    /// The port of the proxy on each node
    #[arg(long, value_name = "PORT", default_value_t = DEFAULT_PROXY_PORT)]
    pub proxy_port: u16,
    /// Leave images alone that match, as written in the pod. Repeats
    #[arg(long, value_name = "REGEX")]
    pub ignore_images: Vec<Pattern>,
    /// If given, leave images alone that do not match. Repeats
    #[arg(long, value_name = "REGEX")]
    pub accept_images: Vec<Pattern>,
    /// Leave containers with imagePullPolicy: Always alone
    #[arg(long)]
    pub ignore_pull_policy_always: bool,
    /// A namespace that is left alone. With * at its end, it is the start of such names. Repeats
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub ignore_namespaces: Vec<String>,
    /// Never rename the images of pods that have this label, since their operator compares them.
    /// Repeats
    #[arg(
        long,
        value_name = "KEY[=VALUE]",
        value_delimiter = ',',
        default_values = OPERATOR_LABELS
    )]
    pub keep_names_label: Vec<String>,
    /// Cache the images of kube-system, and rescue its pods after a failed pull. They are not
    /// rewritten at admission
    #[arg(long)]
    pub protect_kube_system: bool,
    /// A platform to cache, such as arm64 or linux/arm/v7. Repeats [default: those of the nodes]
    #[arg(long, value_name = "PLATFORM", value_delimiter = ',')]
    pub arch: Vec<Platform>,
    /// How long an unused image is kept. A bare number is days
    #[arg(long, value_name = "DURATION", default_value = "30", value_parser = days_or_duration)]
    pub expiry_delay: Duration,
    /// How often upstream is asked by HEAD whether it still has each cached image, and whether its
    /// tag has moved. With 0, it is asked only before an image expires
    #[arg(long, value_name = "DURATION", default_value = "6h", value_parser = duration::parse_with_days)]
    pub upstream_check_interval: Duration,

    /// How often tags are refreshed in a Repository that has no updateInterval [default: never]
    #[arg(long, value_name = "DURATION", value_parser = at_least_a_second)]
    pub update_interval: Option<Duration>,

    /// How many images of one registry are filled at once for one namespace. One more slot is left for
    /// the others, and a node's pull does not wait its turn
    #[arg(long, value_name = "N", default_value = "8")]
    pub max_concurrent_cached_image_reconciles: NonZeroU16,
    /// How often content that no image needs is removed. A replaced image stays at least this long
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = at_least_a_second)]
    pub collect_interval: Duration,
    /// How long a node's proxy may be away, or fail to serve a cached image, before a pod gets its
    /// original images back
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration::parse)]
    pub restore_delay: Duration,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub common: kit::ControllerFlags,
}

#[derive(Args)]
pub struct ProxyFlags {
    /// The node that this proxy serves
    #[arg(long, value_name = "NAME")]
    pub node_name: String,
    /// The controller's pull API. TLS is spoken on the same port
    #[arg(
        long,
        value_name = "URL",
        default_value = "http://kuik-image-cache.kuik-image-cache.svc:5000"
    )]
    pub cache_url: url::Url,
    /// A ServiceAccount token that is bound to this pod, for the audience kuik-image-cache. It
    /// proves the node
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/run/secrets/kuik/token"
    )]
    pub token_file: PathBuf,
    /// containerd's config_path, such as /etc/containerd/certs.d. The proxy is a mirror there while
    /// it runs
    #[arg(long, value_name = "DIR")]
    pub containerd_hosts_dir: Option<PathBuf>,
    /// Docker's certs.d, whose certificates containerd may read too. The mirror then keeps them in
    /// use
    #[arg(long, value_name = "DIR", default_value = "/etc/docker/certs.d")]
    pub docker_certs_dir: PathBuf,
    /// The directory with CRI-O's registries.conf, such as /etc/containers. The proxy is a mirror by a
    /// file in its registries.conf.d while it runs
    #[arg(long, value_name = "DIR", conflicts_with = "containerd_hosts_dir")]
    pub crio_registries_dir: Option<PathBuf>,
    /// CRI-O's own directory. A repository that a signature policy there applies to gets no mirror
    #[arg(long, value_name = "DIR", default_value = "/etc/crio")]
    pub crio_config_dir: PathBuf,
    /// The platform's own settings make the proxy containerd's mirror, so no file is written
    #[arg(long)]
    pub platform_mirror: bool,
    /// The port in rewritten image names
    #[arg(long, value_name = "PORT", default_value_t = DEFAULT_PROXY_PORT)]
    pub proxy_port: u16,
    /// The port to listen on, at 127.0.0.1 and ::1 [default: --proxy-port]
    #[arg(long, value_name = "PORT")]
    pub listen_port: Option<u16>,
    /// containerd's socket. With it, this node and others serve each other their images
    #[arg(long, value_name = "FILE", requires = "node_ip")]
    pub containerd_socket: Option<PathBuf>,
    /// containerd's content store, which is only read
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/lib/containerd/io.containerd.content.v1.content"
    )]
    pub containerd_content_dir: PathBuf,
    /// The address at which other nodes and the cache reach this node
    #[arg(long, value_name = "IP")]
    pub node_ip: Option<IpAddr>,
    /// The port on which they are served, with and without TLS
    #[arg(long, value_name = "PORT", default_value_t = 7441)]
    pub peer_port: u16,
    /// Where a layer from another node is kept while it is checked
    #[arg(long, value_name = "DIR", default_value = "/var/cache/kuik")]
    pub scratch_dir: PathBuf,
    /// How much of containerd's disk must stay free after a pull that --auto-pull-ahead has ordered.
    /// The kubelet collects images below 15
    #[arg(long, value_name = "PERCENT", default_value_t = 20, value_parser = clap::value_parser!(u8).range(..=100))]
    pub pull_ahead_free_percent: u8,
    /// How long after this proxy's start its node's start-up taint is lifted, even if pulls through
    /// it do not work
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = at_least_a_second)]
    pub startup_taint_deadline: Duration,
    #[command(flatten)]
    pub tag_timeout: TagTimeout,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub process: ProcessFlags,
}

#[derive(Args)]
pub struct TagTimeout {
    /// How long a pull waits for a registry to say what a tag is, before it gets the last known
    /// digest. Runtimes give up after 30s
    #[arg(
        id = "tag_timeout",
        long = "tag-timeout",
        value_name = "DURATION",
        default_value = "10s",
        value_parser = at_least_a_second
    )]
    pub duration: Duration,
}

impl ControllerFlags {
    /// `BUCKET[/PREFIX]`, if the store is on S3.
    pub fn bucket(&self) -> Option<&str> {
        self.store.to_str()?.strip_prefix("s3://")
    }

    pub fn scrub_bytes_per_second(&self) -> u64 {
        match (self.scrub_rate, self.bucket()) {
            (Some(rate), _) => rate,
            (None, Some(_)) => 0,
            (None, None) => DIRECTORY_SCRUB_RATE,
        }
    }

    pub fn defaults(&self) -> Defaults {
        let policy = TagHoldPolicy {
            minimum_age: self.hold_minimum_age,
            keys: self.hold_public_key.clone(),
        };
        Defaults {
            platforms: self.arch.clone(),
            update_interval: self.update_interval,
            tag_hold: DefaultTagHold {
                repositories: self.hold_moved_tags.clone(),
                policy: Arc::new(policy),
            },
            namespace_limit: self.namespace_limit,
        }
    }

    /// The flags that routing depends on, for a cache that is installed in `namespace`.
    pub fn settings(&self, namespace: &str) -> Settings {
        Settings {
            namespace: namespace.into(),
            proxy_port: self.proxy_port,
            webhook_port: self.webhook_addr.port(),
            rewrite_images: self.rewrite_images,
            mirror: self.runtime_mirror,
            rewrite_policy: self.rewrite_policy,
            restore_delay: self.restore_delay,
            ignore_images: self.ignore_images.clone(),
            accept_images: self.accept_images.clone(),
            ignore_pull_policy_always: self.ignore_pull_policy_always,
            ignore_namespaces: self.ignore_namespaces.clone(),
            keep_names_labels: self.keep_names_label.clone(),
            protect_kube_system: self.protect_kube_system,
            peers: self.peers,
            serve_refused_logins: self.serve_refused_logins,
            insecure_registries: self.registries.insecure_registries.clone(),
        }
    }
}

/// A router takes all of the controller's flags, since an overlay may patch both Deployments alike.
/// Its help shows only those that it uses.
fn hide_unless_for_routers(flag: Arg) -> Arg {
    let is_used = flag.get_help_heading() == Some("Process")
        || matches!(flag.get_long(), Some("webhook-addr" | "webhook-cert-dir"));
    flag.hide(!is_used)
}

fn days_or_duration(text: &str) -> Result<Duration, duration::InvalidDuration> {
    match text.parse::<u16>() {
        Ok(days) => Ok(Duration::from_secs(u64::from(days) * SECONDS_PER_DAY)),
        Err(_) => duration::parse_with_days(text),
    }
}

fn public_key(pem: &str) -> Result<PublicKey, InvalidKey> {
    PublicKey::from_pem(pem.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_spelled_as_in_kubernetes() {
        assert_eq!(
            ["0", "8Mi", "1.5Gi", "2G"].map(bytes),
            [0, 8 << 20, 3 << 29, 2_000_000_000].map(Ok)
        );
        assert!(bytes("lots").is_err() && bytes("-1").is_err());
    }

    #[test]
    fn a_bare_expiry_delay_is_days() {
        assert_eq!(days_or_duration("2"), duration::parse("48h"));
        assert_eq!(days_or_duration("90s"), Ok(Duration::from_secs(90)));
    }
}
