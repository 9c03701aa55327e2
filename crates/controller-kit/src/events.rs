//! Kubernetes events. They mark changes, so a failure to write one is logged and fails no pass.
//!
//! kube's `Recorder` folds the events of one reason for six minutes and keeps only the first message,
//! so it would hide a second switch or another cause. Nor can it write the annotations that Flux's
//! users expect.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{self as core, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{Api, api::PostParams};
use kuik_core::{names, text::shorten};

use crate::{Process, describe};

/// Something that happened to an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Whether someone should look.
    pub warning: bool,
    /// One word, such as `Cached`.
    pub reason: &'static str,
    /// A sentence.
    pub message: String,
}

impl Event {
    /// Things go as they should.
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            warning: false,
            reason,
            message: message.into(),
        }
    }

    /// Someone should look.
    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            warning: true,
            reason,
            message: message.into(),
        }
    }

    /// Logs the event and records it on `object`.
    pub async fn publish(&self, process: &Process, object: &ObjectReference) {
        self.publish_annotated(process, object, BTreeMap::new())
            .await;
    }

    /// Like [`Self::publish`], on the process's namespace. This is for what concerns no one object.
    pub async fn publish_on_namespace(&self, process: &Process) {
        self.publish_on_namespace_named(process, &process.namespace)
            .await;
    }

    /// Like [`Self::publish`], on any namespace.
    pub async fn publish_on_namespace_named(&self, process: &Process, name: &str) {
        let namespace = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Namespace".into()),
            name: Some(name.into()),
            ..Default::default()
        };
        self.publish(process, &namespace).await;
    }

    /// Like [`Self::publish`], and the recorded event has these annotations.
    pub async fn publish_annotated(
        &self,
        process: &Process,
        object: &ObjectReference,
        annotations: BTreeMap<String, String>,
    ) {
        if self.warning {
            tracing::warn!(reason = self.reason, "{}", self.message);
        } else {
            tracing::info!(reason = self.reason, "{}", self.message);
        }
        let now = Timestamp::now();
        let unique = format!("{now}{}", fastrand::u64(..));
        let name = names::with_hash(
            object.name.as_deref().unwrap_or(process.name),
            &unique,
            names::MAX_NAME_LEN,
        );
        let event = core::Event {
            metadata: ObjectMeta {
                name: Some(name),
                annotations: Some(annotations),
                ..Default::default()
            },
            involved_object: object.clone(),
            type_: Some(if self.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.into()),
            message: Some(shorten(&self.message, 1024).into()),
            source: Some(EventSource {
                component: Some(process.name.into()),
                host: None,
            }),
            reporting_component: Some(process.name.into()),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..Default::default()
        };
        let api = Api::namespaced(
            process.client.clone(),
            object.namespace.as_deref().unwrap_or("default"),
        );
        if let Err(error) = api.create(&PostParams::default(), &event).await {
            tracing::warn!(
                "the event {} was not recorded: {}",
                self.reason,
                describe(&error)
            );
        }
    }
}
