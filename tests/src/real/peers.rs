//! Real nodes as a source of images. The first node keeps its layers, and the second discards them.

use anyhow::{Result, ensure};
use kuik_core::{Digest, api::peer::STARTUP_TAINT, rewrite::DEFAULT_PROXY_PORT};
use serde_json::{Value, json};

use super::{Machines, Real};
use crate::{
    Cluster, Mode, Power,
    api::{items, text},
    objects::{pod, with},
    peers::until_offered,
    situations::{Breakable, Outage, SECRET_PASSWORD},
    story::Narrator,
};

/// One mode of the cache, with the component `peers`.
struct Stage<'a, M> {
    real: &'a Real<M>,
    /// It goes into every name, so that no mode finds what another has left.
    prefix: String,
    holder: String,
    other: String,
}

pub async fn play<M: Machines>(real: &Real<M>, mode: Mode, narrator: &impl Narrator) -> Result<()> {
    narrator.step(&format!("Add the component peers, in Mode::{mode:?}"));
    real.apply_with(mode, &["peers"]).await?;
    let [holder, other] = real.machines.nodes();
    let stage = Stage {
        real,
        prefix: format!("peers-{mode:?}").to_lowercase(),
        holder,
        other,
    };
    stage.check_both_nodes(narrator).await?;
    stage.lose_the_cache(narrator).await?;
    stage.share_what_one_node_could_pull(narrator).await?;
    stage.pull_ahead(narrator).await
}

