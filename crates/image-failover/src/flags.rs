//! The controller's flags.

use std::time::Duration;

use clap::Args;
use controller_kit::flags::{ControllerFlags, ExtraAdminFlags, at_least_a_second};
use registry_access::{RegistryFlags, clouds::CloudFlags};

#[derive(Args)]
pub struct Flags {
    /// The least time between two switches of one container of one target. It doubles with each
    /// switch
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = at_least_a_second)]
    pub switch_backoff: Duration,
    /// How often a repository that failed a probe is asked again. A good answer is reused three
    /// times as long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = at_least_a_second)]
    pub probe_interval: Duration,
    /// How long a repository has to answer a probe
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = at_least_a_second)]
    pub probe_timeout: Duration,
    #[command(flatten)]
    pub clouds: CloudFlags,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub common: ControllerFlags,
    #[command(flatten)]
    pub extra_admin: ExtraAdminFlags,
}
