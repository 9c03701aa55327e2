//! What the agents' pods take over from the controller's own, so that each is set in one place: the
//! image, its pull secrets, the proxy, and the certificate authorities.

use anyhow::{Context, anyhow};
use controller_kit::{Process, secrets};
use k8s_openapi::api::core::v1::{EnvVar, LocalObjectReference, Pod, Volume};
use serde_json::{Value, json};

use super::pod::push;

const PROXY_VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];
/// The name of the volume that the charts put the authorities in.
const AUTHORITIES: &str = "authorities";

#[derive(Default)]
pub struct Inherited {
    pub image: String,
    pull_secrets: Vec<LocalObjectReference>,
    proxy_variables: Vec<EnvVar>,
    authorities: Option<Volume>,
}

impl Inherited {
    /// `image` is the agents' image, if that is not the controller's.
    pub async fn read(
        process: &Process,
        pod_name: Option<&str>,
        image: Option<&str>,
    ) -> anyhow::Result<Self> {
        let mut inherited = Self::default();
        if let Some(name) = pod_name {
            let pod = secrets::read(&process.client, &process.namespace, name).await;
            inherited = Self::of(pod.map_err(|why| anyhow!(why))?);
        }
        let own_image = Some(inherited.image.as_str()).filter(|image| !image.is_empty());
        let image = image.or(own_image);
        inherited.image = image
            .context("the pod has no container called controller; pass --agent-image")?
            .into();
        Ok(inherited)
    }

    fn of(pod: Pod) -> Self {
        let spec = pod.spec.unwrap_or_default();
        let mut containers = spec.containers.into_iter();
        let own = containers
            .find(|container| container.name == "controller")
            .unwrap_or_default();
        let mut proxy_variables = own.env.unwrap_or_default();
        proxy_variables
            .retain(|variable| PROXY_VARIABLES.contains(&variable.name.to_uppercase().as_str()));
        let mut volumes = spec.volumes.into_iter().flatten();
        Self {
            image: own.image.unwrap_or_default(),
            pull_secrets: spec.image_pull_secrets.unwrap_or_default(),
            proxy_variables,
            authorities: volumes.find(|volume| volume.name == AUTHORITIES),
        }
    }

    /// Adds all but the image to the spec of an agent's pod. Trivy needs the proxy and the authorities
    /// to fetch its database.
    pub fn add_to(&self, spec: &mut Value) {
        for secret in &self.pull_secrets {
            let listed = spec["imagePullSecrets"].as_array();
            if !listed.is_some_and(|listed| listed.contains(&json!(secret))) {
                push(&mut spec["imagePullSecrets"], json!(secret));
            }
        }
        for variable in &self.proxy_variables {
            push(&mut spec["containers"][0]["env"], json!(variable));
        }
        if let Some(volume) = &self.authorities {
            push(&mut spec["volumes"], json!(volume));
            let agent = &mut spec["containers"][0];
            let mount = json!({"name": AUTHORITIES, "mountPath": "/authorities", "readOnly": true});
            push(&mut agent["volumeMounts"], mount);
            let directories =
                json!({"name": "SSL_CERT_DIR", "value": "/authorities:/etc/ssl/certs"});
            push(&mut agent["env"], directories);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_gets_the_way_out_and_nothing_else_of_the_controller() {
        let secret_proxy = json!({"name": "https_proxy", "valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}});
        let authorities = json!({"name": "authorities", "configMap": {"name": "ours"}});
        let controller = json!({"spec": {
            "imagePullSecrets": [{"name": "both"}, {"name": "own"}],
            "containers": [{"name": "controller", "env": [secret_proxy, {"name": "AWS_SECRET_ACCESS_KEY", "value": "key"}]}],
            "volumes": [{"name": "config", "emptyDir": {}}, authorities],
        }});
        let mut spec = json!({"imagePullSecrets": [{"name": "both"}], "containers": [{}]});
        Inherited::of(serde_json::from_value(controller).unwrap()).add_to(&mut spec);
        let expected = json!({
            "imagePullSecrets": [{"name": "both"}, {"name": "own"}],
            "containers": [{
                "env": [secret_proxy, {"name": "SSL_CERT_DIR", "value": "/authorities:/etc/ssl/certs"}],
                "volumeMounts": [{"name": "authorities", "mountPath": "/authorities", "readOnly": true}],
            }],
            "volumes": [authorities],
        });
        assert_eq!(spec, expected);
    }
}
