//! Gives pods their own image names back, while the cache still serves them.
//!
//! A workload has one pod restarted at a time. A pod that does not come back is returned to the
//! proxy, and the uninstall ends there.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::{Context, anyhow, bail};
use cache_client::{
    pause,
    route::{ImageFacts, Name, RegistryKey},
};
use controller_kit::{
    explain, if_found,
    watch::{Key, list_if_installed},
};
use futures::{StreamExt, stream};
use image_usage::{owners::Owner, pods::Pod};
use jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use kuik_core::{
    ImageRef,
    api::cache::{CachedImage, upstream_state},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{POLL, StrandedPod, Uninstall, find_stranded};

const WORKLOADS_AT_ONCE: usize = 8;
/// The webhook's pause lasts this long after each renewal. By then the controller has been stopped.
const PAUSE: Duration = Duration::from_secs(90);
const RENEW_PAUSE_AFTER: Duration = Duration::from_secs(20);

pub async fn all(uninstall: &Uninstall<'_>) -> anyhow::Result<()> {
    let set_pause = async |end| {
        let outcome = pause::set(uninstall.client, end).await;
        outcome.context("cannot change the cache's webhook")
    };
    // The configuration cannot be deleted yet, since proxies trust the cache by its `caBundle`.
    set_pause(Some(Timestamp::now() + PAUSE)).await?;
    // The API server needs a moment to take that up.
    sleep(POLL * 2).await;
    let keep_paused = async {
        loop {
            sleep(RENEW_PAUSE_AFTER).await;
            set_pause(Some(Timestamp::now() + PAUSE)).await?;
        }
    };
    let outcome: anyhow::Result<()> = tokio::select! {
        outcome = restore_pods(uninstall) => outcome,
        failure = keep_paused => failure,
    };
    let Err(error) = outcome else {
        return Ok(());
    };
    set_pause(None).await?;
    Err(error.context("the image cache stays installed, unless you pass --force"))
}

async fn restore_pods(uninstall: &Uninstall<'_>) -> anyhow::Result<()> {
    let stranded = find_stranded(uninstall.client, uninstall.flags.restore).await;
    let stranded = stranded.context("cannot list pods")?;
    if !uninstall.flags.force {
        refuse_known_failures(uninstall, &stranded).await?;
    }

    let mut workloads = BTreeMap::<String, Vec<StrandedPod>>::new();
    for stranded in stranded {
        let owner = Owner::of(&stranded.pod.metadata);
        let uid = owner.map(|owner| owner.uid.into()).or(stranded.pod.uid());
        let pods = workloads.entry(uid.unwrap_or_default()).or_default();
        pods.push(stranded);
    }

    // A pod that is under way is seen through, so a failure only keeps others from starting.
    let failure = RefCell::new(None);
    let restore_workload = async |pods: Vec<StrandedPod>| {
        for stranded in pods {
            if failure.borrow().is_some() {
                return;
            }
            let key = Key::of(&stranded.pod);
            match restore_pod(uninstall, &stranded).await {
                Ok(()) => {}
                Err(error) if uninstall.flags.force => {
                    (uninstall.tell)(&format!("the pod {key}: {}", explain(&error)));
                }
                Err(error) => {
                    failure.replace(Some(error.context(format!("the pod {key}"))));
                }
            }
        }
    };
    stream::iter(workloads.into_values())
        .for_each_concurrent(WORKLOADS_AT_ONCE, restore_workload)
        .await;
    failure.into_inner().map_or(Ok(()), Err)
}

/// Fails before any pod is restarted, if the cache knows that a registry would not serve one.
async fn refuse_known_failures(
    uninstall: &Uninstall<'_>,
    stranded: &[StrandedPod],
) -> anyhow::Result<()> {
    let if_unavailable = |object: CachedImage| {
        let facts = ImageFacts::of(&object).filter(|facts| facts.is_ready)?;
        let is_failing = |key: &RegistryKey| matches!(key, RegistryKey::Failing(_));
        let is_lost = object.upstream_state() == Some(upstream_state::LOST);
        (is_lost || facts.registry_keys().iter().any(is_failing)).then_some(facts.image)
    };
    let api = Api::all(uninstall.client.clone());
    let listed = list_if_installed(&api, &ListParams::default(), if_unavailable).await;
    let unavailable = listed.context("cannot list CachedImages")?;
    let unavailable = unavailable.unwrap_or_default();

    for stranded in stranded {
        for container in &stranded.containers {
            let image = container.original.parse::<ImageRef>();
            if image.is_ok_and(|image| unavailable.contains(&image.pulled())) {
                bail!(
                    "the pod {} needs {}, which its registry does not serve now",
                    Key::of(&stranded.pod),
                    container.original
                );
            }
        }
    }
    Ok(())
}

async fn restore_pod(uninstall: &Uninstall<'_>, stranded: &StrandedPod) -> anyhow::Result<()> {
    let key = Key::of(&stranded.pod);
    if stranded.needs_replacing {
        (uninstall.tell)(&format!(
            "replace the pod {key} yourself: its image volume has the proxy's name"
        ));
    }
    if stranded.containers.is_empty() {
        return Ok(());
    }

    let api = Api::<Pod>::namespaced(uninstall.client.clone(), key.namespace());
    let rename = async |name| {
        let patch = Patch::Strategic(renaming_patch(stranded, name));
        if_found(api.patch(key.name(), &PatchParams::default(), &patch).await)
    };
    // The pod may have been replaced under its name while others had their turn.
    let current = api.get_opt(key.name()).await?;
    if current.is_none_or(|current| current.uid() != stranded.pod.uid()) {
        return Ok(());
    }
    rename(Name::Original).await?;
    if stranded.is_restarted()
        && let Err(error) = until_back(uninstall, &api, stranded).await
    {
        if !uninstall.flags.force {
            rename(Name::Proxy).await?;
        }
        return Err(error);
    }
    (uninstall.tell)(&format!("the pod {key} has its own image names back"));
    Ok(())
}

fn renaming_patch(stranded: &StrandedPod, name: Name) -> Value {
    let mut lists = BTreeMap::<&str, Vec<Value>>::new();
    for container in &stranded.containers {
        let image = match name {
            Name::Original => &container.original,
            Name::Proxy => &container.proxied,
        };
        let list = lists.entry(container.list.field()).or_default();
        list.push(json!({"name": container.name, "image": image}));
    }
    json!({"metadata": {"uid": stranded.pod.uid()}, "spec": lists})
}

/// Waits until each container that ran does so again, and the pod is as ready as it was.
async fn until_back(
    uninstall: &Uninstall<'_>,
    api: &Api<Pod>,
    stranded: &StrandedPod,
) -> anyhow::Result<()> {
    let timeout = uninstall.flags.pod_timeout;
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        sleep(POLL).await;
        let pod = api.get_opt(&stranded.pod.name_any()).await?;
        let Some(pod) = pod.filter(|pod| pod.is_live() && pod.uid() == stranded.pod.uid()) else {
            return Ok(());
        };
        let mut is_back = pod.is_ready() || !stranded.pod.is_ready();
        for container in &stranded.containers {
            let Some(restarts) = container.running_since_restart else {
                continue;
            };
            let status = pod.status_of(&container.name);
            if let Some(failure) = status.and_then(|status| status.pull_failure()) {
                bail!("it cannot pull {}: {}", container.original, failure.message);
            }
            is_back &=
                status.is_some_and(|status| status.is_running() && status.restart_count > restarts);
        }
        if is_back {
            return Ok(());
        }
    }
    Err(anyhow!("it was not ready again within {timeout:?}"))
}
