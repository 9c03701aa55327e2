//! `kuik.dev/v1alpha1` ImageWithdrawal: content that no controller may keep, serve or choose.

use std::collections::BTreeSet;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::ValidationRule;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Definition, column::Column, conditions_schema, definition_of, root_field, root_schema,
};
use crate::{Digest, ImageRef, conditions::Condition};

/// The reason of each condition that tells of a withdrawn image.
pub const WITHDRAWN: &str = "Withdrawn";
/// The condition that is true while a pod runs the content.
pub const IN_USE: &str = "InUse";
/// The image cache's condition, which is true once its store does not have the content.
pub const REMOVED_FROM_CACHE: &str = "RemovedFromCache";
/// The image failover's, which is true once the copies that it made are deleted.
pub const REMOVED_FROM_MIRRORS: &str = "RemovedFromMirrors";
/// The node eraser's, which is true once its agents have found the content on no node.
pub const REMOVED_FROM_NODES: &str = "RemovedFromNodes";

const MAX_LISTED: usize = 50;
const IMAGE_PATTERN: &str =
    r"^([a-zA-Z0-9\[][\]a-zA-Z0-9._:/-]*@)?sha(256:[0-9a-f]{64}|512:[0-9a-f]{128})$";

/// Its definition. The API server refuses an image without a digest, since five controllers would
/// each take a tag for what it is at another time.
pub fn definition() -> Definition {
    let mut definition = definition_of::<ImageWithdrawal>(vec![
        Column::new("Image", "string", ".spec.image"),
        Column::new("Pods", "integer", ".status.pods.count"),
        Column::new("Nodes", "integer", ".status.nodes.count"),
        Column::new("Mirrors", "integer", ".status.mirrors.count"),
        Column::age(),
        Column::new("Reason", "string", ".spec.reason"),
    ]);
    if let Some(root) = root_schema(&mut definition) {
        root.x_kubernetes_validations = Some(vec![rule("has(self.spec)", "spec is required")]);
    }
    if let Some(spec) = root_field(&mut definition, "spec") {
        spec.x_kubernetes_validations = Some(vec![
            rule(
                &format!("self.image.matches(r'{IMAGE_PATTERN}')"),
                "image must be a digest, or a name that ends in @ and a digest; kubectl kuik withdraw \
                 IMAGE --reason TEXT --dry-run -o yaml resolves a tag",
            ),
            rule(
                "self.image == oldSelf.image",
                "image cannot be changed; create another withdrawal",
            ),
        ]);
    }
    definition
}

fn rule(expression: &str, message: &str) -> ValidationRule {
    ValidationRule {
        rule: expression.into(),
        message: Some(message.into()),
        ..ValidationRule::default()
    }
}

/// What is withdrawn, and why.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kuik.dev",
    version = "v1alpha1",
    kind = "ImageWithdrawal",
    doc = "Content that kuik does not keep, serve or choose, under any name. Deleting this lifts it.",
    status = "ImageWithdrawalStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct ImageWithdrawalSpec {
    /// A digest, alone or after a name, as in `nginx:1.27@sha256:…`. The digest is withdrawn under
    /// every name.
    #[schemars(length(max = 600))]
    pub image: String,
    /// Why. It is quoted wherever the image is refused, also to the pods that want it.
    #[schemars(length(min = 1, max = 500))]
    pub reason: String,
}

impl ImageWithdrawalSpec {
    /// The digest that is withdrawn. The API server admits no object without one.
    pub fn digest(&self) -> Option<Digest> {
        self.image.rsplit('@').next()?.parse().ok()
    }

    /// The name that the digest was found under, if one is given.
    pub fn name(&self) -> Option<ImageRef> {
        self.image.parse().ok().filter(|_| self.image.contains('@'))
    }
}

/// Where the content still is. Each controller that is installed writes its own part.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageWithdrawalStatus {
    /// The manifests of its platforms, if it is an index that the image cache had. They are
    /// withdrawn with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<String>,
    /// The pods that run it.
    pub pods: Option<Listed>,
    /// The nodes that run it, or list it among their images. A kubelet lists only its 50 largest.
    pub nodes: Option<Listed>,
    /// The image failover's copies of it.
    pub mirrors: Option<Listed>,
    /// InUse, and one for each controller that removes it: RemovedFromCache, RemovedFromMirrors and
    /// RemovedFromNodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// A count, and the start of the list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Listed {
    /// How many there are.
    pub count: usize,
    /// The first 50, by name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
}

impl From<&BTreeSet<String>> for Listed {
    fn from(names: &BTreeSet<String>) -> Self {
        Self {
            count: names.len(),
            names: names.iter().take(MAX_LISTED).cloned().collect(),
        }
    }
}
