//! One Kubernetes object of a package, checked and stripped of what only a server sets.

use std::fmt;

use kuik_core::{
    bounded::Limit,
    names::{MAX_NAME_LEN, is_object_name},
};
use serde_json::Value;

use super::{
    hooks::{Hook, Occasion},
    marks::{self, Applying, is_marked},
};

/// The API server takes no larger request.
pub const MAX_OBJECT: Limit = Limit::mebibytes(3);
/// Each map or list takes hundreds of bytes while its object is applied. The largest definitions
/// have a few thousand.
const MAX_COLLECTIONS: usize = 25_000;

/// The metadata that an export from a cluster carries, and that no other cluster can use.
const SERVER_FIELDS: [&str; 9] = [
    "uid",
    "resourceVersion",
    "generation",
    "managedFields",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "selfLink",
    "ownerReferences",
];

const BAD_NAME: &str = "it has no metadata.name, or one that is not valid text for a name";
const BAD_NAMESPACE: &str = "its metadata.namespace is not a name";

pub struct Object {
    pub id: Id,
    pub version: String,
    /// The object is kept as text, which takes a tenth of the memory of a tree.
    pub json: Box<str>,
    /// Whether it may hold a `${name}` that is to be replaced.
    pub takes_values: bool,
    /// Whether it asks to be deleted and made anew when a change of it is refused.
    pub asks_for_force: bool,
    pub skips_dry_run: bool,
    pub hook: Option<Hook>,
    /// This is as it is written. A value may change it, so ask the release.
    pub(super) applying: Applying,
    /// The kind that it defines, if it is a CustomResourceDefinition.
    defined_kind: Option<String>,
}

/// What identifies an object. The version is not part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id {
    pub group: String,
    pub kind: String,
    /// In a package, this is as written. On a target, it is empty exactly for cluster-scoped
    /// objects.
    pub namespace: String,
    pub name: String,
}

/// The objects of one stage are applied together, after those of the stage before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Namespaces and CustomResourceDefinitions.
    Definitions,
    /// What pods and bindings refer to.
    Settings,
    Rest,
    /// What would intercept requests before its own server runs.
    Webhooks,
}

impl Id {
    pub fn stage(&self) -> Stage {
        match (self.group.as_str(), self.kind.as_str()) {
            ("", "Namespace") | ("apiextensions.k8s.io", "CustomResourceDefinition") => {
                Stage::Definitions
            }
            ("", "ServiceAccount" | "ConfigMap" | "Secret" | "LimitRange" | "ResourceQuota")
            | ("rbac.authorization.k8s.io", "Role" | "ClusterRole")
            | ("scheduling.k8s.io" | "storage.k8s.io" | "node.k8s.io", _) => Stage::Settings,
            ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => Stage::Webhooks,
            _ => Stage::Rest,
        }
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.group == group && self.kind == kind
    }

    /// Whether this object of a target is the one that a package calls `written`.
    pub fn is_written_as(&self, written: &Self) -> bool {
        written.is(&self.group, &self.kind)
            && written.name == self.name
            && (self.namespace.is_empty() || self.namespace == written.namespace_or_default())
    }

    pub fn is_namespace(&self) -> bool {
        self.is("", "Namespace")
    }

    /// The group that a CustomResourceDefinition is for, which its name ends with.
    pub fn defined_group(&self) -> Option<&str> {
        if !self.is("apiextensions.k8s.io", "CustomResourceDefinition") {
            return None;
        }
        self.name.split_once('.').map(|(_, group)| group)
    }

    /// Checks what becomes part of a URL or an inventory.
    pub fn check_names(&self) -> Result<(), &'static str> {
        if !is_path_segment(&self.name) {
            return Err(BAD_NAME);
        }
        if !self.namespace.is_empty() && !is_object_name(&self.namespace) {
            return Err(BAD_NAMESPACE);
        }
        Ok(())
    }

    /// The namespace that the object goes to, if its kind has namespaces.
    pub fn namespace_or_default(&self) -> &str {
        match self.namespace.as_str() {
            "" => "default",
            written => written,
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            namespace,
            name,
            ..
        } = self;
        if namespace.is_empty() {
            write!(f, "{kind} {name}")
        } else {
            write!(f, "{kind} {namespace}/{name}")
        }
    }
}