impl<M: Machines> Stage<'_, M> {
    /// Creates a pod, and fails unless it comes to run `digest`. Gives the pod's name.
    async fn run(&self, name: &str, node: &str, image: &str, digest: &Digest) -> Result<String> {
        let name = format!("{}-{name}", self.prefix);
        let api = self.real.api();
        api.create(pod(&name, node, &[image])).await?;
        let running = api.phase("Pod", &name, "Running").await?;
        let reported = text(&running["status"]["containerStatuses"][0]["imageID"]);
        // An image that `ctr` has pulled has no name with a digest, so its node is asked.
        let listed = format!("ctr --namespace k8s.io images list | grep -F '{digest}'");
        ensure!(
            reported.ends_with(digest.as_str())
                || self.real.machines.shell(node, &listed).await.is_ok(),
            "{name} runs {reported}"
        );
        Ok(name)
    }

    async fn check_both_nodes(&self, narrator: &impl Narrator) -> Result<()> {
        let api = self.real.api();
        api.reason("ImagePeer", &self.holder, "Serving").await?;
        let advice = api
            .reason("ImagePeer", &self.other, "LayersDiscarded")
            .await?;
        narrator.show(&format!("{}: {advice}", self.other));

        let taint = format!("{STARTUP_TAINT}:NoSchedule");
        api.kubectl(&["taint", "node", &self.other, &taint]).await?;
        let is_lifted = |node: &Value| items(&node["spec"]["taints"]).is_empty();
        api.until("Node", &self.other, is_lifted).await?;
        narrator.show("its proxy lifts the start-up taint");

        let report = api.kuik(&["doctor"]).await?.stdout;
        let nodes = api.list("Node").await?.len();
        let has_pulled = report.contains(&format!("each of {nodes} nodes has pulled"));
        let mut lines = report.lines();
        let is_named =
            lines.any(|line| line.contains("LayersDiscarded") && line.contains(&self.other));
        ensure!(has_pulled && is_named, "{report}");
        narrator.show("the doctor proves each node's pulls, and finds those layers discarded");
        Ok(())
    }

    async fn lose_the_cache(&self, narrator: &impl Narrator) -> Result<()> {
        narrator
            .step("Kill the registry and the cache, and start a pod from the other node's copy");
        let real = self.real;
        let api = real.api();
        let (image, digest) = real
            .push_runnable(&format!("{}/web:1", self.prefix))
            .await?;
        let first = self.run("first", &self.holder, &image, &digest).await?;
        api.until_cached(&image).await?;
        until_offered(api, &self.holder, &image, true).await?;
        real.switch_upstream(Power::Off).await?;
        real.switch(Outage::Cache, Power::Off).await?;
        let second = self.run("second", &self.other, &image, &digest).await?;
        narrator.show(&format!("{} runs {digest}", self.other));

        narrator.step("Wipe the cache's volume, and bring the cache back without the registry");
        for node in [&self.holder, &self.other] {
            let wipe = "rm -rf /data/store/*";
            real.machines.shell(node, wipe).await?;
        }
        real.switch(Outage::Cache, Power::On).await?;
        let is_back = |object: &Value| {
            let status = &object["status"];
            status["phase"] == "Ready"
                && status["filledFromNode"].is_string()
                && status["digest"] == digest.hex()
        };
        let refilled = api.until_image(&image, is_back).await?;
        let node = text(&refilled["status"]["filledFromNode"]);
        narrator.show(&format!("the image is Ready again, from {node}"));

        api.delete("Pod", &first).await?;
        api.delete("Pod", &second).await?;
        real.switch_upstream(Power::On).await
    }

    async fn share_what_one_node_could_pull(&self, narrator: &impl Narrator) -> Result<()> {
        narrator.step("Run an image that only the first node has a login for");
        let real = self.real;
        let api = real.api();
        let path = format!("{}/private", self.prefix);
        let (_, digest) = real.push_runnable(&format!("{path}:1")).await?;
        let image = format!("{}/{path}:1", real.hosts.by_secret);
        let pull = format!(
            "ctr --namespace k8s.io images pull --plain-http --user user:{SECRET_PASSWORD} {image}"
        );
        real.machines.shell(&self.holder, &pull).await?;
        let first = self.run("owner", &self.holder, &image, &digest).await?;
        let is_shared = |object: &Value| {
            let status = &object["status"];
            status["filledFromNode"] == self.holder.as_str()
                && status["access"]["namespaces"] == json!(["default"])
        };
        api.until_image(&image, is_shared).await?;

        api.namespace(&self.prefix).await?;
        let intruder = pod("intruder", &self.other, &[&image]);
        api.create(with(intruder, "/metadata/namespace", self.prefix.as_str()))
            .await?;
        let intruder = format!("{}/intruder", self.prefix);
        let is_failing = |pod: &Value| {
            let waiting = &pod["status"]["containerStatuses"][0]["state"]["waiting"];
            text(&waiting["reason"]).contains("ImagePull")
        };
        api.until("Pod", &intruder, is_failing).await?;
        let url = format!(
            "http://127.0.0.1:{DEFAULT_PROXY_PORT}/v2/{path}/manifests/{digest}?ns={}",
            real.hosts.by_secret
        );
        let ask = format!("busybox wget -O /dev/null '{url}' || true");
        let answer = real.machines.shell(&self.other, &ask).await?;
        ensure!(answer.contains("401"), "{} was told {answer}", self.other);
        narrator.show("the second node is refused it, with a pod of another namespace");
        api.delete("Pod", &intruder).await?;

        let second = self.run("neighbour", &self.other, &image, &digest).await?;
        narrator.show("a pod of the same namespace starts there");
        api.delete("Pod", &first).await?;
        api.delete("Pod", &second).await
    }

    async fn pull_ahead(&self, narrator: &impl Narrator) -> Result<()> {
        narrator.step("Pull an image ahead onto both nodes");
        let real = self.real;
        let api = real.api();
        let (image, digest) = real
            .push_runnable(&format!("{}/warm:1", self.prefix))
            .await?;
        api.kuik(&["cache", "warm", "--wait", &image])
            .await?
            .success()?;
        for node in [&self.holder, &self.other] {
            let name = self
                .run(&format!("warm-{node}"), node, &image, &digest)
                .await?;
            let event = api.event(&name, "Pulled").await?;
            ensure!(event.contains("already present"), "{event}");
            api.delete("Pod", &name).await?;
        }
        narrator.show("a pod starts on each with no pull");
        api.kuik(&["cache", "release", &image]).await?.success()?;
        Ok(())
    }
}
