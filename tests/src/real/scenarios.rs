//! What is played on real nodes, all on one cluster.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{Machines, Real, crio, eraser, mirror, peers, withdrawal};
use crate::{
    Cluster, Mode,
    api::{items, text},
    cache::object_name,
    differential::{self, Access, Case, Day, Tag},
    objects::{object, pod},
    situations::{
        self, Breakable,
        History::{Cold, Warm},
        Kind, Outage,
    },
    story::{self, Narrator},
};

/// The layout of a second image of tag policy, which differs from the first in its version alone.
pub const NEXT_LAYOUT: &str = "kuik-tag-policy-next";

/// For five minutes after an outage, the cache asks that registry before it admits a pod. No pod then
/// has to fail first.
const OUTAGE_MEMORY: Duration = Duration::from_secs(330);

const PULLED_OTHERWISE: [(Kind, situations::History); 4] = [
    (Kind::BySecret, Cold),
    (Kind::Always, Cold),
    (Kind::Digest, Cold),
    (Kind::Init, Cold),
];

/// Wrong bytes, and the two leaks.
const CORE_CASES: &[Case] = &[
    Case::new(Access::Public, Tag::Moved),
    Case::new(Access::NoSecret, Tag::Same).always_beside_owner(),
    Case::new(Access::RevokedSecret, Tag::Moved),
];
const MORE_CASES: &[Case] = &[
    Case::new(Access::Public, Tag::Deleted),
    Case::new(Access::RightSecret, Tag::Digest),
    Case::new(Access::RightSecret, Tag::Moved).always_beside_owner(),
    Case::new(Access::WrongSecret, Tag::Same)
        .always_beside_owner()
        .by_hand(),
    Case::new(Access::NodeLogin, Tag::Moved),
];
const OUTAGE_CASES: &[Case] = &[
    Case::new(Access::Public, Tag::Same),
    Case::new(Access::RightSecret, Tag::Same),
    Case::new(Access::WrongSecret, Tag::Same).always_beside_owner(),
    Case::new(Access::RevokedSecret, Tag::Same),
    Case::new(Access::NodeLogin, Tag::Same),
];

/// How much is played.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// The outages in each mode, and what the other controllers do.
    Outages,
    /// Only those of the component `peers`.
    Peers,
    /// Those of [`super::lifecycle`], which need a cluster without kuik.
    Lifecycle,
    /// Those of [`super::recovery`], which destroy the cluster.
    Recovery,
    /// Only that of a withdrawn image.
    Withdrawal,
    /// Only the comparisons with a cluster without kuik, by default and with the mirror.
    Differential,
    /// Only those for nodes with CRI-O.
    CriO,
    /// What `.ci/run` has time for.
    Core,
    /// Every scenario that shares the one installation.
    Full,
}

/// Plays the scenarios on a cluster with all five controllers.
pub async fn play<M: Machines>(
    real: &Real<M>,
    extent: Extent,
    narrator: &impl Narrator,
) -> Result<()> {
    match extent {
        Extent::Core => {
            play_by_default(real, extent, narrator).await?;
            differential::play(real, Mode::OnFailure, Day::Well, CORE_CASES, narrator).await
        }
        Extent::Outages => {
            play_by_default(real, extent, narrator).await?;
            play_in_other_modes(real, narrator).await
        }
        Extent::Differential => compare_with_controls(real, narrator).await,
        Extent::CriO => crio::play(real, narrator).await,
        Extent::Peers => play_with_peers(real, narrator).await,
        Extent::Withdrawal => withdrawal::remove_everywhere(real, narrator).await,
        Extent::Full | Extent::Lifecycle | Extent::Recovery => {
            play_by_default(real, extent, narrator).await?;
            play_in_other_modes(real, narrator).await?;
            narrator.step("Let the cache forget those outages, so that the next is news to it");
            let forgotten = Instant::now() + OUTAGE_MEMORY;
            change_mode(real, Mode::OnFailure, narrator).await?;
            sleep_until(forgotten).await;
            compare_with_controls(real, narrator).await?;
            play_with_peers(real, narrator).await
        }
    }
}

async fn change_mode<M: Machines>(
    real: &Real<M>,
    mode: Mode,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step(&format!("Change the cache to Mode::{mode:?}"));
    real.apply(mode).await
}

