//! A test that holds the direction of dependencies between the crates.

use kuik_tests::api::{items, text};
use serde_json::Value;

/// Each may depend only on those before it. The binaries come after all of them.
const LIBRARIES: [&str; 11] = [
    "kuik-core",
    "controller-kit",
    "oci-registry",
    "oci-serve",
    "node-runtime",
    "cluster-client",
    "registry-access",
    "image-usage",
    "withdrawals",
    "cache-client",
    "uninstall",
];

#[test]
fn dependencies_point_down_and_no_controller_needs_another() {
    let output = kuik_tests::binaries::cargo()
        .args(["metadata", "--format-version=1", "--no-deps", "--offline"])
        .output()
        .unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let level = |name: &str| {
        LIBRARIES
            .iter()
            .position(|library| *library == name)
            .unwrap_or(LIBRARIES.len())
    };
    let products: Vec<_> = items(&metadata["packages"])
        .iter()
        .filter(|package| !["xtask", "kuik-tests"].contains(&text(&package["name"])))
        .collect();
    assert_eq!(products.len(), 17);
    for package in products {
        let name = text(&package["name"]);
        for dependency in items(&package["dependencies"]) {
            let needed = text(&dependency["name"]);
            let is_harness = needed == "kuik-tests" && dependency["kind"] == "dev";
            assert!(
                dependency["path"].is_null() || is_harness || level(needed) < level(name),
                "{name} depends on {needed}"
            );
            let may_know_kubernetes =
                !["oci-registry", "oci-serve", "node-runtime"].contains(&name);
            assert!(
                may_know_kubernetes || !["kube", "k8s-openapi", "controller-kit"].contains(&needed),
                "{name} depends on {needed}"
            );
        }
    }
}
