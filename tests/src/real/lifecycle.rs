//! An installation from its first day to its last, on a cluster that starts without kuik.
//!
//! The first release is installed with kustomize, upgraded in an outage, and removed by the plugin.
//! Today's is then installed as the first-run guide says, and upgraded and removed by Helm.

use std::{cell::Cell, time::Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Machines, Real, Version, first_run};
use crate::{
    CONTROLLERS, Cluster, Mode, Power,
    api::{Api, items, text},
    cache::{ImageCache, object_name, refresh},
    eventually,
    objects::{pod, pulled_always},
    story::{self, Narrator},
};

/// Plays all of it.
pub async fn play<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<()> {
    let api = real.api();
    real.push_controllers(Version::Released).await?;
    real.push_controllers(Version::Current).await?;
    upgrade_in_an_outage(real, narrator).await?;

    narrator.step("Rewrite every pod, and uninstall with the plugin");
    real.apply(Mode::Always).await?;
    let uninstall = async || api.kuik(&["uninstall", "--yes"]).await?.success();
    uninstall_beside_pods(real, "plugin", uninstall, narrator).await?;
    remove_what_was_kept(api).await?;

    narrator.step("Follow the first-run guide");
    let values = first_run::follow(real, narrator).await?;

    narrator.step("Upgrade with Helm, and uninstall");
    story::publish_releases(real, json!({})).await?;
    let before = custom_resources(api).await?;
    let chart = Version::Current.checkout().join("charts/kuik");
    let helm = async |args: &[&str]| {
        let args = [args, &["--namespace=kuik"]].concat();
        api.output("helm", &args).await?.success()
    };
    let change = "--set=tagPolicy.logLevel=debug,imageCache.mode=Always,imageCache.mirror=false";
    helm(&[
        "upgrade",
        "kuik",
        &chart.to_string_lossy(),
        "--values",
        &values,
        change,
    ])
    .await?;
    real.until_in_mode(Mode::Always).await?;
    assert_kept(api, &before).await?;
    let uninstall = async || helm(&["uninstall", "kuik"]).await;
    uninstall_beside_pods(real, "helm", uninstall, narrator).await
}

async fn upgrade_in_an_outage<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<()> {
    narrator.step("Install 0.1.0, and have it cache an image");
    let api = real.api();
    let nodes = real.nodes();
    // This mode adds no flag, so each version runs with its own default.
    real.roll_out(Version::Released, Mode::OnFailure, &[])
        .await?;
    eventually("the webhook", async || ImageCache::check_webhook(api).await).await?;
    let (image, digest) = real.push_runnable("old/app:1").await?;
    api.create(pod("old", &nodes[0], &[&image])).await?;
    api.until_cached(&image).await?;
    api.phase("Pod", "old", "Running").await?;
    story::publish_releases(real, json!({})).await?;
    let before = custom_resources(api).await?;

    narrator.step("Kill the registry, and upgrade while one pod after another starts");
    real.switch_upstream(Power::Off).await?;
    let is_upgraded = Cell::new(false);
    let upgrade = async {
        real.apply(Mode::OnFailure).await?;
        is_upgraded.set(true);
        anyhow::Ok(())
    };
    let start_pods = async {
        let mut waits = Vec::new();
        let mut is_last = false;
        while !is_last {
            is_last = is_upgraded.get();
            let name = format!("during-{}", waits.len());
            let node = &nodes[waits.len() % nodes.len()];
            let created = Instant::now();
            api.create(pulled_always(pod(&name, node, &[&image])))
                .await?;
            let running = api.phase("Pod", &name, "Running").await?;
            waits.push(created.elapsed().as_secs());
            let pulled = text(&running["status"]["containerStatuses"][0]["imageID"]);
            ensure!(pulled.ends_with(digest.as_str()), "{name} runs {pulled}");
            api.delete("Pod", &name).await?;
        }
        anyhow::Ok(waits)
    };
    let ((), waits) = tokio::try_join!(upgrade, start_pods)?;
    narrator.show(&format!(
        "each started from 0.1.0's store, after {waits:?} s"
    ));
    assert_kept(api, &before).await?;
    ensure!(
        restarts(&api.get("Pod", "old").await?) == 0,
        "a pod was restarted"
    );
    real.switch_upstream(Power::On).await?;
    refresh(api, &object_name(&image)).await?;
    api.delete("Pod", "old").await
}

