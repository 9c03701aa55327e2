//! Reads when each tag's image was built.
//!
//! A tag is asked about once. Its time is kept on the policy's status, so that a restart costs the
//! registry nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{Reference, api::flux::ImagePolicyStatus, failure::Failure};
use oci_registry::{Error, Remote};

use super::{
    choose::{self, MAX_PROBES},
    lookup::{Lookup, cannot_look_up},
};
use crate::policy::is_real_build_time;

const MAX_TAGS: usize = 1000;
const TAGS_PER_PASS: usize = 100;
const TAGS_AT_ONCE: usize = 4;
/// The time between two passes that each read their share.
pub const PAUSE: Duration = Duration::from_secs(5);

pub enum Progress {
    Complete,
    /// So many tags are left for later passes.
    Lacks(usize),
}

/// Brings the status closer to having the times of exactly these tags. What has been read stays there
/// after an error too.
pub async fn complete(
    status: &mut ImagePolicyStatus,
    tags: &BTreeSet<&str>,
    lookup: &Lookup<'_>,
) -> Result<Progress, Failure> {
    if tags.len() > MAX_TAGS {
        let count = tags.len();
        let why = format!(
            "buildTime ranks at most {MAX_TAGS} tags, and there are {count}; narrow them with \
             filterTags"
        );
        return Err(Failure::stalled("TooManyTags", why));
    }
    let known = &mut status.build_times;
    known.retain(|tag, _| tags.contains(tag.as_str()));
    let mut unknown: Vec<&str> = tags.iter().copied().collect();
    unknown.retain(|tag| !known.contains_key(*tag));
    if unknown.is_empty() {
        return Ok(Progress::Complete);
    }

    unknown.truncate(TAGS_PER_PASS);
    let reading = async {
        let session = lookup.open().await?;
        let reads: Vec<_> = unknown
            .iter()
            .map(|&tag| read(&session.remote, tag).map(move |time| (tag, time)))
            .collect();
        let mut answers = stream::iter(reads).buffer_unordered(TAGS_AT_ONCE);
        while let Some((tag, time)) = answers.next().await {
            let time = match time {
                Ok(time) => time,
                Err(error) if error.is_final() => {
                    status
                        .unreadable
                        .insert(tag.into(), choose::reason_of(&error));
                    Time(Timestamp::UNIX_EPOCH)
                }
                Err(error) => return Err(cannot_look_up(tag, error)),
            };
            known.insert(tag.into(), time);
        }
        Ok(())
    };
    lookup.in_time(reading).await?;
    Ok(match tags.len() - known.len() {
        0 => Progress::Complete,
        count => Progress::Lacks(count),
    })
}

/// Fails if all tags have one time although their images differ. A build tool has then fixed the
/// time, and only the tags' spelling would choose.
pub async fn require_a_ranking(
    known: &BTreeMap<String, Time>,
    lookup: &Lookup<'_>,
) -> Result<(), Failure> {
    let mut dated = Vec::from_iter(known);
    dated.retain(|(_, time)| is_real_build_time(time.0));
    let [(_, time), _, ..] = dated[..] else {
        return Ok(());
    };
    if dated.iter().any(|(_, other)| *other != time) {
        return Ok(());
    }

    let comparing = async {
        let session = lookup.open().await?;
        let mut digests = BTreeSet::new();
        for (tag, _) in dated.iter().take(MAX_PROBES) {
            let digest = session
                .remote
                .digest(&Reference::Tag(tag.as_str().into()))
                .await;
            digests.insert(digest.map_err(|error| cannot_look_up(tag, error))?);
            if digests.len() > 1 {
                let why = format!(
                    "these images carry no real build time: all {} tags claim {}",
                    dated.len(),
                    time.0
                );
                return Err(Failure::retrying("Failure", why));
            }
        }
        Ok(())
    };
    lookup.in_time(comparing).await
}

async fn read(remote: &Remote, tag: &str) -> Result<Time, Error> {
    let time = remote.build_time(&Reference::Tag(tag.into())).await?;
    // A status holds whole seconds, and no year before 0. The ranking must be the same once the
    // time has been read back from there.
    let second = time.map_or(0, |time| time.as_second().max(0));
    let time = Timestamp::from_second(second).unwrap_or(Timestamp::UNIX_EPOCH);
    Ok(Time(time))
}
