//! The API server as an administrator, in plain JSON. A name is `name` in `default`, or
//! `namespace/name`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, StreamExt, stream::BoxStream};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

pub use crate::kinds::path;
use crate::{
    cache::object_name,
    eventually,
    sandbox::{self, Output, Sandbox},
};

/// One cluster's API.
#[derive(Clone)]
pub struct Api {
    /// A typed client.
    pub client: kube::Client,
    /// The path of the administrator's kubeconfig.
    pub kubeconfig: String,
    /// Where kubectl runs.
    pub sandbox: Arc<Sandbox>,
}

/// A watch, for timings that polling would blur.
pub struct Changes {
    objects: BoxStream<'static, Result<Value>>,
}

impl Changes {
    /// Waits for an object that `holds`. A watch that ends or falls silent is an error.
    pub async fn until(&mut self, mut holds: impl FnMut(&Value) -> bool) -> Result<()> {
        let longest_silence = 2 * crate::wait::usual_deadline();
        loop {
            let next = tokio::time::timeout(longest_silence, self.objects.next()).await?;
            let object = next.context("the watch ended")??;
            if holds(&object) {
                return Ok(());
            }
        }
    }
}

/// The condition of the given type on an object, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

/// The text of a JSON string, or nothing.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of a JSON list, or none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The API server and the client both give up an idle connection after 90 s, so a request can cross
/// its closing. The server has not read such a request.
fn has_met_a_closing_connection(error: &kube::Error) -> bool {
    let mut causes = anyhow::Chain::new(error).filter_map(|cause| cause.downcast_ref());
    causes.any(hyper::Error::is_incomplete_message)
}

impl Api {
    /// Connects with a kubeconfig file.
    pub async fn connect(sandbox: &Arc<Sandbox>, kubeconfig: String) -> Result<Self> {
        let mut config = kube::Config::from_custom_kubeconfig(
            Kubeconfig::read_from(&kubeconfig)?,
            &KubeConfigOptions::default(),
        )
        .await?;
        config.proxy_url = None;
        Ok(Self {
            client: config.try_into()?,
            kubeconfig,
            sandbox: sandbox.clone(),
        })
    }

