use std::{net::SocketAddr, num::NonZeroU16, path::PathBuf, time::Duration};

use clap::{Args, Parser};
use controller_kit::{
    flags::{ProcessFlags, RegistryFlags, at_least_a_second},
    lease::LeaseFlags,
};
use kuik_core::pattern::Pattern;
use kuik_core::{Platform, duration, rewrite::DEFAULT_PROXY_PORT};

/// Keeps every image in use pullable when its registry is gone
#[derive(Parser)]
#[command(name = crate::NAME, version)]
pub enum Command {
    /// Runs the reconcilers, the webhook and the pull API
    Controller(Box<ControllerFlags>),
    /// Serves one node's runtime from the cache, or from upstream while the cache is away
    Proxy(Box<ProxyFlags>),
}

#[derive(Args)]
pub struct ControllerFlags {
    /// The directory that holds the cached images
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kuik")]
    pub store: PathBuf,
    /// Where to serve the read-only pull API
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:5000")]
    pub pull_addr: SocketAddr,
    /// Where to serve the admission webhook
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:9443")]
    pub webhook_addr: SocketAddr,
    /// A directory with tls.crt and tls.key for the webhook [default: issue and rotate our own]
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
    /// A platform to cache, such as arm64 or linux/arm/v7. Repeats [default: those of the nodes]
    #[arg(long, value_name = "PLATFORM", value_delimiter = ',')]
    pub arch: Vec<Platform>,
    /// How long an unused image is kept. A bare number is days
    #[arg(long, value_name = "DURATION", default_value = "30", value_parser = days_or_duration)]
    pub expiry_delay: Duration,
    /// How many images of one registry are filled at once. A node's pull does not wait its turn
    #[arg(long, value_name = "N", default_value = "8")]
    pub max_concurrent_cached_image_reconciles: NonZeroU16,
    /// How often content that no image needs is removed. A replaced image stays at least this long
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = at_least_a_second)]
    pub collect_interval: Duration,
    /// How long a node's proxy may refuse connections before a pod gets its original images back
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration::parse)]
    pub restore_delay: Duration,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub process: ProcessFlags,
    #[command(flatten)]
    pub lease: LeaseFlags,
}

#[derive(Args)]
pub struct ProxyFlags {
    /// The node that this proxy serves
    #[arg(long, value_name = "NAME")]
    pub node_name: String,
    /// The controller's pull API
    #[arg(long, value_name = "URL", default_value = "http://kuik-image-cache.kuik-image-cache.svc:5000")]
    pub cache_url: reqwest::Url,
    /// The port in rewritten image names
    #[arg(long, value_name = "PORT", default_value_t = DEFAULT_PROXY_PORT)]
    pub proxy_port: u16,
    /// The port to listen on, at 127.0.0.1 and ::1 [default: --proxy-port]
    #[arg(long, value_name = "PORT")]
    pub listen_port: Option<u16>,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub process: ProcessFlags,
}

fn days_or_duration(text: &str) -> Result<Duration, duration::InvalidDuration> {
    text.parse::<u16>().map_or_else(|_| duration::parse(text), |days| Ok(Duration::from_secs(u64::from(days) * 86_400)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_expiry_delay_is_days() {
        assert_eq!(days_or_duration("2"), duration::parse("48h"));
        assert_eq!(days_or_duration("90s"), Ok(Duration::from_secs(90)));
    }
}