async fn play_with_peers<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<()> {
    for mode in [Mode::Always, Mode::Mirror] {
        peers::play(real, mode, narrator).await?;
    }
    Ok(())
}

/// A kubelet makes one pull at a time, so a registry that hangs is left to the first pod alone.
async fn compare_with_controls<M: Machines>(
    real: &Real<M>,
    narrator: &impl Narrator,
) -> Result<()> {
    let on_a_good_day = [CORE_CASES, MORE_CASES].concat();
    differential::first_pod::play(real, narrator).await?;
    for mode in [Mode::OnFailure, Mode::MirrorAndOnFailure] {
        change_mode(real, mode, narrator).await?;
        differential::play(real, mode, Day::Well, &on_a_good_day, narrator).await?;
        differential::play(real, mode, Day::JustRecovered, &CORE_CASES[..1], narrator).await?;
        if mode == Mode::MirrorAndOnFailure {
            differential::play(real, mode, Day::Slow, &CORE_CASES[..1], narrator).await?;
        }
        // This is last, since the cache keeps to a registry's pause until the next mode restarts it.
        differential::play(real, mode, Day::RateLimited, OUTAGE_CASES, narrator).await?;
    }
    Ok(())
}

async fn play_by_default<M: Machines>(
    real: &Real<M>,
    extent: Extent,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Have the doctor prove the path");
    let report = real.api().kuik(&["doctor"]).await?;
    ensure!(report.code == 0, "{report:?}");
    story::all(real, narrator).await?;
    check_the_runtime_after_erasing(real, narrator).await?;
    if extent != Extent::Core {
        export_and_import(real, narrator).await?;
        roll_one_controller(real, narrator).await?;
        mirror::start_from_a_filled_mirror(real, narrator).await?;
        withdrawal::remove_everywhere(real, narrator).await?;
    }

    let play = async |outage, cases: &[_]| situations::play(real, outage, cases, narrator).await;
    play(
        Outage::Registry,
        &[&PULLED_OTHERWISE[..], &[(Kind::OnlyOnNode, Warm)]].concat(),
    )
    .await?;
    play(Outage::Cache, &[(Kind::Public, Cold), (Kind::Public, Warm)]).await?;
    if extent != Extent::Core {
        play(Outage::Proxy, &[(Kind::Public, Cold)]).await?;
        play(Outage::Dns, &[(Kind::Public, Cold)]).await?;
    }
    Ok(())
}

async fn play_in_other_modes<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<()> {
    let play = async |outage, cases: &[_]| situations::play(real, outage, cases, narrator).await;

    change_mode(real, Mode::Always, narrator).await?;
    situations::first_pod_of_a_node_login(real, narrator).await?;
    eraser::keep_the_image_of_a_volume(real, narrator).await?;
    eraser::keep_what_cannot_be_scanned(real, narrator).await?;
    play(
        Outage::Nothing,
        &[
            (Kind::Public, Cold),
            (Kind::ByNodeLogin, Cold),
            (Kind::OnlyOnNode, Warm),
        ],
    )
    .await?;
    play(Outage::Nothing, &PULLED_OTHERWISE).await?;
    play(
        Outage::Registry,
        &[
            (Kind::ByNodeLogin, Warm),
            (Kind::ByNodeLogin, Cold),
            (Kind::Always, Warm),
        ],
    )
    .await?;
    play(
        Outage::Cache,
        &[(Kind::BySecret, Cold), (Kind::BySecret, Warm)],
    )
    .await?;
    play(Outage::Proxy, &[(Kind::Init, Cold), (Kind::Always, Warm)]).await?;
    play(Outage::Dns, &[(Kind::BySecret, Cold), (Kind::Always, Cold)]).await?;
    play(
        Outage::Power,
        &[
            (Kind::Public, Warm),
            (Kind::Always, Warm),
            (Kind::ByNodeLogin, Warm),
        ],
    )
    .await?;

    change_mode(real, Mode::Mirror, narrator).await?;
    play(
        Outage::Nothing,
        &[(Kind::Public, Cold), (Kind::ByNodeLogin, Cold)],
    )
    .await?;
    play(
        Outage::Registry,
        &[
            (Kind::Public, Cold),
            (Kind::BySecret, Cold),
            (Kind::Always, Warm),
        ],
    )
    .await?;
    play(Outage::Proxy, &[(Kind::Public, Cold)]).await
}