    /// Any request.
    pub async fn request(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<Value> {
        let body = if body.is_null() {
            Vec::new()
        } else {
            serde_json::to_vec(body)?
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .body(body)?;
        let mut answer = self.client.request(request.clone()).await;
        if answer.as_ref().is_err_and(has_met_a_closing_connection) {
            answer = self.client.request(request).await;
        }
        answer.map_err(|error| anyhow::anyhow!("{path}: {}", controller_kit::describe(&error)))
    }

    /// Creates an object, and gives it as admitted.
    pub async fn create(&self, object: Value) -> Result<Value> {
        self.post(&object, "").await
    }

    /// Gives an object as it would be admitted, and creates nothing.
    pub async fn dry_run(&self, object: &Value) -> Result<Value> {
        self.post(object, "&dryRun=All").await
    }

    async fn post(&self, object: &Value, options: &str) -> Result<Value> {
        let collection = object["metadata"]["namespace"]
            .as_str()
            .map(|namespace| format!("{namespace}/"));
        let path = path(text(&object["kind"]), &collection.unwrap_or_default())?;
        self.request(
            Method::POST,
            &format!("{path}?fieldValidation=Strict{options}"),
            "application/json",
            object,
        )
        .await
    }

    /// Reads an object.
    pub async fn get(&self, kind: &str, name: &str) -> Result<Value> {
        self.request(
            Method::GET,
            &path(kind, name)?,
            "application/json",
            &Value::Null,
        )
        .await
    }

    /// Lists the objects in `default`, or all of a cluster-scoped kind.
    pub async fn list(&self, kind: &str) -> Result<Vec<Value>> {
        Ok(items(&self.get(kind, "").await?["items"]).into())
    }

    /// The objects of [`Self::list`] as they are now, and then after each change.
    pub async fn watch(&self, kind: &str) -> Result<Changes> {
        self.changes(kind, "").await
    }

    /// The same for the object of one name.
    pub async fn watch_named(&self, kind: &str, name: &str) -> Result<Changes> {
        self.changes(kind, &format!("&fieldSelector=metadata.name%3D{name}"))
            .await
    }

    async fn changes(&self, kind: &str, selector: &str) -> Result<Changes> {
        let request = Request::get(format!(
            "{}?watch=true&resourceVersion=0{selector}",
            path(kind, "")?
        ))
        .body(Vec::new())?;
        let lines = self.client.request_stream(request).await?.lines();
        let objects = lines.map(|line| {
            let mut event: Value = serde_json::from_str(&line?)?;
            Ok(event["object"].take())
        });
        Ok(Changes {
            objects: objects.boxed(),
        })
    }

    /// Applies a merge patch.
    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<Value> {
        self.request(
            Method::PATCH,
            &path(kind, name)?,
            "application/merge-patch+json",
            &patch,
        )
        .await
    }

    /// Reports that the first container of a pod in `default` waits, as a kubelet would.
    pub async fn report_waiting(&self, pod: &str, image: &str, reason: &str) -> Result<()> {
        let container = json!({
            "name": "c0",
            "image": image,
            "imageID": "",
            "ready": false,
            "restartCount": 0,
            "state": {"waiting": {"reason": reason}},
        });
        let patch = json!({"status": {"containerStatuses": [container]}});
        self.patch("Pod", &format!("default/{pod}/status"), patch)
            .await?;
        Ok(())
    }

    /// Deletes an object without waiting for its finalizers.
    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        let options = json!({"gracePeriodSeconds": 0, "propagationPolicy": "Background"});
        self.request(
            Method::DELETE,
            &path(kind, name)?,
            "application/json",
            &options,
        )
        .await
        .map(drop)
    }

    /// Waits until an object exists and `holds` of it.
    pub async fn until(
        &self,
        kind: &str,
        name: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        eventually(&format!("{kind} {name}"), async || {
            let object = self.get(kind, name).await?;
            ensure!(
                holds(&object),
                "its spec is {} and its status is {}",
                object["spec"],
                object["status"]
            );
            Ok(object)
        })
        .await
    }

    /// Waits for an object's `status.phase`.
    pub async fn phase(&self, kind: &str, name: &str, phase: &str) -> Result<Value> {
        self.until(kind, name, |object| object["status"]["phase"] == phase)
            .await
    }

    /// Reads the CachedImage of an image.
    pub async fn cached_image(&self, image: &str) -> Result<Value> {
        self.get("CachedImage", &object_name(image)).await
    }

    /// Waits until the CachedImage of an image exists and `holds` of it.
    pub async fn until_image(&self, image: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        self.until("CachedImage", &object_name(image), holds).await
    }

    /// Waits until the CachedImage of an image is ready.
    pub async fn until_cached(&self, image: &str) -> Result<Value> {
        self.phase("CachedImage", &object_name(image), "Ready")
            .await
    }

    /// Waits until the Ready condition is current and has the given reason, and gives its message.
    pub async fn reason(&self, kind: &str, name: &str, reason: &str) -> Result<String> {
        let object = self.until_condition(kind, name, "Ready", reason).await?;
        Ok(text(&condition(&object, "Ready")["message"]).into())
    }

    /// Waits until a condition is current and has the given reason, and gives the object.
    pub async fn until_condition(
        &self,
        kind: &str,
        name: &str,
        condition_type: &str,
        reason: &str,
    ) -> Result<Value> {
        let holds = |object: &Value| {
            let found = condition(object, condition_type);
            found["reason"] == reason
                && found["observedGeneration"] == object["metadata"]["generation"]
        };
        self.until(kind, name, holds).await
    }

    /// Waits until an object does not exist.
    pub async fn gone(&self, kind: &str, name: &str) -> Result<()> {
        eventually(&format!("{kind} {name} to go"), async || {
            match self.get(kind, name).await {
                Err(error) if error.to_string().ends_with("not found") => Ok(()),
                found => anyhow::bail!("it is there: {}", found?),
            }
        })
        .await
    }

    /// Waits for an event about the object called `name`, and gives its message.
    pub async fn event(&self, name: &str, reason: &str) -> Result<String> {
        eventually(&format!("the event {reason} on {name}"), async || {
            let events = self.list("Event").await?;
            let found = events.iter().rfind(|event| {
                event["involvedObject"]["name"] == name && event["reason"] == reason
            });
            Ok(text(&found.context("there is none")?["message"]).into())
        })
        .await
    }

    /// Creates a namespace, and waits until pods can be created in it.
    pub async fn namespace(&self, name: &str) -> Result<()> {
        self.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .await?;
        self.until("ServiceAccount", &format!("{name}/default"), |_| true)
            .await
            .map(drop)
    }

    /// A token of a ServiceAccount, from a TokenRequest with this spec.
    pub async fn token(&self, account: &str, mut spec: Value) -> Result<String> {
        spec["expirationSeconds"] = json!(30 * 86_400);
        let path = path("ServiceAccount", &format!("{account}/token"))?;
        let reply = self
            .request(
                Method::POST,
                &path,
                "application/json",
                &json!({"spec": spec}),
            )
            .await?;
        Ok(text(&reply["status"]["token"]).into())
    }

    /// Runs a program that reads `KUBECONFIG`.
    pub async fn output(&self, program: &str, args: &[&str]) -> Result<Output> {
        let mut command = self.sandbox.command(program)?;
        command.args(args).env("KUBECONFIG", &self.kubeconfig);
        sandbox::output(command).await
    }

    /// Runs `kubectl kuik`, which kubectl finds on `PATH`.
    pub async fn kuik(&self, args: &[&str]) -> Result<Output> {
        let mut command = self.sandbox.command("kubectl")?;
        let plugin = self.sandbox.binary("kubectl-kuik")?;
        command
            .arg("kuik")
            .args(args)
            .env("KUBECONFIG", &self.kubeconfig)
            .envs(plugin.parent().map(|directory| ("PATH", directory)));
        sandbox::output(command).await
    }

    /// Runs kubectl, and gives what it printed if it succeeded.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.output("kubectl", args)
            .await?
            .success()
            .with_context(|| format!("kubectl {}", args.join(" ")))
    }

    /// Waits until every CustomResourceDefinition is established.
    pub async fn until_established(&self) -> Result<()> {
        let wait = ["wait", "--for=condition=Established", "crd", "--all"];
        self.kubectl(&wait).await.map(drop)
    }

    /// Applies objects of any kind with kubectl.
    pub async fn apply(&self, objects: &[Value]) -> Result<()> {
        let file = self.sandbox.write(
            "list.json",
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )?;
        self.kubectl(&[
            "apply",
            "--server-side",
            "--force-conflicts",
            "--validate=strict",
            "-f",
            &file,
        ])
        .await
        .map(drop)
    }
}
