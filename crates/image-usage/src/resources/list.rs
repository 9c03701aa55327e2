//! Lists the custom resources once.

use controller_kit::{
    describe, has_code, if_found,
    watch::{Key, list_pages},
};
use derive_more::Display;
use kube::{Api, Client, api::ListParams};

use super::{
    Rules,
    kinds::{self, Kind},
    object::Object,
};
use crate::workloads::Template;

/// The pods that the cluster's custom resources describe, and what could not be read.
#[derive(Debug, Default)]
pub struct Listing {
    /// One resource may have several.
    pub templates: Vec<Template>,
    /// What may name more images.
    pub unread: Vec<Unread>,
}

/// A kind or an object that a rule names, and that was not read.
#[derive(Debug, PartialEq, Display)]
#[display("{what}: {why}")]
pub struct Unread {
    /// Such as `rollouts.argoproj.io`.
    pub what: String,
    /// The cause, as a clause.
    pub why: String,
}

/// Reads every kind that a rule names, in one namespace or in all.
///
/// A kind that the caller may not list is [unread](Listing::unread). A failure that may pass is an
/// error.
pub async fn list(
    client: &Client,
    rules: &Rules,
    namespace: Option<&str>,
    params: &ListParams,
) -> kube::Result<Listing> {
    let mut listing = Listing::default();
    for kind in kinds::installed(client, rules).await? {
        let unread = |why: String| Unread {
            what: kind.name(),
            why,
        };
        if !kind.is_namespaced {
            let why = "a kind without namespaces is not read, since it has no pull secrets";
            listing.unread.push(unread(why.into()));
            continue;
        }
        let api = match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind.resource),
            None => Api::all_with(client.clone(), &kind.resource),
        };
        let add = |object| listing.add(rules, &kind, &object);
        match if_found(list_pages(&api, params, add).await) {
            Ok(_) => {}
            Err(error) if has_code(&error, 403) => listing.unread.push(unread(describe(&error))),
            Err(error) => return Err(error),
        }
    }
    Ok(listing)
}

impl Listing {
    fn add(&mut self, rules: &Rules, kind: &Kind, object: &Object) {
        match object.templates(rules, &kind.resource) {
            Ok(templates) => self.templates.extend(templates),
            Err(why) => self.unread.push(Unread {
                what: format!("{} {}", kind.resource.kind, Key::of(object)),
                why,
            }),
        }
    }
}
