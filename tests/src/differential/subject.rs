//! One case on one side. Each has a repository of its own, so that none gains from another's pull.

use anyhow::{Context, Result, bail, ensure};
use kuik_core::Digest;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Access, Case, Outcome, POLL_INTERVAL, Scene, Tag,
    registry::{BY_NODE, BY_SECRET},
};
use crate::{
    api::{Api, items, text},
    cache::object_name,
    eventually_within,
    objects::{opted_out, pod, pulled_always, retained, with, with_secret},
    situations::{Breakable, SETTLE, Side},
};

/// The names of the pull secrets.
pub const RIGHT: &str = "right";
pub const WRONG: &str = "wrong";
pub const REVOKED: &str = "revoked";

pub struct Subject {
    pub case: Case,
    pub side: Side,
    /// The name of its pods.
    pub name: String,
    /// The image as a pod without kuik names it.
    pub image: String,
    path: String,
    old: Digest,
    new: Option<Digest>,
}

impl Subject {
    /// Pushes its image.
    pub async fn publish<C: Breakable>(
        scene: &Scene<'_, C>,
        number: usize,
        case: Case,
        side: Side,
    ) -> Result<Self> {
        let name = format!("{side:?}-{number}").to_lowercase();
        let directory = match case.access {
            Access::Public => "public",
            Access::NodeLogin => BY_NODE,
            _ => BY_SECRET,
        };
        let path = format!("{directory}/{}/{name}", scene.tenant);
        let (_, old) = scene.cluster.push_runnable(&format!("{path}:1")).await?;
        let repository = format!("{}/{path}", scene.cluster.hosts().scripted);
        let image = match case.tag {
            Tag::Digest => format!("{repository}@{old}"),
            _ => format!("{repository}:1"),
        };
        Ok(Self {
            case,
            side,
            name,
            image,
            path,
            old,
            new: None,
        })
    }

