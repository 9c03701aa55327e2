//! `kubectl kuik withdraw`: creates an ImageWithdrawal, and shows who has its content.
//!
//! The controllers do the rest, each by itself.

mod report;
mod resolve;

use std::time::Duration;

use anyhow::{Context, ensure};
use cache_client::cached_images::{self, create_named};
use controller_kit::has_code;
use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
};
use kuik_core::{
    Digest, ImageRef,
    api::withdrawal::{self, ImageWithdrawal, ImageWithdrawalSpec},
    names,
};
use tokio::time::{Instant, sleep};
use withdrawals::{Withdrawal, Withdrawals};

use self::{report::Report, resolve::Known};
use crate::{
    cluster::Cluster,
    controllers::Controller,
    flags::{WithdrawFlags, WithdrawnImage},
    output::{self, Finding},
    sources::Sources,
};

/// How long the API server has to serve a definition that was just created.
const DEFINITION_DEADLINE: Duration = Duration::from_secs(15);
const DEFINITION_POLL: Duration = Duration::from_millis(250);

pub async fn run(cluster: &Cluster, flags: &WithdrawFlags) -> anyhow::Result<Finding> {
    let cached = cached_images::list(&cluster.client, &ListParams::default()).await;
    let known = Known {
        cached: cached
            .context("cannot list CachedImages")?
            .unwrap_or_default(),
        sources: Sources::list_in(cluster, None).await?,
    };
    let (name, digest) = match &flags.image {
        WithdrawnImage::Digest(digest) => (None, digest.clone()),
        WithdrawnImage::Named(name) => {
            let digest = known.resolve(cluster, &flags.probes, name).await?;
            (Some(name), digest)
        }
    };

    let declared = Withdrawals::list(&cluster.client).await;
    let existing = declared
        .context("cannot list ImageWithdrawals")?
        .of_child(&digest);
    let (object, result) = match existing {
        Some(existing) => (existing.object.clone(), "unchanged"),
        None if flags.dry_run => (new_object(name, &digest, flags), "created (dry run)"),
        None => (
            create(cluster, new_object(name, &digest, flags)).await?,
            "created",
        ),
    };

    let subject = format!("imagewithdrawal.kuik.dev/{} {result}", object.name_any());
    let withdrawal = Withdrawal::of(object).context("it names no digest")?;
    let report = Report::gather(cluster, &flags.probes, &known, withdrawal).await;
    let report =
        report.with_context(|| format!("{subject}, but it is not known who has the image"))?;
    output::show(cluster.format, &report.object, |_| {
        report.for_people(&subject)
    })?;
    Ok(Finding::Fine)
}

fn new_object(name: Option<&ImageRef>, digest: &Digest, flags: &WithdrawFlags) -> ImageWithdrawal {
    let (stem, image) = match name {
        Some(name) => {
            let repo = name.repo();
            let tag = name.tag().map(|tag| format!(":{tag}")).unwrap_or_default();
            let last_part = repo.path().rsplit('/').next().unwrap_or_default();
            (last_part, format!("{repo}{tag}@{digest}"))
        }
        None => (digest.algorithm(), digest.to_string()),
    };
    let spec = ImageWithdrawalSpec {
        image,
        reason: flags.reason.clone().unwrap_or_default(),
    };
    let name = names::candidates(&format!("{stem}-{}", digest.short_hex())).remove(0);
    ImageWithdrawal::new(&name, spec)
}

/// The definition comes with the image cache. In a cluster without that, it is created here.
async fn create(cluster: &Cluster, object: ImageWithdrawal) -> anyhow::Result<ImageWithdrawal> {
    let api = cluster.everywhere();
    let make = |name: &str| ImageWithdrawal::new(name, object.spec.clone());
    let is_same = |other: &ImageWithdrawal| other.spec.digest() == object.spec.digest();
    let name = object.name_any();
    let mut deadline = None;
    loop {
        let outcome = create_named(&api, crate::NAME, &name, make, is_same).await;
        let is_not_served = |error: &anyhow::Error| {
            error
                .downcast_ref()
                .is_some_and(|error| has_code(error, 404))
        };
        if !outcome.as_ref().is_err_and(is_not_served) {
            return outcome.context("cannot create the ImageWithdrawal");
        }
        match deadline {
            None => {
                define(cluster).await?;
                deadline = Some(Instant::now() + DEFINITION_DEADLINE);
            }
            Some(deadline) => ensure!(
                Instant::now() < deadline,
                "the API server does not serve ImageWithdrawals"
            ),
        }
        sleep(DEFINITION_POLL).await;
    }
}

async fn define(cluster: &Cluster) -> anyhow::Result<()> {
    let mut is_any_installed = false;
    for controller in Controller::all() {
        is_any_installed |= controller.is_defined(cluster).await?;
    }
    ensure!(
        is_any_installed,
        "kuik is not installed in this cluster, so nothing would act on a withdrawal"
    );
    let definition = withdrawal::definition();
    let params = PostParams {
        field_manager: Some(crate::NAME.into()),
        ..PostParams::default()
    };
    match cluster.everywhere().create(&params, &definition).await {
        Ok(_) => eprintln!("customresourcedefinition/{} created", definition.name_any()),
        Err(error) if has_code(&error, 409) => {}
        Err(error) => {
            return Err(error).context("cannot create the definition of ImageWithdrawals");
        }
    }
    Ok(())
}
