//! A job's PodTemplate, which holds its task.
//!
//! For a job of our own, it is made when the job starts, so a later edit cannot
//! change what the remaining nodes do. Anyone else who creates a job brings a PodTemplate of the
//! same name.

use anyhow::ensure;
use cache_client::route::Settings;
use controller_kit::{Gate, Process, describe, has_code, watch::Cache};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, core::v1::PodTemplate,
};
use kube::{Api, Resource, ResourceExt, api::PostParams};
use kuik_core::{
    api::eraser::{ImageJob, ImageList},
    rewrite::DEFAULT_PROXY_PORT,
    transfer::CACHE_NAME,
};
use serde_json::{Map, Value, json};
use withdrawals::Withdrawals;

use super::{
    cause,
    config::{Component, Config, Manager},
    inherited::Inherited,
    last_copy::LastCopies,
    pod::{SCANNER_INIT, push},
    quantity::Quantity,
    results,
};
use crate::task::{ScannerConfig, Task};

/// The task reaches the agent in one environment variable, which Linux limits to 128 KiB.
const MAX_TASK_BYTES: usize = 120 << 10;

/// What the agents' pods have whatever the configuration says, or unless it says otherwise.
pub struct Agents {
    pub inherited: Inherited,
    pub trivy_image: String,
    pub se_linux_type: Option<String>,
}

pub struct Templates {
    pub process: Process,
    pub agents: Agents,
    pub lists: Cache<ImageList>,
    pub withdrawals: Withdrawals,
    pub last_copies: LastCopies,
    /// This is closed while a job waits for a permission, without which it might remove too much.
    pub gate: Gate,
}

pub enum Template {
    /// The field `template` of the PodTemplate.
    Found(Value),
    /// There is none that can be used, for this reason.
    Missing(String),
}

impl Templates {
    pub async fn of(&self, job: &ImageJob, config: &Config) -> anyhow::Result<Template> {
        let name = job.name_any();
        let api =
            Api::<PodTemplate>::namespaced(self.process.client.clone(), &self.process.namespace);
        if let Some(found) = api.get_opt(&name).await? {
            ensure!(
                !is_of_another_job(&found, job),
                "the PodTemplate of an earlier job of this name is still there"
            );
            return Ok(match found.template {
                Some(template) if template.spec.is_some() => Template::Found(json!(template)),
                _ => Template::Missing(format!("PodTemplate {name} has no spec")),
            });
        }

        let task = if results::has_started(job) {
            None
        } else {
            let task = Box::pin(self.task(job, config)).await;
            match &task {
                Err(error) if has_code(error, 403) => {
                    self.gate
                        .close(format!("no permission: {}", describe(error)));
                }
                _ => self.gate.open(),
            }
            task?
        };
        let Some(task) = task else {
            let namespace = &self.process.namespace;
            return Ok(Template::Missing(format!(
                "PodTemplate {namespace}/{name} does not exist"
            )));
        };
        let object = json!({
            "metadata": {"name": name, "ownerReferences": [job.owner_ref(&())]},
            "template": build(job, &task, config, &self.agents),
        });
        match api
            .create(&PostParams::default(), &serde_json::from_value(object)?)
            .await
        {
            Ok(created) => Ok(Template::Found(json!(created.template))),
            Err(error) if has_code(&error, 422) => Ok(Template::Missing(describe(&error))),
            Err(error) => Err(error.into()),
        }
    }

