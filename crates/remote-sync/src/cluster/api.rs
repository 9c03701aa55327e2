//! Requests to a target's API server, for objects of any kind.

use std::{collections::HashMap, sync::Arc};

use controller_kit::{has_code, if_found};
use http::{Method, header::CONTENT_TYPE};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResource, APIResourceList};
use kuik_core::names::is_object_name;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::package::Id;

const CORE_API: &str = "/api/v1";

/// A target's API server, with what has been discovered of its kinds.
pub struct Cluster {
    /// Passes that run at the same time share it, with its connections.
    client: Arc<kube::Client>,
    /// The kinds under each API path. Only the groups that are needed are asked for, so a broken
    /// one elsewhere does no harm.
    kinds: HashMap<String, Vec<APIResource>>,
}

/// An object's place in one cluster.
#[derive(Clone)]
pub struct Place {
    pub id: Id,
    pub path: String,
}

impl Place {
    /// The path at which objects of its kind are created.
    pub fn collection(&self) -> &str {
        self.path.rsplit_once('/').unwrap_or_default().0
    }
}

#[derive(Clone, Copy)]
pub enum Verb {
    Get,
    Create,
    Update,
    /// A server-side apply.
    Apply,
    /// A JSON merge patch.
    Merge,
    Delete,
}

impl Cluster {
    /// Fails if the cluster does not answer, or does not know us.
    pub async fn reach(client: Arc<kube::Client>) -> kube::Result<Self> {
        let mut cluster = Self {
            client,
            kinds: HashMap::new(),
        };
        cluster.discover(CORE_API).await?;
        Ok(cluster)
    }

    pub fn client(&self) -> &kube::Client {
        &self.client
    }

    pub async fn request<T: DeserializeOwned>(
        &self,
        verb: Verb,
        path: &str,
        body: Vec<u8>,
    ) -> kube::Result<T> {
        let (method, content_type) = match verb {
            Verb::Get => (Method::GET, "application/json"),
            Verb::Create => (Method::POST, "application/json"),
            Verb::Update => (Method::PUT, "application/json"),
            Verb::Apply => (Method::PATCH, "application/apply-patch+yaml"),
            Verb::Merge => (Method::PATCH, "application/merge-patch+json"),
            Verb::Delete => (Method::DELETE, "application/json"),
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .body(body)
            .map_err(kube::Error::HttpError)?;
        self.client.request(request).await
    }

    /// Gives `None` also for what is forbidden, since credentials that may only write are enough to apply a
    /// package.
    pub async fn get_if_allowed(&self, path: &str) -> kube::Result<Option<Value>> {
        match self.get(path).await {
            Err(error) if has_code(&error, 403) => Ok(None),
            read => read,
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> kube::Result<Option<T>> {
        if_found(self.request(Verb::Get, path, Vec::new()).await)
    }

    /// Deletes an object, unless it has changed since it was read as `live`.
    pub async fn delete(&self, place: &Place, live: &Value) -> kube::Result<()> {
        let options = json!({
            "propagationPolicy": "Background",
            "preconditions": {
                "uid": live["metadata"]["uid"],
                "resourceVersion": live["metadata"]["resourceVersion"],
            },
        });
        let body = options.to_string().into_bytes();
        if_found(
            self.request::<IgnoredAny>(Verb::Delete, &place.path, body)
                .await,
        )?;
        Ok(())
    }

    /// An object and its place, in whichever version is served, if it exists.
    pub async fn find(&mut self, id: &Id, version: &str) -> kube::Result<Option<(Place, Value)>> {
        let Some(place) = self.locate_any(id, version).await? else {
            return Ok(None);
        };
        let live = self.get(&place.path).await?;
        Ok(live.map(|live| (place, live)))
    }

    /// Whether our credentials may create objects of a resource in a namespace.
    pub async fn may_create(
        &self,
        group: &str,
        resource: &str,
        namespace: &str,
    ) -> kube::Result<bool> {
        let attributes =
            json!({"verb": "create", "group": group, "resource": resource, "namespace": namespace});
        let body = json!({"spec": {"resourceAttributes": attributes}}).to_string();
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        let review: Value = self.request(Verb::Create, path, body.into_bytes()).await?;
        Ok(review["status"]["allowed"] == true)
    }

    pub async fn runs_image_cache(&self) -> kube::Result<bool> {
        let kinds = self.list_kinds("/apis/kuik.enix.io/v1alpha1").await?;
        Ok(kinds.iter().any(|kind| kind.name == "cachedimages"))
    }

    /// Makes the next lookups see new definitions.
    pub fn forget_kinds(&mut self) {
        self.kinds.retain(|api_path, _| api_path == CORE_API);
    }

    async fn list_kinds(&self, api_path: &str) -> kube::Result<Vec<APIResource>> {
        let listed = self.get::<APIResourceList>(api_path).await?;
        Ok(listed.unwrap_or_default().resources)
    }

    async fn discover(&mut self, api_path: &str) -> kube::Result<&[APIResource]> {
        if !self.kinds.contains_key(api_path) {
            let kinds = self.list_kinds(api_path).await?;
            self.kinds.insert(api_path.into(), kinds);
        }
        Ok(&self.kinds[api_path])
    }

    /// An object's place, or `None` if the cluster does not serve its kind in this version.
    pub async fn locate(&mut self, id: &Id, version: &str) -> kube::Result<Option<Place>> {
        let api_path = match id.group.as_str() {
            "" => format!("/api/{version}"),
            group => format!("/apis/{group}/{version}"),
        };
        let kinds = self.discover(&api_path).await?;
        // A subresource may have the same kind, and has a slash in its name.
        let Some(kind) = kinds
            .iter()
            .find(|kind| kind.kind == id.kind && is_object_name(&kind.name))
        else {
            return Ok(None);
        };

        let plural = &kind.name;
        let name = escape(&id.name);
        let namespace = if kind.namespaced {
            id.namespace_or_default()
        } else {
            ""
        };
        let path = match namespace {
            "" => format!("{api_path}/{plural}/{name}"),
            _ => format!("{api_path}/namespaces/{namespace}/{plural}/{name}"),
        };
        let id = Id {
            namespace: namespace.into(),
            ..id.clone()
        };
        Ok(Some(Place { id, path }))
    }

    /// Like [`Self::locate`], but falls back to whichever version is served.
    pub async fn locate_any(&mut self, id: &Id, version: &str) -> kube::Result<Option<Place>> {
        let mut place = self.locate(id, version).await?;
        if place.is_none() && !id.group.is_empty() {
            let group = self.get::<APIGroup>(&format!("/apis/{}", id.group)).await?;
            for served in group.unwrap_or_default().versions {
                place = place.or(self.locate(id, &served.version).await?);
            }
        }
        Ok(place)
    }
}

/// Text as one segment of a path, or one value of a query.
pub fn escape(text: &str) -> String {
    let encoded: String = form_urlencoded::byte_serialize(text.as_bytes()).collect();
    encoded.replace('+', "%20")
}

pub fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}
