//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler, all on 127.0.0.1.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    api::Api,
    eventually,
    pki::Authority,
    sandbox::{Process, Sandbox, Signal},
};

/// Nothing here evicts pods from a node that sends no heartbeat.
const CONTROLLERS: &str = "deployment,replicaset,statefulset,daemonset,job,cronjob,\
                           garbagecollector,namespace,serviceaccount,clusterrole-aggregation";

/// A running control plane.
pub struct ControlPlane {
    /// The administrator's access.
    pub api: Api,
    /// The API server's URL.
    pub server: String,
    /// The authority of its certificate, as PEM.
    pub authority: String,
    /// That certificate itself.
    pub certificate: String,
    /// The administrator's token.
    pub token: String,
    command: Command,
    apiserver: Option<Process>,
    etcd: Etcd,
    others: Vec<Process>,
}

struct Etcd {
    command: Command,
    directory: PathBuf,
    process: Option<Process>,
}

/// What a control plane must know to serve real kubelets.
pub struct RealNodes<'a> {
    /// Their names. Each gets a token.
    pub names: &'a [&'a str],
    /// The address at which they reach the API server.
    pub advertised_address: &'a str,
    /// A Unix socket with an HTTP CONNECT proxy, through which the API server reaches the cluster's
    /// addresses.
    pub egress_socket: &'a Path,
}

impl RealNodes<'_> {
    fn apiserver_flags(&self, sandbox: &Sandbox) -> Result<Vec<String>> {
        let transport = json!({"uds": {"udsName": self.egress_socket}});
        let connection = json!({"proxyProtocol": "HTTPConnect", "transport": transport});
        let egress = json!({
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        });
        Ok(vec![
            format!("--advertise-address={}", self.advertised_address),
            format!(
                "--egress-selector-config-file={}",
                sandbox.write("egress.json", egress.to_string())?
            ),
            "--authorization-mode=Node,RBAC".into(),
            "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement"
                .into(),
            "--kubelet-preferred-address-types=InternalIP".into(),
            "--allow-privileged".into(),
        ])
    }
}

fn node_token(admin_token: &str, node: &str) -> String {
    kuik_core::Digest::of(format!("{admin_token} {node}"))
        .hex()
        .into()
}

impl ControlPlane {
    /// Starts etcd and the API server alone.
    pub async fn api_only(sandbox: &Arc<Sandbox>) -> Result<Self> {
        Self::launch(sandbox, None).await
    }

    async fn launch(sandbox: &Arc<Sandbox>, real_nodes: Option<&RealNodes<'_>>) -> Result<Self> {
        let clients = format!("http://{}", sandbox.address()?);
        let peers = format!("http://{}", sandbox.address()?);
        let server_port = sandbox.port()?;
        let server = format!("https://127.0.0.1:{server_port}");
        let mut etcd = sandbox.command("etcd")?;
        let etcd_directory = sandbox.path("etcd");
        etcd.arg("--data-dir").arg(&etcd_directory).args([
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
        ]);
        let etcd_process = sandbox.spawn(
            "etcd",
            etcd.args([
                "--unsafe-no-fsync",
                "--heartbeat-interval=50",
                "--election-timeout=250",
            ]),
        )?;

        let authority = Authority::new()?;
        let mut names = vec!["localhost"];
        if let Some(nodes) = real_nodes {
            names.extend([nodes.advertised_address, "10.96.0.1"]);
        }
        let serving = authority.issue(&names)?;
        // A fresh key is the source of randomness at hand that is fit for a secret.
        let token = kuik_core::Digest::of(&serving.key).hex().to_owned();
        let mut tokens = format!("{token},admin,admin,system:masters\n");
        for node in real_nodes.iter().flat_map(|nodes| nodes.names) {
            tokens += &format!(
                "{},system:node:{node},{node},system:nodes\n",
                node_token(&token, node)
            );
        }
        let signing_key = rcgen::KeyPair::generate()?;
        let mut command = sandbox.command("kube-apiserver")?;
        // Every test starts an API server, and collecting garbage is a large part of that work.
        command.env("GOGC", "400");
        command.args([
            format!("--etcd-servers={clients}"),
            format!("--secure-port={server_port}"),
            format!(
                "--tls-cert-file={}",
                sandbox.write("apiserver.crt", &serving.certificate)?
            ),
            format!(
                "--tls-private-key-file={}",
                sandbox.write("apiserver.key", serving.key)?
            ),
            format!("--token-auth-file={}", sandbox.write("tokens.csv", tokens)?),
            format!(
                "--service-account-key-file={}",
                sandbox.write("accounts.pub", signing_key.public_key_pem())?
            ),
            format!(
                "--service-account-signing-key-file={}",
                sandbox.write("accounts.key", signing_key.serialize_pem())?
            ),
            format!("--service-account-issuer={server}"),
        ]);
        command.args([
            "--bind-address=127.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--profiling=false",
            "--feature-gates=ImageVolume=true",
        ]);
        match real_nodes {
            // Webhooks are then called through the egress socket, and the network namespace keeps
            // everything in.
            Some(nodes) => command
                .args(nodes.apiserver_flags(sandbox)?)
                .env("NO_PROXY", "*"),
            None => command.args([
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--authorization-mode=RBAC",
                "--enable-priority-and-fairness=false",
            ]),
        };
        let authority = authority.pem();
        let kubeconfig = sandbox.write(
            "kubeconfig",
            kubeconfig(&server, &authority, &token, "default").to_string(),
        )?;
        let api = Api::connect(sandbox, kubeconfig).await?;
        let mut plane = Self {
            api,
            server,
            authority,
            certificate: serving.certificate,
            token,
            command,
            apiserver: None,
            etcd: Etcd {
                command: etcd,
                directory: etcd_directory,
                process: Some(etcd_process),
            },
            others: Vec::new(),
        };
        plane.resume().await?;
        Ok(plane)
    }

