//! Finds the repository that a pull means.
//!
//! A pull is served only if what it asks for is stored, or is named by something in the cluster.

use std::{io, time::Duration};

use http::StatusCode;
use kuik_core::{Digest, Reference, Repo, record::Attached};
use oci_serve::{Pull, Refusal, Wanted};
use tokio::time::{Instant, timeout_at};
use withdrawals::refuse_withdrawn;

use crate::{
    demand::{Demand, Use, pick_repo},
    fill::FillError,
    store::{Role, Store},
};

/// How long a request waits for the watch to show the pod that it is for.
const WATCH_LAG: Duration = Duration::from_secs(2);
/// A mirror waits less. It is asked for every image that we leave alone, and its miss costs little.
const MIRROR_LAG: Duration = Duration::from_millis(200);

/// The repository that is meant, if the pull is to be served.
pub fn find_repo<'a>(demand: &Demand, store: &Store, pull: &'a Pull) -> Option<&'a Repo> {
    let has_use = |key: &Use| match key {
        Use::Repo(repo) if store.index.has_repo(repo) => true,
        _ => demand.has(key),
    };
    let repo = match &pull.candidate_repos[..] {
        [only] => only,
        several => pick_repo(several, has_use)?,
    };
    let is_served =
        is_stored_or_named(demand, store, repo, &pull.wanted) && demand.rules.can_reach(repo);
    is_served.then_some(repo)
}

fn is_stored_or_named(demand: &Demand, store: &Store, repo: &Repo, wanted: &Wanted) -> bool {
    let is_indexed = |role, digest: &Digest| store.index.find(repo, role, digest).is_some();
    let reference = match wanted {
        Wanted::Blob(digest) => return is_indexed(Role::Blob, digest),
        Wanted::Referrers { subject, .. } => return is_indexed(Role::Manifest, subject),
        Wanted::Manifest(reference) => reference,
    };
    let belongs_to_an_image = match reference {
        Reference::Digest(digest) => {
            is_indexed(Role::Manifest, digest) || is_indexed(Role::Skipped, digest)
        }
        Reference::Tag(tag) => {
            Attached::subject(tag).is_some_and(|subject| is_indexed(Role::Manifest, &subject))
        }
    };
    if belongs_to_an_image {
        return true;
    }
    let image = repo.image(reference.clone());
    store.image(&image).is_some() || (demand.is_synced() && demand.has(&Use::Image(image)))
}

/// Gives a pull that [`find_repo`] has turned down a second chance.
///
/// Another replica may have begun the fill, and a node can pull for a pod that the watch has not
/// shown yet.
pub async fn wait_for_repo<'a>(
    demand: &Demand,
    store: &Store,
    pull: &'a Pull,
) -> Result<&'a Repo, Refusal> {
    catch_up(demand, store, pull)
        .await
        .map_err(FillError::from)?;
    if find_repo(demand, store, pull).is_none() && !demand.is_synced() {
        return Err(Refusal::failed(
            StatusCode::SERVICE_UNAVAILABLE,
            "the cache has not yet read the cluster's pods",
        ));
    }
    let lag = match pull.wanted {
        Wanted::Manifest(_) if pull.is_mirrored => MIRROR_LAG,
        Wanted::Manifest(_) => WATCH_LAG,
        // These are known through their manifest, so no pod will make them appear.
        Wanted::Blob(_) | Wanted::Referrers { .. } => Duration::ZERO,
    };
    let deadline = Instant::now() + lag;
    loop {
        let change = demand.next_change();
        if let Some(repo) = find_repo(demand, store, pull) {
            return Ok(repo);
        }
        if Instant::now() >= deadline || timeout_at(deadline, change).await.is_err() {
            // After a 404, the proxy would fetch the manifest of a withdrawn platform from upstream.
            if let Wanted::Manifest(Reference::Digest(digest)) = &pull.wanted {
                refuse_withdrawn(demand.withdrawals.of_digest(digest)).map_err(FillError::from)?;
            }
            return repo_without_referrers(store, pull).ok_or_else(|| pull.unknown());
        }
    }
}

/// Learns what other replicas have stored. That takes a listing of the bucket, which is not made
/// for a name that nothing knows.
async fn catch_up(demand: &Demand, store: &Store, pull: &Pull) -> io::Result<()> {
    for repo in &pull.candidate_repos {
        match &pull.wanted {
            Wanted::Manifest(reference @ Reference::Tag(tag))
                if Attached::subject(tag).is_none() =>
            {
                store.catch_up_on(&repo.image(reference.clone())).await?;
            }
            _ if store.index.has_repo(repo) || demand.has(&Use::Repo(repo.clone())) => {
                return store.catch_up().await;
            }
            _ => {}
        }
    }
    Ok(())
}

/// The specification wants an empty list for the referrers of an unknown subject, because a 404
/// says that there is no such API. A mirror still answers 404, so that the runtime asks upstream.
fn repo_without_referrers<'a>(store: &Store, pull: &'a Pull) -> Option<&'a Repo> {
    if pull.is_mirrored || !matches!(pull.wanted, Wanted::Referrers { .. }) {
        return None;
    }
    pull.candidate_repos
        .iter()
        .find(|repo| store.index.has_repo(repo))
}