    /// What the job is to do, unless someone else has created it.
    async fn task(&self, job: &ImageJob, config: &Config) -> kube::Result<Option<Task>> {
        let manager = &config.manager;
        let mut task = Task {
            dry_run: manager.dry_run,
            keep_newest: manager.keep_newest,
            ..Task::default()
        };
        if let Some(mut digests) = cause::withdrawn_digests(job) {
            digests.retain(|digest| self.withdrawals.of_digest(digest).is_some());
            task.images = digests.iter().map(ToString::to_string).collect();
            task.withdrawn = true;
            return Ok(Some(task));
        }
        let mut keep_last_copy = manager.keep_last_copy;
        if cause::is_scheduled(job) {
            task.images = vec!["*".into()];
            task.dry_run |= config.fingerprint.is_none();
            if config.components.scanner.is_enabled() {
                task.scanner = Some(config.scanner.clone());
            }
        } else if cause::generation(job).is_some()
            && let Some(list) = cause::list_of(&self.lists, job)
        {
            task.images = list.spec.images.clone();
            task.dry_run |= list.spec.dry_run;
            task.keep_newest = list.spec.keep_newest.unwrap_or(task.keep_newest);
            keep_last_copy = list.spec.keep_last_copy.unwrap_or(keep_last_copy);
        } else {
            return Ok(None);
        }

        task.proxy_port = self.unusual_proxy_port().await?;
        if keep_last_copy {
            let room = MAX_TASK_BYTES.saturating_sub(json!(task).to_string().len());
            task.last_copies = self.last_copies.find(&task.images, room).await?;
        }
        Ok(Some(task))
    }

    /// The port that the image cache has published, if it is installed and has an unusual one.
    async fn unusual_proxy_port(&self) -> kube::Result<Option<u16>> {
        let api = Api::<MutatingWebhookConfiguration>::all(self.process.client.clone());
        let configuration = api.get_opt(CACHE_NAME).await?;
        let published = configuration.as_ref().and_then(Settings::published_on);
        let port = published.map(|settings| settings.proxy_port);
        Ok(port.filter(|port| *port != DEFAULT_PROXY_PORT))
    }
}

fn is_of_another_job(template: &PodTemplate, job: &ImageJob) -> bool {
    let mut owners = template.owner_references().iter();
    owners.any(|owner| owner.kind == "ImageJob" && Some(&owner.uid) != job.metadata.uid.as_ref())
}

fn build(job: &ImageJob, task: &Task, config: &Config, agents: &Agents) -> Value {
    let manager = &config.manager;
    let pull_secrets: Vec<_> = manager
        .pull_secrets
        .iter()
        .map(|name| json!({"name": name}))
        .collect();
    // The kubelet would expand `$(NAME)` in a variable's value.
    let escaped_task = json!(task).to_string().replace('$', "$$");
    let mut spec = json!({
        "serviceAccountName": "kuik-node-eraser-agent",
        "enableServiceLinks": false,
        "priorityClassName": manager.priority_class_name,
        "imagePullSecrets": pull_secrets,
        "containers": [{
            "name": "agent",
            "image": agents.inherited.image,
            "args": ["agent"],
            "env": [{"name": "KUIK_TASK", "value": escaped_task}],
            "resources": resources(job, task, config),
            "securityContext": security_context(manager, agents),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }],
    });
    if let Some(scanner) = &task.scanner {
        let image = config.components.scanner.image();
        add_scanner(
            &mut spec,
            scanner,
            image.as_ref().unwrap_or(&agents.trivy_image),
            manager,
        );
    }
    agents.inherited.add_to(&mut spec);
    json!({"metadata": {"labels": manager.additional_pod_labels}, "spec": spec})
}

/// The runtime's socket belongs to root. No capability is needed beside that.
fn security_context(manager: &Manager, agents: &Agents) -> Value {
    let se_linux_options = match (&manager.se_linux_options, &agents.se_linux_type) {
        (None, Some(kind)) => json!({"type": kind}),
        (configured, _) => json!(configured),
    };
    json!({
        "runAsUser": 0,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
        "seLinuxOptions": se_linux_options,
    })
}

