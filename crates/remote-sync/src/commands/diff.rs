//! `kuik-remote-sync diff`: shows what a resource's package would change on one of its targets.
//!
//! It reads the resource, its values and the target's credentials with the caller's own kubeconfig.
//! It then dry-runs each object as the controller would apply it, and writes nothing.

use std::{collections::BTreeSet, convert::identity, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use clap::Args;
use controller_kit::{API_REQUESTS_AT_ONCE, watch::Key};
use futures::{FutureExt, future::BoxFuture};
use kube::{Api, Client};
use kuik_core::{
    Digest,
    api::sync::{ClusterRef, RemoteRootSyncSet, SyncSpec},
    text::some_of,
};
use registry_access::RegistryFlags;
use serde_json::Value;

use super::{
    block_on,
    change::{self, Texts},
    load, print,
};
use crate::{
    cluster::{
        self, Answer, Cluster, Connect, Connector, Known, Mode, OtherOwners, Permissions, Placed,
        Refusal, WriteOptions, Writer,
        inventory::{Entries, Inventory},
    },
    inputs::{Pulled, Puller, targets, values},
    package::{Id, Object, Occasion, Release},
};

#[derive(Args)]
pub struct Flags {
    /// The name of a RemoteRootSyncSet
    resource: String,
    /// The name of one of its targets, or KIND/NAME. A single target needs none
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// A directory or an image, in place of the resource's own package
    #[arg(long, value_name = "REF|DIR")]
    package: Option<String>,
    /// The resource's namespace, if not the context's
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The kubeconfig of the cluster that has the resource
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A context of that kubeconfig
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace that has the inventories
    #[arg(long, value_name = "NAME", default_value = "kuik-remote-sync")]
    controller_namespace: String,
    #[command(flatten)]
    permissions: Permissions,
    #[command(flatten)]
    registries: RegistryFlags,
}

/// The exit codes are those of `kubectl diff`.
pub fn run(flags: &Flags) -> ExitCode {
    match block_on(compare(flags)).and_then(Comparison::report) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

#[derive(Default)]
struct Comparison {
    text: String,
    /// The objects that would change, by their names in the package.
    changed: BTreeSet<Id>,
    /// A phrase for each object that would be refused.
    refusals: Vec<String>,
}

impl Comparison {
    fn report(self) -> Result<ExitCode> {
        print(&self.text)?;
        ensure!(
            self.refusals.is_empty(),
            "nothing would be applied, since these are refused:\n{}",
            self.refusals.join("\n")
        );
        Ok(ExitCode::from(u8::from(!self.text.is_empty())))
    }
}

async fn compare(flags: &Flags) -> Result<Comparison> {
    let config =
        controller_kit::load_own_config(flags.kubeconfig.as_deref(), flags.context.as_deref())
            .await?;
    let client = cluster_client::build(config.clone(), API_REQUESTS_AT_ONCE).await;
    let client = client.map_err(|why| anyhow!("cannot use the kubeconfig: {why}"))?;
    let namespace = flags
        .namespace
        .as_ref()
        .unwrap_or(&config.default_namespace);
    let owner = Key::new(namespace, &flags.resource);
    let resource: RemoteRootSyncSet =
        controller_kit::secrets::read(&client, namespace, &flags.resource)
            .await
            .map_err(Error::msg)?;
    let spec = &resource.spec;

    let connector = Connector::new(client.clone(), config.clone(), flags.permissions.clone());
    let waves = targets::resolve(&connector, namespace, spec).await?;
    let target = choose(waves.into_keys().collect(), flags.target.as_deref())?;
    let release = release_for(flags, &client, &connector, &owner, spec, &target).await?;
    let mut cluster = connector
        .connect(&target, namespace)
        .await
        .map_err(|why| anyhow!("{}: {why}", target.label()))?;
    let inventories = Api::namespaced(client.clone(), &flags.controller_namespace);
    let inventory = Inventory::load(inventories, &owner, &target).await;
    let inventory = inventory.context("cannot read the target's inventory")?;
    let occasion = if inventory.checked_revision == Some(release.revision.to_string()) {
        inventory.occasion
    } else {
        let status = resource.status.clone().unwrap_or_default();
        Some(Occasion::of_next_revision(&status, &target))
    };
    let mut entries = inventory.entries;

    let objects = release.objects().iter();
    let (due, left_out): (Vec<_>, Vec<_>) =
        objects.partition(|object| release.is_due(object, occasion));
    for written in left_out.into_iter().map(|object| release.id(object)) {
        entries.retain(|id, _| !id.is_written_as(&written));
    }
    let located = cluster::locate_all(&mut cluster, &release, due).await;
    let writer = Writer {
        cluster: &cluster,
        owner: &owner,
        other_owners: &ExistingOwners { client },
        release: &release,
        options: &WriteOptions::of(spec),
        mode: Mode::Preview,
        known: &Known::default(),
    };
    let mut comparison = Comparison::default();
    for placed in &located.placed {
        let ran_as = entries
            .remove(&placed.place.id)
            .and_then(|entry| entry.ran_as);
        let has_run = ran_as.is_some() && ran_as == release.job_fingerprint(placed.object);
        if !has_run {
            comparison.add_placed(&writer, placed).await?;
        }
    }
    for (object, refusal) in located.refused {
        comparison.add_refused(&writer, object, &release.id(object), Value::Null, &refusal)?;
    }
    if spec.prune {
        comparison.add_pruned(&mut cluster, &owner, entries).await?;
    }
    Ok(comparison)
}

fn choose(targets: Vec<ClusterRef>, wanted: Option<&str>) -> Result<ClusterRef> {
    let full_name = |target: &ClusterRef| format!("{}/{}", target.kind, target.name);
    let is_meant = |target: &&ClusterRef| {
        wanted.is_none_or(|name| name == target.name || name == full_name(target))
    };
    match targets.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [only] => Ok(only.clone()),
        _ if targets.is_empty() => bail!("the resource has no target"),
        _ => bail!(
            "--target must name one of {}",
            some_of(targets.iter().map(full_name), 20)
        ),
    }
}

async fn release_for(
    flags: &Flags,
    client: &Client,
    connector: &Connector,
    owner: &Key,
    spec: &SyncSpec,
    target: &ClusterRef,
) -> Result<Release> {
    let (digest, package) = match &flags.package {
        Some(source) => {
            let package = load::package(source, &flags.registries).await?;
            (Digest::of(source), Arc::new(package))
        }
        None => {
            let puller = Puller::new(client.clone(), flags.registries.client()?);
            puller
                .pull(owner.namespace(), spec, &mut Pulled::default())
                .await?
        }
    };
    let targets = BTreeSet::from([target.clone()]);
    let mut variants = values::read(client, connector, owner.namespace(), spec, targets).await?;
    let variant = variants.remove(target).unwrap_or_default();
    Release::new(digest, package, variant).map_err(Error::msg)
}

impl Comparison {
    async fn add_placed(&mut self, writer: &Writer<'_>, placed: &Placed<'_>) -> Result<()> {
        let Placed { object, place } = placed;
        let live = writer.cluster.get(&place.path).await;
        let live: Value = live
            .with_context(|| format!("cannot read {}", place.id))?
            .unwrap_or_default();
        match writer.write(placed, identity).await {
            Answer::Accepted(after) => {
                self.add_change(writer.release, object, &place.id, live, after)?
            }
            Answer::WouldBeReplaced => {
                self.text += &format!("{}: deleted, and made anew\n", place.id)
            }
            Answer::LeftAlone => {}
            Answer::OwnedByOther { other, .. } => {
                self.refusals
                    .push(cluster::conflict_phrase(&place.id, &other));
            }
            Answer::Refused(refusal) => {
                self.add_refused(writer, object, &place.id, live, &refusal)?
            }
        }
        Ok(())
    }

    /// A refusal does not count if another object of the package may end it, such as a Namespace.
    fn add_refused(
        &mut self,
        writer: &Writer<'_>,
        object: &Object,
        id: &Id,
        live: Value,
        refusal: &Refusal,
    ) -> Result<()> {
        let release = writer.release;
        let needed = cluster::prerequisites(release, object, Some(refusal));
        let is_changed = |needed: &&Id| self.changed.contains(needed);
        let Some(needed) = needed.into_iter().find(is_changed) else {
            self.refusals.push(refusal.phrase(release, object, id));
            return Ok(());
        };
        self.text += &format!("{id}: it cannot be checked before {needed} is applied\n");
        if live.is_null() {
            let written = cluster::desired_body(release.value(object), id, writer.owner);
            self.add_change(release, object, id, live, written)?;
        }
        Ok(())
    }

    fn add_change(
        &mut self,
        release: &Release,
        object: &Object,
        id: &Id,
        live: Value,
        after: Value,
    ) -> Result<()> {
        let values = release.variant.values.as_ref();
        let had_secret = values.is_some_and(|values| values.has_secret_in(&live));
        let texts = if had_secret || release.is_confidential(object) {
            Texts::Masked
        } else {
            Texts::Shown
        };
        let diff = change::unified(id, live, after, texts)?;
        if !diff.is_empty() {
            self.changed.insert(object.id.clone());
            self.text += &diff;
        }
        Ok(())
    }

    async fn add_pruned(
        &mut self,
        cluster: &mut Cluster,
        owner: &Key,
        leftovers: Entries,
    ) -> Result<()> {
        for (id, entry) in leftovers {
            let found = cluster.find(&id, &entry.version).await;
            if let Some((_, live)) = found.with_context(|| format!("cannot read {id}"))?
                && cluster::is_prunable(&live, owner)
                && !entry.is_spared
            {
                self.text += &format!("{id}: deleted, unless it is still wanted\n");
            }
        }
        Ok(())
    }
}

/// Only the controller knows what other resources want, so any that exists keeps its objects.
struct ExistingOwners {
    client: Client,
}

impl OtherOwners for ExistingOwners {
    fn still_applies<'a>(
        &'a self,
        owner: &'a Key,
        _: &'a Id,
        _: &'a str,
    ) -> BoxFuture<'a, Result<bool>> {
        let api = Api::<RemoteRootSyncSet>::namespaced(self.client.clone(), owner.namespace());
        async move { Ok(api.get_metadata_opt(owner.name()).await?.is_some()) }.boxed()
    }
}
