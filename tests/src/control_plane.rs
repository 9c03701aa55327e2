//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler, all on 127.0.0.1.

use std::{process::Command, sync::Arc};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    api::Api,
    eventually,
    pki::Authority,
    sandbox::{Process, Sandbox},
};

/// Nothing here evicts pods from a node that sends no heartbeat.
const CONTROLLERS: &str =
    "deployment,replicaset,statefulset,daemonset,job,cronjob,garbagecollector,namespace,serviceaccount";

/// A running control plane.
pub struct ControlPlane {
    /// The administrator's access.
    pub api: Api,
    /// The API server's URL.
    pub server: String,
    /// The authority of its certificate, as PEM.
    pub authority: String,
    /// The administrator's token.
    pub token: String,
    command: Command,
    apiserver: Option<Process>,
    others: Vec<Process>,
}

impl ControlPlane {
    /// Starts etcd and the API server alone.
    pub async fn api_only(sandbox: &Arc<Sandbox>) -> Result<Self> {
        let url = |scheme| anyhow::Ok(format!("{scheme}://127.0.0.1:{}", sandbox.port()?));
        let (clients, peers, server) = (url("http")?, url("http")?, url("https")?);
        let mut etcd = sandbox.command("etcd")?;
        etcd.arg("--data-dir").arg(sandbox.path("etcd")).args([
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
        ]);
        let etcd = sandbox
            .spawn("etcd", etcd.args(["--unsafe-no-fsync", "--heartbeat-interval=10", "--election-timeout=100"]))?;

        let authority = Authority::new()?;
        let serving = authority.issue(&["localhost"])?;
        // A fresh key is the source of randomness at hand that is fit for a secret.
        let token = kuik_core::Digest::of(&serving.key).hex().to_owned();
        let signing_key = rcgen::KeyPair::generate()?;
        let mut command = sandbox.command("kube-apiserver")?;
        command.args([
            format!("--etcd-servers={clients}"),
            format!("--secure-port={}", server.rsplit(':').next().unwrap_or_default()),
            format!("--tls-cert-file={}", sandbox.write("apiserver.crt", serving.certificate)?),
            format!("--tls-private-key-file={}", sandbox.write("apiserver.key", serving.key)?),
            format!(
                "--token-auth-file={}",
                sandbox.write("tokens.csv", format!("{token},admin,admin,system:masters\n"))?
            ),
            format!("--service-account-key-file={}", sandbox.write("accounts.pub", signing_key.public_key_pem())?),
            format!(
                "--service-account-signing-key-file={}",
                sandbox.write("accounts.key", signing_key.serialize_pem())?
            ),
            format!("--service-account-issuer={server}"),
        ]);
        command.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--profiling=false",
        ]);
        let authority = authority.pem();
        let kubeconfig = sandbox.write("kubeconfig", kubeconfig(&server, &authority, &token, "default").to_string())?;
        let api = Api::connect(sandbox, kubeconfig).await?;
        let mut plane = Self { api, server, authority, token, command, apiserver: None, others: vec![etcd] };
        plane.resume().await?;
        Ok(plane)
    }

    /// Starts the controller manager and the scheduler too.
    pub async fn start(sandbox: &Arc<Sandbox>) -> Result<Self> {
        let mut plane = Self::api_only(sandbox).await?;
        let controllers = format!("--controllers={CONTROLLERS}");
        for (name, own) in [("kube-controller-manager", &[&*controllers][..]), ("kube-scheduler", &[])] {
            let mut command = sandbox.command(name)?;
            command.args(["--leader-elect=false", "--secure-port=0", "--kubeconfig", &plane.api.kubeconfig]).args(own);
            plane.others.push(sandbox.spawn(name, command.args(["--kube-api-qps=200", "--kube-api-burst=200"]))?);
        }
        plane.api.until("ServiceAccount", "default", |_| true).await?;
        Ok(plane)
    }

    /// Kills the API server. Its data stays.
    pub fn stop(&mut self) {
        self.apiserver = None;
    }

    /// Starts the API server on its address.
    pub async fn resume(&mut self) -> Result<()> {
        let apiserver = self.apiserver.insert(self.api.sandbox.spawn("kube-apiserver", &mut self.command)?);
        let ready = async || Ok(self.api.client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?);
        apiserver
            .unless_it_ends(crate::eventually_within(std::time::Duration::from_secs(120), "the API server", ready))
            .await?;
        eventually("the default namespace", async || self.api.get("Namespace", "default").await).await.map(drop)
    }

    /// A kubeconfig with the given token.
    pub fn kubeconfig(&self, token: &str, namespace: &str) -> Value {
        kubeconfig(&self.server, &self.authority, token, namespace)
    }

    /// Writes a kubeconfig that acts as a ServiceAccount, and gives its path.
    pub async fn kubeconfig_of(&self, namespace: &str, account: &str) -> Result<String> {
        let token = self.api.token(&format!("{namespace}/{account}"), json!({})).await?;
        self.api.sandbox.write("kubeconfig", self.kubeconfig(&token, namespace).to_string())
    }
}

fn kubeconfig(server: &str, authority: &str, token: &str, namespace: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "clusters": [{"name": "local", "cluster": {"server": server, "certificate-authority-data": BASE64_STANDARD.encode(authority)}}],
        "users": [{"name": "local", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local", "namespace": namespace}}],
    })
}