/// Has an init container copy Trivy to where the agent can run it.
fn add_scanner(spec: &mut Value, scanner: &ScannerConfig, image: &str, manager: &Manager) {
    let scratch = json!({"sizeLimit": manager.scratch_size_limit.text()});
    for (name, path) in [
        ("tools", "/tools"),
        ("cache", &scanner.cache_dir),
        ("scratch", "/tmp"),
    ] {
        push(
            &mut spec["volumes"],
            json!({"name": name, "emptyDir": scratch}),
        );
        push(
            &mut spec["containers"][0]["volumeMounts"],
            json!({"name": name, "mountPath": path}),
        );
    }
    push(
        &mut spec["containers"][0]["env"],
        json!({"name": "KUIK_TRIVY", "value": "/tools/trivy"}),
    );
    spec["initContainers"] = json!([{
        "name": SCANNER_INIT,
        "image": image,
        "command": ["cp", "/usr/local/bin/trivy", "/tools/trivy"],
        "volumeMounts": [{"name": "tools", "mountPath": "/tools"}],
        "securityContext": spec["containers"][0]["securityContext"],
    }]);
}

/// The resources of one of Eraser's containers. A limit of zero is none.
#[derive(Clone, Copy)]
struct Needs {
    memory_request: Quantity,
    cpu_request: Quantity,
    memory_limit: Quantity,
    cpu_limit: Quantity,
}

impl Needs {
    const REMOVER: Self = Self {
        memory_request: Quantity::mebi(25),
        cpu_request: Quantity::ZERO,
        memory_limit: Quantity::mebi(64),
        cpu_limit: Quantity::ZERO,
    };
    const COLLECTOR: Self = Self {
        memory_request: Quantity::mebi(25),
        cpu_request: Quantity::milli(7),
        memory_limit: Quantity::mebi(500),
        cpu_limit: Quantity::ZERO,
    };
    const SCANNER: Self = Self {
        memory_request: Quantity::mebi(500),
        cpu_request: Quantity::ONE,
        memory_limit: Quantity::mebi(2048),
        cpu_limit: Quantity::ZERO,
    };

    fn overridden_by(self, component: &Component) -> Self {
        Self {
            memory_request: component.request.mem.unwrap_or(self.memory_request),
            cpu_request: component.request.cpu.unwrap_or(self.cpu_request),
            memory_limit: component.limit.mem.unwrap_or(self.memory_limit),
            cpu_limit: component.limit.cpu.unwrap_or(self.cpu_limit),
        }
    }

    fn enough_for_both(self, other: Self) -> Self {
        let higher_limit = |a: Quantity, b: Quantity| {
            if a == Quantity::ZERO || b == Quantity::ZERO {
                Quantity::ZERO
            } else {
                a.max(b)
            }
        };
        Self {
            memory_request: self.memory_request.max(other.memory_request),
            cpu_request: self.cpu_request.max(other.cpu_request),
            memory_limit: higher_limit(self.memory_limit, other.memory_limit),
            cpu_limit: higher_limit(self.cpu_limit, other.cpu_limit),
        }
    }
}

/// One process does the work of Eraser's containers in turn, so it gets the most that any of them
/// had.
fn resources(job: &ImageJob, task: &Task, config: &Config) -> Value {
    let components = &config.components;
    let mut needs = Needs::REMOVER.overridden_by(&components.remover);
    if cause::is_scheduled(job) {
        needs = needs.enough_for_both(Needs::COLLECTOR.overridden_by(&components.collector));
    }
    if task.scanner.is_some() {
        needs = needs.enough_for_both(Needs::SCANNER.overridden_by(&components.scanner));
    }
    json!({
        "requests": resource_list(needs.memory_request, needs.cpu_request),
        "limits": resource_list(needs.memory_limit, needs.cpu_limit),
    })
}

fn resource_list(memory: Quantity, cpu: Quantity) -> Map<String, Value> {
    let mut list = Map::new();
    for (name, amount) in [("memory", memory), ("cpu", cpu)] {
        if let Some(text) = amount.text() {
            list.insert(name.into(), text.into());
        }
    }
    list
}