/// Runs `uninstall` while one pod needs its name back, and one does not.
async fn uninstall_beside_pods<M: Machines>(
    real: &Real<M>,
    prefix: &str,
    uninstall: impl AsyncFn() -> Result<String>,
    narrator: &impl Narrator,
) -> Result<()> {
    let api = real.api();
    let node = &real.nodes()[1];
    let (image, _) = real.push_runnable(&format!("{prefix}/app:1")).await?;
    let always = format!("{prefix}-always");
    let settled = format!("{prefix}-settled");
    api.create(pulled_always(pod(&always, node, &[&image])))
        .await?;
    api.create(pod(&settled, node, &[&image])).await?;
    for name in [&always, &settled] {
        let running = api.phase("Pod", name, "Running").await?;
        ensure!(
            running["spec"]["containers"][0]["image"] != image,
            "{name} was not rewritten"
        );
    }
    let before = custom_resources(api).await?;

    narrator.show(&uninstall().await?);
    assert_kept(api, &before).await?;
    for resource in custom_resources(api).await? {
        let metadata = &resource["metadata"];
        ensure!(metadata["finalizers"].is_null(), "{metadata}");
    }
    eventually("the proxies to end", async || {
        Ok(real.pods_of("proxy").await?.is_empty())
    })
    .await?;

    for (name, expected_restarts) in [(&always, 1), (&settled, 0)] {
        let pod = api.get("Pod", name).await?;
        ensure!(restarts(&pod) == expected_restarts, "{}", pod["status"]);
        let id = text(&pod["status"]["containerStatuses"][0]["containerID"]);
        let id = id.trim_start_matches("containerd://");
        let kill = format!("ctr --namespace k8s.io tasks kill --signal KILL {id}");
        real.machines.shell(node, &kill).await?;
        let is_back = |pod: &Value| {
            restarts(pod) > expected_restarts
                && pod["status"]["containerStatuses"][0]["ready"] == true
        };
        api.until("Pod", name, is_back).await?;
        api.delete("Pod", name).await?;
    }
    narrator.show("both pods come back from a crash without kuik, and no resource is held or lost");
    Ok(())
}

fn restarts(pod: &Value) -> u64 {
    let count = &pod["status"]["containerStatuses"][0]["restartCount"];
    count.as_u64().unwrap_or_default()
}

async fn custom_resources(api: &Api) -> Result<Vec<Value>> {
    let kinds = "cachedimages,repositories.kuik.enix.io,imagerepositories,imagepolicies";
    let listed = api.kubectl(&["get", kinds, "-A", "-o=json"]).await?;
    Ok(items(&serde_json::from_str::<Value>(&listed)?["items"]).into())
}

async fn assert_kept(api: &Api, before: &[Value]) -> Result<()> {
    let now = custom_resources(api).await?;
    for old in before {
        let metadata = &old["metadata"];
        let is_kept = now
            .iter()
            .any(|new| new["metadata"]["uid"] == metadata["uid"]);
        ensure!(is_kept, "{} was lost", metadata["name"]);
    }
    Ok(())
}

/// This would wait for ever on a finalizer that was left.
async fn remove_what_was_kept(api: &Api) -> Result<()> {
    api.kubectl(&["delete", "crd", "--all"]).await?;
    let namespaces = CONTROLLERS.map(|controller| format!("kuik-{controller}"));
    let mut args = vec!["delete", "namespace"];
    args.extend(namespaces.iter().map(String::as_str));
    api.kubectl(&args).await?;
    let release = r#"--patch={"spec": {"claimRef": null}}"#;
    api.kubectl(&["patch", "persistentvolume", "store", release])
        .await
        .map(drop)
}