impl Object {
    /// No error quotes a value.
    pub fn new(mut value: Value) -> Result<Self, String> {
        let kind = value["kind"].as_str().unwrap_or_default();
        let api_version = value["apiVersion"].as_str().unwrap_or_default();
        if kind.is_empty() || api_version.is_empty() {
            return Err("it is not a Kubernetes object: it has no kind, or no apiVersion".into());
        }
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let is_group_valid = group.is_empty() || is_object_name(group);
        if !is_group_valid || !is_object_name(version) || !is_object_name(&kind.to_lowercase()) {
            return Err("its apiVersion or kind is malformed".into());
        }

        let metadata = &value["metadata"];
        let namespace = match &metadata["namespace"] {
            Value::Null => "",
            Value::String(text) => text,
            _ => return Err(BAD_NAMESPACE.into()),
        };
        if !matches!(metadata["annotations"], Value::Null | Value::Object(_)) {
            return Err("its metadata.annotations is not a map".into());
        }
        let id = Id {
            group: group.into(),
            kind: kind.into(),
            namespace: namespace.into(),
            name: metadata["name"].as_str().unwrap_or_default().into(),
        };
        // A name with a value in it is checked once that is known.
        if !id.name.contains("${") && !id.namespace.contains("${") {
            id.check_names()?;
        }

        let version = version.into();
        remove_server_fields(&mut value);
        let json = value.to_string();
        if json.len() as u64 > MAX_OBJECT.bytes() || count_collections(&value) > MAX_COLLECTIONS {
            return Err(format!(
                "it passes the limit of {MAX_OBJECT} for an object, or of {MAX_COLLECTIONS} maps \
                 and lists in it"
            ));
        }
        let defined_kind = id
            .defined_group()
            .and(value["spec"]["names"]["kind"].as_str());
        let hook = Hook::of(&value).map_err(|why| format!("{id}: {why}"))?;
        let is_job = id.is("batch", "Job");
        // A chart makes a password in a hook for the install, so that no upgrade changes it.
        let is_for_install_only = hook
            .as_ref()
            .is_some_and(|hook| hook.phase(Occasion::Upgrade).is_none());
        let applying = match marks::applying(&value) {
            Applying::Always if is_for_install_only && !is_job => Applying::Once,
            marked => marked,
        };
        Ok(Self {
            version,
            takes_values: json.contains("${") && !is_marked(&value, "substitute", "disabled"),
            asks_for_force: is_marked(&value, "force", "enabled") || (is_job && hook.is_some()),
            hook,
            applying,
            skips_dry_run: is_marked(&value, "dry-run", "disabled"),
            defined_kind: defined_kind.map(Into::into),
            id,
            json: json.into(),
        })
    }

    /// Whether this is a hook that runs anew for each revision.
    pub fn is_hook_job(&self) -> bool {
        self.hook.is_some() && self.id.is("batch", "Job")
    }

    /// Whether this is the definition of `other`'s kind.
    pub fn defines(&self, other: &Id) -> bool {
        self.defined_kind.as_ref() == Some(&other.kind)
            && self.id.defined_group() == Some(&other.group)
    }

    pub fn to_value(&self) -> Value {
        // The text was written from a value of bounded depth, so it parses.
        serde_json::from_str(&self.json).unwrap_or_default()
    }
}

fn count_collections(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(count_collections).sum::<usize>(),
        Value::Array(items) => 1 + items.iter().map(count_collections).sum::<usize>(),
        _ => 0,
    }
}

/// The loosest rule that Kubernetes has for a name. A Role may be called `system:reader`.
fn is_path_segment(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN
        && !matches!(name, "" | "." | "..")
        && !name.contains(|c: char| c.is_control() || c == '/' || c == '%')
}

fn remove_server_fields(object: &mut Value) {
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|key, _| !SERVER_FIELDS.contains(&key.as_str()));
    }
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
}
