//! Proves that nobody wants an object before it is deleted.
//!
//! Two references may lead to one cluster, and nothing in them says so. An object's UID does. So
//! for each target whose package has the object, or something inside it, the UID that is seen there
//! is compared with the one that is seen here.

use anyhow::Result;
use controller_kit::watch::Key;
use futures::future::BoxFuture;
use kuik_core::api::sync::ClusterRef;
use serde_json::Value;

use super::{api::Cluster, inventory::short_uid};
use crate::package::Id;

/// An object that a target is to have.
#[derive(Clone)]
pub struct Wanted {
    /// Its namespace may be as the package has written it.
    pub id: Id,
    pub version: String,
}

/// The objects that one resource wants on one of its targets, among those that are at risk.
pub struct Claim {
    pub owner: Key,
    pub target: ClusterRef,
    pub objects: Vec<Wanted>,
    /// Whether only an earlier release has them, which the target is yet to move on from.
    pub is_outdated: bool,
}

/// What is known of an object on a claim's target.
pub struct Evidence {
    /// The object's short UID there, or `None` if that cluster lacks it. An error is why neither is
    /// known.
    pub seen_uid: Result<Option<String>, String>,
    /// The short UID that the target's inventory has for it.
    pub listed_uid: Option<String>,
}

/// Knows what every resource wants on each of its targets.
pub trait Claimants: Sync {
    /// Fails while it is not known what a resource wants whose word `asker` must wait for.
    fn claims<'a>(
        &'a self,
        asker: &'a Key,
        is_at_risk: &'a (dyn Fn(&Id) -> bool + Sync),
    ) -> BoxFuture<'a, Result<Vec<Claim>>>;

    fn evidence<'a>(&'a self, claim: &'a Claim, object: &'a Wanted) -> BoxFuture<'a, Evidence>;
}

/// Why objects are deleted.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// They have left the package.
    Prune,
    /// The target has been dropped, or the resource deleted.
    Leave,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Delete,
    /// Another wants it, and takes it over.
    HandOver,
    /// It stays ours for now, for this reason.
    Wait(String),
}

/// An object that is about to be deleted.
pub struct PruneCandidate<'a> {
    pub id: &'a Id,
    pub version: &'a str,
    pub live: &'a Value,
}

impl PruneCandidate<'_> {
    /// Whether deleting this deletes `other`: it is the same, or a Namespace or definition holds it.
    pub fn takes(&self, other: &Id) -> bool {
        let id = self.id;
        let holds_it = id.is_namespace() && other.namespace == id.name;
        let defines_it = id.defined_group() == Some(&other.group)
            && self.live["spec"]["names"]["kind"] == other.kind;
        id.is_written_as(other) || holds_it || defines_it
    }
}

/// Judges the deletions of one pass over one target.
pub struct Guard<'a> {
    pub owner: &'a Key,
    pub target: &'a ClusterRef,
    pub purpose: Purpose,
    pub claimants: &'a dyn Claimants,
}

impl Guard<'_> {
    /// A claim that turns out to be for another cluster is taken out of `claims`.
    pub(super) async fn judge(
        &self,
        cluster: &mut Cluster,
        candidate: &PruneCandidate<'_>,
        claims: &mut Vec<Claim>,
    ) -> kube::Result<Verdict> {
        let mut verdict = Verdict::Delete;
        let mut index = 0;
        while let Some(claim) = claims.get(index) {
            index += 1;
            if !claim
                .objects
                .iter()
                .any(|object| candidate.takes(&object.id))
            {
                continue;
            }
            if claim.owner == *self.owner && claim.target == *self.target {
                return Ok(Verdict::Wait("a newer revision has it".into()));
            }

            let identity = identity(cluster, candidate, claim).await?;
            let evidence = self.claimants.evidence(claim, &identity.object).await;
            let is_listed = evidence.listed_uid.as_ref() == Some(&identity.uid);
            // An old UID does not prove another cluster, since the object may have been made anew.
            // That is close enough for another resource, whose outages must not hold us up for good.
            let uid = match evidence.seen_uid {
                Err(_) if is_listed => Ok(evidence.listed_uid),
                Err(_) if claim.owner != *self.owner && evidence.listed_uid.is_some() => {
                    Ok(evidence.listed_uid)
                }
                seen => seen,
            };
            match uid {
                Ok(Some(uid)) if uid == identity.uid => {
                    return Ok(self.verdict_for_same_cluster(claim, is_listed));
                }
                Ok(_) => {
                    index -= 1;
                    claims.remove(index);
                }
                // Otherwise a tenant's broken target could hold up everyone's deletions.
                Err(_) if claim.owner.namespace() != self.owner.namespace() => {}
                Err(why) => {
                    let Claim { owner, target, .. } = claim;
                    verdict = Verdict::Wait(format!(
                        "{owner} wants it on {} {}, which may be this cluster: {why}",
                        target.kind, target.name
                    ));
                }
            }
        }
        Ok(verdict)
    }

    /// A renamed target keeps its objects until the new name has listed them, so that some
    /// inventory has them throughout.
    fn verdict_for_same_cluster(&self, claim: &Claim, is_listed: bool) -> Verdict {
        if self.purpose == Purpose::Leave && claim.owner == *self.owner && !is_listed {
            let ClusterRef { kind, name, .. } = &claim.target;
            return Verdict::Wait(format!(
                "{kind} {name} is the same cluster, and is yet to apply it"
            ));
        }
        Verdict::HandOver
    }
}

/// An object that exists in this cluster, by which another can be told from it.
struct ClusterIdentity {
    object: Wanted,
    uid: String,
}

/// One of the claim's own objects is best, since its credentials may see nothing else.
async fn identity(
    cluster: &mut Cluster,
    candidate: &PruneCandidate<'_>,
    claim: &Claim,
) -> kube::Result<ClusterIdentity> {
    for wanted in &claim.objects {
        if candidate.takes(&wanted.id)
            && let Some((place, live)) = cluster.find(&wanted.id, &wanted.version).await?
        {
            let object = Wanted {
                id: place.id,
                version: wanted.version.clone(),
            };
            let uid = short_uid(&live);
            return Ok(ClusterIdentity { object, uid });
        }
    }
    let object = Wanted {
        id: candidate.id.clone(),
        version: candidate.version.into(),
    };
    let uid = short_uid(candidate.live);
    Ok(ClusterIdentity { object, uid })
}