    fn secret(&self) -> Option<&'static str> {
        match self.case.access {
            Access::RightSecret => Some(RIGHT),
            Access::WrongSecret => Some(WRONG),
            Access::RevokedSecret => Some(REVOKED),
            Access::Public | Access::NoSecret | Access::NodeLogin => None,
        }
    }

    /// Has the cache store the image, and learn of each login that works for it now.
    pub async fn cache<C: Breakable>(&self, scene: &Scene<'_, C>) -> Result<()> {
        if self.side == Side::Control || !self.case.is_cached(scene.mode) {
            return Ok(());
        }
        let api = scene.cluster.api();
        let name = object_name(&self.image);
        let mut object = retained(&name, &self.image);
        let mut logins = vec![(&scene.owner, RIGHT)];
        let own = self.secret().filter(|secret| *secret != WRONG);
        logins.extend(own.map(|secret| (&scene.tenant, secret)));
        for (namespace, secret) in &logins {
            let request = json!({"namespace": namespace, "pullSecretNames": [secret]});
            object["spec"]["requests"][namespace] = request;
        }
        api.create(object).await?;
        if self.case.access == Access::NodeLogin {
            self.run_for_owner(scene, "seed", &scene.other_node).await?;
        }

        let is_ready = |object: &Value| {
            let access = &object["status"]["access"];
            object["status"]["phase"] == "Ready"
                && match self.case.access {
                    Access::Public => access.is_null(),
                    Access::NodeLogin => access["nodeLogin"] == true,
                    _ => items(&access["accepted"]).len() == logins.len(),
                }
        };
        until(api, "CachedImage", &name, is_ready).await
    }

    /// Runs the image in the owner's namespace, with a login that works.
    pub async fn run_for_owner<C: Breakable>(
        &self,
        scene: &Scene<'_, C>,
        purpose: &str,
        node: &str,
    ) -> Result<()> {
        let name = format!("{}-{purpose}", self.name);
        let mut pod = self.pod(&scene.owner, &name, node, &self.image);
        if !matches!(self.case.access, Access::Public | Access::NodeLogin) {
            pod = with_secret(pod, RIGHT);
        }
        let api = scene.cluster.api();
        api.create(pod).await?;
        let path = format!("{}/{name}", scene.owner);
        until(api, "Pod", &path, |pod| pod["status"]["phase"] == "Running").await
    }

    /// Lets a pod fail with the revoked secret while the registry still answers. Its refusal must
    /// then outlast an outage.
    pub async fn be_refused<C: Breakable>(&self, scene: &Scene<'_, C>) -> Result<()> {
        let api = scene.cluster.api();
        let name = format!("{}-refused", self.name);
        let pod = self.pod(&scene.tenant, &name, &scene.other_node, &self.image);
        api.create(with_secret(pod, REVOKED)).await?;
        let listed = json!(format!("Secret {}/{REVOKED}", scene.tenant));
        let is_refused =
            |object: &Value| items(&object["status"]["access"]["refused"]).contains(&listed);
        until(api, "CachedImage", &object_name(&self.image), is_refused).await?;
        api.delete("Pod", &format!("{}/{name}", scene.tenant)).await
    }

    /// Moves or deletes the tag.
    pub async fn change_tag<C: Breakable>(&mut self, cluster: &C) -> Result<()> {
        let upstream = cluster.upstream();
        match self.case.tag {
            Tag::Same | Tag::Digest => Ok(()),
            Tag::Deleted => upstream.delete_digest(&self.path, &self.old).await,
            Tag::Moved => {
                let (_, new) = cluster
                    .push_runnable(&format!("{}:next", self.path))
                    .await?;
                upstream.retag(&self.path, self.new.insert(new), "1").await
            }
        }
    }

    /// Creates the pod that the case is about.
    pub async fn start<C: Breakable>(&self, scene: &Scene<'_, C>) -> Result<()> {
        let is_by_hand = self.case.names_proxy && self.side == Side::Ours;
        let mut image = self.image.clone();
        if is_by_hand {
            image = scene.proxy.rewrite(&image).context("it has no such name")?;
        }
        let mut pod = self.pod(&scene.tenant, &self.name, &scene.node, &image);
        if is_by_hand {
            pod = opted_out(pod);
        }
        if let Some(secret) = self.secret() {
            pod = with_secret(pod, secret);
        }
        if self.case.pulls_always {
            pod = pulled_always(pod);
        }
        scene.cluster.api().create(pod).await.map(drop)
    }

    fn pod(&self, namespace: &str, name: &str, node: &str, image: &str) -> Value {
        let mut pod = with(pod(name, node, &[image]), "/metadata/namespace", namespace);
        pod["spec"]["automountServiceAccountToken"] = json!(false);
        pod["spec"]["terminationGracePeriodSeconds"] = json!(0);
        match self.side {
            Side::Ours => pod,
            Side::Control => opted_out(pod),
        }
    }

    /// What its pod has come to. It is an error while that is not settled.
    pub fn outcome(&self, pod: &Value) -> Result<Outcome> {
        let status = &pod["status"]["containerStatuses"][0];
        if status["state"]["running"].is_object() {
            ensure!(status["restartCount"] == 0, "it was restarted");
            let runs = |digest: &Digest| text(&status["imageID"]).ends_with(digest.as_str());
            if runs(&self.old) {
                return Ok(Outcome::Old);
            }
            ensure!(self.new.iter().any(runs), "it runs {}", status["imageID"]);
            return Ok(Outcome::New);
        }
        let has_failed = text(&status["state"]["waiting"]["reason"]).contains("ImagePull");
        if has_failed && self.has_own_name(pod) {
            return Ok(Outcome::Stuck);
        }
        bail!(
            "it has {} as {}",
            status["state"],
            pod["spec"]["containers"][0]["image"]
        )
    }

    pub fn has_own_name(&self, pod: &Value) -> bool {
        pod["spec"]["containers"][0]["image"] == self.image
    }
}

/// Like [`Api::until`], with fewer requests, since dozens of subjects wait at once.
async fn until(api: &Api, kind: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
    eventually_within(SETTLE, &format!("{kind} {name}"), async || {
        sleep(POLL_INTERVAL).await;
        let object = api.get(kind, name).await?;
        ensure!(holds(&object), "its status is {}", object["status"]);
        Ok(())
    })
    .await
}
