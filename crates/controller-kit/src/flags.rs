//! Flags that all controllers share, and the rule that each flag is also an environment variable.

use std::{ffi::OsString, net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Arg, ArgAction, Args, Command, Parser, ValueEnum};

pub use crate::admin::ExtraAdminFlags;
use crate::lease::LeaseFlags;

/// Parses the command line. Each `--some-flag` may also be given as `KUIK_SOME_FLAG`.
pub fn parse<T: Parser>() -> T {
    parse_from(std::env::args_os().collect())
}

/// Like [`parse`], but flags that come without a subcommand are those of `controller`. That is how
/// the Deployments of the replaced tools pass them.
pub fn parse_with_controller_as_default<T: Parser>() -> T {
    let mut args: Vec<OsString> = std::env::args_os().collect();
    if let Some(first) = args.get(1).and_then(|first| first.to_str())
        && first.starts_with("--")
        && !["--help", "--version"].contains(&first)
    {
        args.insert(1, "controller".into());
    }
    parse_from(args)
}

fn parse_from<T: Parser>(args: Vec<OsString>) -> T {
    let matches = with_environment(T::command()).get_matches_from(args);
    T::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn with_environment(command: Command) -> Command {
    command
        .mut_subcommands(with_environment)
        .mut_args(with_variable)
        .mut_args(with_go_spelling)
}

fn with_variable(arg: Arg) -> Arg {
    let Some(long) = arg.get_long() else {
        return arg;
    };
    let variable = format!("KUIK_{}", long.to_uppercase().replace('-', "_"));
    arg.env(variable).hide_env_values(true)
}

/// The tools that we replace are written in Go, where a switch is also spelled `--flag=false`.
fn with_go_spelling(mut arg: Arg) -> Arg {
    if arg.get_long().is_none() || !matches!(arg.get_action(), ArgAction::SetTrue) {
        return arg;
    }
    if arg.get_default_values().is_empty() {
        arg = arg.default_value("false");
    }
    arg.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
}

/// Parses a flag that is a duration of one second or more.
pub fn at_least_a_second(text: &str) -> anyhow::Result<Duration> {
    let duration = kuik_core::duration::parse_with_days(text)?;
    anyhow::ensure!(duration >= Duration::from_secs(1), "it must be at least 1s");
    Ok(duration)
}

/// The flags that every controller has.
#[derive(Args, Clone, Debug)]
#[group(skip)]
pub struct ControllerFlags {
    /// How the process runs.
    #[command(flatten)]
    pub process: ProcessFlags,
    /// How its leader is elected.
    #[command(flatten)]
    pub lease: LeaseFlags,
}

/// The flags of every long-running process.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Process")]
pub struct ProcessFlags {
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "[::]:8080")]
    pub admin_addr: SocketAddr,
    /// How log lines are written
    #[arg(
        long,
        alias = "log-encoding",
        value_name = "FORMAT",
        value_enum,
        default_value_t = LogFormat::Text
    )]
    pub log_format: LogFormat,
    /// The least level that is logged, or a filter such as info,oci_registry=debug
    #[arg(long, value_name = "FILTER", default_value = "info")]
    pub log_level: String,
    /// A kubeconfig file [default: as kubectl finds it, or else in-cluster]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace that this process is installed in [default: its pod's, or the context's]
    #[arg(long, value_name = "NAME")]
    pub namespace: Option<String>,
}

/// How log lines are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    /// For people
    #[value(alias = "console")]
    Text,
    /// One JSON object to a line
    Json,
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, FromArgMatches};

    use super::*;

    #[derive(Parser)]
    struct Example {
        #[arg(long)]
        dry_run: bool,
        #[arg(long, default_value_t = true)]
        leader_elect: bool,
    }

    fn parsed(args: &[&str]) -> (bool, bool) {
        let matches =
            with_environment(Example::command()).get_matches_from([&["x"], args].concat());
        let example = Example::from_arg_matches(&matches).unwrap();
        (example.dry_run, example.leader_elect)
    }

    #[test]
    fn switches_take_go_spellings() {
        assert_eq!(parsed(&[]), (false, true));
        assert_eq!(
            parsed(&["--dry-run", "--leader-elect=false"]),
            (true, false)
        );
    }

    #[test]
    fn every_flag_has_a_variable() {
        let command = with_environment(Example::command());
        let variables: Vec<_> = command
            .get_arguments()
            .filter_map(|arg| arg.get_env())
            .collect();
        assert_eq!(variables, ["KUIK_DRY_RUN", "KUIK_LEADER_ELECT"]);
    }
}
