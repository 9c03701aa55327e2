//! How long a pull waits for a registry's answer, in the cache and in the proxy.

use std::time::Duration;

use oci_registry::RegistryHealth;

/// How long a registry that is known to be failing is waited for. That is enough for one that is
/// back, so that even the first pull after an outage gets what the tag is now.
pub const WAIT_WHILE_FAILING: Duration = Duration::from_secs(1);

/// How long a pull waits for a registry that has `timeout` to answer while it is well.
pub fn wait_for_registry(health: &RegistryHealth, timeout: Duration) -> Duration {
    if health.is_failing {
        WAIT_WHILE_FAILING.min(timeout)
    } else {
        timeout
    }
}