    /// Starts the controller manager and the scheduler too.
    pub async fn start(sandbox: &Arc<Sandbox>) -> Result<Self> {
        Self::api_only(sandbox)
            .await?
            .with_managers(&[format!("--controllers={CONTROLLERS}")])
            .await
    }

    /// Starts a whole control plane, with every controller, for real kubelets to join.
    pub async fn for_real_nodes(sandbox: &Arc<Sandbox>, nodes: &RealNodes<'_>) -> Result<Self> {
        let plane = Self::launch(sandbox, Some(nodes)).await?;
        let authority = format!(
            "--root-ca-file={}",
            sandbox.write("authority.crt", &plane.authority)?
        );
        // An emulated node that is busy can miss its heartbeats for a minute.
        plane
            .with_managers(&[authority, "--node-monitor-grace-period=180s".into()])
            .await
    }

    async fn with_managers(mut self, manager_flags: &[String]) -> Result<Self> {
        let sandbox = self.api.sandbox.clone();
        for (name, own) in [
            ("kube-controller-manager", manager_flags),
            ("kube-scheduler", &[]),
        ] {
            let mut command = sandbox.command(name)?;
            command
                .args([
                    "--leader-elect=false",
                    "--secure-port=0",
                    "--kubeconfig",
                    &self.api.kubeconfig,
                ])
                .args(own);
            self.others.push(sandbox.spawn(
                name,
                command.args(["--kube-api-qps=200", "--kube-api-burst=200"]),
            )?);
        }
        self.api
            .until("ServiceAccount", "default", |_| true)
            .await?;
        Ok(self)
    }

    /// The token of one of the [`RealNodes`].
    pub fn node_token(&self, node: &str) -> String {
        node_token(&self.token, node)
    }

    /// Kills the API server. Its data stays.
    pub fn stop(&mut self) {
        self.apiserver = None;
    }

    /// Has the API server take connections and answer nothing, until it is stopped.
    pub fn hang(&self) -> Result<()> {
        self.apiserver
            .as_ref()
            .context("it is not running")?
            .signal(Signal::STOP)
    }

    /// Copies etcd's data as it is now, and gives the directory of the copy.
    pub async fn back_up(&mut self) -> Result<PathBuf> {
        let backup = self.api.sandbox.path("etcd-backup");
        self.copy_while_stopped(&self.etcd.directory.clone(), &backup)
            .await?;
        Ok(backup)
    }

    /// Puts such a copy back.
    pub async fn restore(&mut self, backup: &Path) -> Result<()> {
        self.copy_while_stopped(backup, &self.etcd.directory.clone())
            .await
    }

    async fn copy_while_stopped(&mut self, from: &Path, to: &Path) -> Result<()> {
        self.stop();
        self.etcd.process = None;
        if to.exists() {
            std::fs::remove_dir_all(to)?;
        }
        let copied = Command::new("cp").arg("-a").args([from, to]).status()?;
        ensure!(copied.success(), "cannot copy etcd's data");
        self.etcd.process = Some(self.api.sandbox.spawn("etcd", &mut self.etcd.command)?);
        self.resume().await
    }

    /// Starts the API server on its address.
    pub async fn resume(&mut self) -> Result<()> {
        let apiserver = self.apiserver.insert(
            self.api
                .sandbox
                .spawn("kube-apiserver", &mut self.command)?,
        );
        let ready = async || {
            Ok(self
                .api
                .client
                .request_text(http::Request::get("/readyz").body(Vec::new())?)
                .await?)
        };
        apiserver
            .unless_it_ends(crate::eventually_within(
                std::time::Duration::from_secs(120),
                "the API server",
                ready,
            ))
            .await?;
        eventually("the default namespace", async || {
            self.api.get("Namespace", "default").await
        })
        .await
        .map(drop)
    }

    /// Starts the API server again, with one more flag.
    pub async fn restart_with(&mut self, flag: &str) -> Result<()> {
        self.stop();
        self.command.arg(flag);
        self.resume().await
    }

    /// A kubeconfig with the given token.
    pub fn kubeconfig(&self, token: &str, namespace: &str) -> Value {
        kubeconfig(&self.server, &self.authority, token, namespace)
    }

    /// Writes a kubeconfig that acts as a ServiceAccount, and gives its path.
    pub async fn kubeconfig_of(&self, namespace: &str, account: &str) -> Result<String> {
        let token = self
            .api
            .token(&format!("{namespace}/{account}"), json!({}))
            .await?;
        self.api
            .sandbox
            .write("kubeconfig", self.kubeconfig(&token, namespace).to_string())
    }
}

fn kubeconfig(server: &str, authority: &str, token: &str, namespace: &str) -> Value {
    let authority = BASE64_STANDARD.encode(authority);
    let cluster = json!({"server": server, "certificate-authority-data": authority});
    let context = json!({"cluster": "local", "user": "local", "namespace": namespace});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "local", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": context}],
    })
}
