//! Follows the manual's first-run guide, by running each command that it shows.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Machines, Real, TAG, Version};
use crate::{Cluster, Power, manual, story::Narrator};

/// What the guide tells its reader to replace.
const OWN_REGISTRY: &str = "kuik.example";
const REGISTRY: &str = "registry.example";
/// The guide has this comment where the reader is to cut the cluster off from the registry.
const OUTAGE: &str = "<!-- The outage begins here. -->";

/// Gives the path of the values that kuik was installed with.
pub async fn follow<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<String> {
    let sandbox = &real.api().sandbox;
    let checkout = Version::Current.checkout();
    let guide = fs::read_to_string(checkout.join("docs/first-run.md"))?;
    let guide = guide.replace(OWN_REGISTRY, &real.system_host);
    let guide = guide.replace(REGISTRY, &real.hosts.public);
    real.push_runnable("shop/web:1").await?;
    let directory = sandbox.path("first-run");
    fs::create_dir(&directory)?;
    std::os::unix::fs::symlink(checkout.join("charts"), directory.join("charts"))?;
    let values_file = directory.join("kuik.yaml");

    let mut commands = 0;
    for block in manual::blocks(&guide) {
        if block.introduction.contains(OUTAGE) {
            real.switch_upstream(Power::Off).await?;
        }
        if block.language == "yaml" {
            let mut values = serde_yaml::from_str(block.content)?;
            json_patch::merge(&mut values, &for_emulated_nodes(real));
            fs::write(&values_file, values.to_string())?;
        }
        for line in block
            .content
            .lines()
            .filter_map(|line| line.strip_prefix("$ "))
        {
            let output = manual::run(real.api(), &directory, line).await?;
            ensure!(output.code == 0, "{line}: {output:?}");
            narrator.show(&format!("$ {line}\n{}", output.stdout.trim_end()));
            commands += 1;
        }
    }
    ensure!(
        commands > 5 && guide.contains(OUTAGE),
        "the guide has changed its form"
    );
    real.switch_upstream(Power::On).await?;
    Ok(values_file.display().to_string())
}

/// The registries speak plain HTTP, and a busy node takes seconds to answer anything.
fn for_emulated_nodes<M: Machines>(real: &Real<M>) -> Value {
    let mut values = json!({"global": {"insecureRegistries": real.registry_hosts()}});
    for key in [
        "imageCache",
        "tagPolicy",
        "imageFailover",
        "nodeEraser",
        "remoteSync",
    ] {
        values[key] = json!({
            "image": {"tag": TAG},
            "livenessProbe": {"timeoutSeconds": 30, "periodSeconds": 60, "failureThreshold": 10},
            "readinessProbe": {"timeoutSeconds": 30, "periodSeconds": 10},
        });
    }
    values["imageCache"]["webhook"] = json!({"timeoutSeconds": 30});
    values
}