/// The story has had the eraser remove the failover's image, which no pod uses any more.
async fn check_the_runtime_after_erasing<M: Machines>(
    real: &Real<M>,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Ask containerd itself what the eraser has removed, and what it keeps");
    let api = real.api();
    let in_use = api.get("Pod", "with-kuik").await?["spec"].take();
    let image = text(&in_use["containers"][0]["image"]);
    api.create(object(
        "eraser.sh/v1",
        "ImageList",
        "still-running",
        json!({"images": [image]}),
    ))
    .await?;
    api.reason("ImageList", "still-running", "Completed")
        .await?;

    let list = async |node: &str| {
        real.machines
            .shell(node, "ctr --namespace k8s.io images list --quiet")
            .await
    };
    ensure!(
        list(text(&in_use["nodeName"])).await?.contains(image),
        "{image} was removed while a pod runs it"
    );
    for node in real.nodes() {
        ensure!(
            !list(&node).await?.contains("/copy/worker"),
            "{node} still has the image that was erased"
        );
    }
    narrator.show(&format!("copy/worker is gone, and {image} stays"));
    Ok(())
}

async fn export_and_import<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<()> {
    narrator.step("Export an image through the API server's Service proxy, and import it into a cache without it");
    let api = real.api();
    let (image, digest) = real.push_runnable("carried/app:1").await?;
    let directory = api.sandbox.path("export").display().to_string();
    api.kuik(&["cache", "add", "--wait", &image])
        .await?
        .success()?;
    api.kuik(&["export", &directory, &image]).await?.success()?;

    real.upstream()
        .delete_digest("carried/app", &digest)
        .await?;
    api.delete("CachedImage", &object_name(&image)).await?;
    api.gone("CachedImage", &object_name(&image)).await?;
    api.kuik(&["import", "--wait", &directory])
        .await?
        .success()?;
    api.create(pod("imported", &real.nodes()[0], &[&image]))
        .await?;
    let started = api.phase("Pod", "imported", "Running").await?;
    ensure!(text(&started["status"]["containerStatuses"][0]["imageID"]).ends_with(digest.as_str()));
    narrator.show("a pod runs it, although its registry has lost it");
    api.delete("Pod", "imported").await
}

async fn roll_one_controller<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<()> {
    narrator.step("Roll one controller to a new image");
    let api = real.api();
    let pods = async |selector: &str| {
        let selector = format!(
            "--selector=app.kubernetes.io/part-of=kuik,app.kubernetes.io/component,{selector}"
        );
        let listed = api
            .kubectl(&[
                "get",
                "pods",
                "--all-namespaces",
                &selector,
                "--output=json",
            ])
            .await?;
        let listed: Value = serde_json::from_str(&listed)?;
        let identity = |pod: &Value| {
            json!([
                pod["metadata"]["uid"],
                pod["spec"]["containers"][0]["image"]
            ])
        };
        anyhow::Ok(
            items(&listed["items"])
                .iter()
                .map(identity)
                .collect::<Vec<_>>(),
        )
    };
    let others = "app.kubernetes.io/name!=kuik-tag-policy,app.kubernetes.io/component!=agent";
    let before = pods(others).await?;

    let image = real
        .push_controller("tag-policy", NEXT_LAYOUT, "next")
        .await?;
    let assignment = format!("controller={image}");
    api.kubectl(&[
        "--namespace=kuik-tag-policy",
        "set",
        "image",
        "deployment/kuik-tag-policy",
        &assignment,
    ])
    .await?;
    real.all_rolled_out().await?;
    let rolled = pods("app.kubernetes.io/name=kuik-tag-policy").await?;
    ensure!(
        rolled.iter().filter(|pod| pod[1] == image).count() == 2,
        "tag policy has not rolled: {rolled:?}"
    );
    ensure!(
        pods(others).await? == before,
        "the pods of another controller changed"
    );
    narrator.show(&format!(
        "the {} pods of the other four are the same",
        before.len()
    ));
    Ok(())
}
