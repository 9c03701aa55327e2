//! A custom resource of any kind, as the API server has sent it.
//!
//! Its body stays text until it is looked at. So one that nests too deep to be parsed fails alone,
//! and not with the whole list that it is in.

use std::{borrow::Cow, collections::BTreeMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::{
    Resource,
    api::ApiResource,
    core::{DynamicResourceScope, ObjectMeta},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::Rules;
use crate::workloads::Template;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub(super) struct Object {
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

#[derive(Deserialize)]
struct Head {
    metadata: Metadata,
}

/// This leaves out `managedFields`, which nest as deep as the body does.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    owner_references: Option<Vec<OwnerReference>>,
    deletion_timestamp: Option<Time>,
}

impl TryFrom<Box<RawValue>> for Object {
    type Error = serde_json::Error;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        let Head { metadata } = serde_json::from_str(json.get())?;
        let metadata = ObjectMeta {
            name: metadata.name,
            namespace: metadata.namespace,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            labels: metadata.labels,
            owner_references: metadata.owner_references,
            deletion_timestamp: metadata.deletion_timestamp,
            ..ObjectMeta::default()
        };
        Ok(Self { metadata, json })
    }
}

impl Object {
    /// A template for each pod that it describes. The error says why it cannot be read.
    pub fn templates(&self, rules: &Rules, kind: &ApiResource) -> Result<Vec<Template>, String> {
        let Ok(value) = serde_json::from_str::<Value>(self.json.get()) else {
            return Err("it nests deeper than the limit of 128".into());
        };
        let template = |pod| Template {
            kind: kind.kind.clone().into(),
            metadata: self.metadata.clone(),
            pod,
            is_suspended: false,
        };
        Ok(rules.pods_in(&value).into_iter().map(template).collect())
    }
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.kind)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.group)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.version)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
