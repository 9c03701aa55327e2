//! The controller's flags, which include all of Flux's.

use std::collections::BTreeMap;

use anyhow::Context;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use controller_kit::flags::{ControllerFlags, ExtraAdminFlags};
use kuik_core::{
    names::{self, MAX_LABEL_LEN},
    selector::{InvalidSelector, Selector},
};
use registry_access::RegistryFlags;

pub const ACCOUNT_IDENTITY_GATE: &str = "ObjectLevelWorkloadIdentity";

/// Flux's flags for its database, its workers and its caches, none of which we have.
const WITHOUT_EFFECT: [&str; 15] = [
    "concurrent",
    "gc-interval",
    "kube-api-burst",
    "kube-api-qps",
    "leader-election-release-on-cancel",
    "leader-election-renew-deadline",
    "leader-election-retry-period",
    "max-retry-delay",
    "min-retry-delay",
    "requeue-dependency",
    "storage-compression-threshold",
    "storage-path",
    "storage-value-log-file-size",
    "token-cache-max-duration",
    "token-cache-max-size",
];

#[derive(Args)]
pub struct Flags {
    /// Refuse every reference to an ImageRepository in another namespace
    #[arg(long)]
    pub(super) no_cross_namespace_refs: bool,
    /// The address of Flux's notification-controller, which events are also posted to
    #[arg(long, value_name = "URL")]
    pub(super) events_addr: Option<String>,
    /// If false, act only in the namespace RUNTIME_NAMESPACE, or else in --namespace
    #[arg(long, default_value_t = true)]
    pub(super) watch_all_namespaces: bool,
    /// Act only on the resources that this selects. Each selector has a Lease of its own
    #[arg(long, value_name = "SELECTOR", value_parser = selector)]
    watch_label_selector: Option<String>,
    /// The ServiceAccount that a provider logs in as where a resource names none. With it, no
    /// resource gets the controller's own identity
    #[arg(long, value_name = "NAME")]
    pub(super) default_service_account: Option<String>,
    /// ObjectLevelWorkloadIdentity=true lets a provider log in as a resource's ServiceAccount
    #[arg(long, value_name = "GATE=BOOL", value_delimiter = ',', value_parser = feature_gate)]
    feature_gates: Vec<FeatureGate>,
    /// Export gotk_reconcile_duration_seconds, which has 13 series for each resource
    #[arg(long, default_value_t = true)]
    pub(super) per_object_metrics: bool,
    #[command(flatten)]
    without_effect: WithoutEffect,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub common: ControllerFlags,
    #[command(flatten)]
    pub(super) extra_admin: ExtraAdminFlags,
}

impl Flags {
    pub(super) fn label_selector(&self) -> Option<&str> {
        let selector = self.watch_label_selector.as_deref()?;
        (!selector.is_empty()).then_some(selector)
    }

    /// The name of the process and of its Lease. Shards must not wait for each other's.
    pub fn process_name(&self) -> &'static str {
        match self.label_selector() {
            Some(selector) => names::with_hash(crate::NAME, selector, MAX_LABEL_LEN).leak(),
            None => crate::NAME,
        }
    }

    /// The last mention of a gate counts.
    fn gates(&self) -> BTreeMap<&str, bool> {
        self.feature_gates
            .iter()
            .map(|gate| (gate.name.as_str(), gate.is_on))
            .collect()
    }

    pub(super) fn allows_account_identity(&self) -> bool {
        self.gates().get(ACCOUNT_IDENTITY_GATE) == Some(&true)
    }

    pub(super) fn warn_of_unused(&self) {
        for flag in &self.without_effect.given {
            tracing::warn!("--{flag} does not apply to kuik, and is ignored");
        }
        for gate in self.gates().into_keys() {
            if gate != ACCOUNT_IDENTITY_GATE {
                tracing::warn!("the feature gate {gate} does not apply to kuik, and is ignored");
            }
        }
    }
}

fn selector(text: &str) -> Result<String, InvalidSelector> {
    text.parse::<Selector>()?;
    Ok(text.into())
}

#[derive(Clone)]
struct FeatureGate {
    name: String,
    is_on: bool,
}

fn feature_gate(text: &str) -> anyhow::Result<FeatureGate> {
    let (name, value) = text.split_once('=').context("write it as Name=true")?;
    Ok(FeatureGate {
        name: name.trim().into(),
        is_on: value.trim().parse()?,
    })
}

/// Accepts each of [`WITHOUT_EFFECT`], and notes which were given.
struct WithoutEffect {
    given: Vec<&'static str>,
}

impl Args for WithoutEffect {
    fn augment_args(command: Command) -> Command {
        command.args(WITHOUT_EFFECT.map(|name| {
            Arg::new(name)
                .long(name)
                .action(ArgAction::Append)
                .num_args(0..=1)
                .allow_negative_numbers(true)
                .hide(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for WithoutEffect {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = WITHOUT_EFFECT.to_vec();
        given.retain(|name| matches.contains_id(name));
        Ok(Self { given })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
