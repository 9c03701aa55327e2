//! Removes withdrawn images from the node.
//!
//! An administrator has named each one as bad, so no exclusion list, waiting pod or last copy keeps
//! it. Only a running container does, and the runtime's own need for it.

use node_runtime::cri::Runtime;

use super::{
    keep::{Guards, Uses},
    report::{Failure, FiledUnder, Report, label},
    sweep::{RUNTIME_FAILED, fail_unless_empty},
};
use crate::names::{Aliases, Names};

/// An image that stays is reported under its withdrawn digest, by which the controller finds its
/// withdrawal.
pub async fn remove(
    mut runtime: Runtime,
    digests: &Names,
    is_dry_run: bool,
    report: &mut Report,
) -> Result<(), Failure> {
    let images = runtime.images().await.filed_under(RUNTIME_FAILED)?;
    let settings = runtime.settings().await.filed_under(RUNTIME_FAILED)?;
    let guards = Guards::new(Names::default(), settings.sandbox_image, &images);
    let mut failures = Vec::new();
    for image in &images {
        let aliases = Aliases::of(image, None);
        let Some(digest) = digests.exact_match(&aliases) else {
            continue;
        };
        let running = runtime.running_images().await;
        let uses = Uses {
            containers: Names::in_use(running.filed_under(RUNTIME_FAILED)?),
            pods: Names::default(),
        };
        if let Some(reason) = guards.reason_to_keep(image, &uses) {
            report.kept_as(digest, reason);
        } else if is_dry_run {
            report.kept_as(digest, "DryRun");
        } else if let Err(error) = runtime.remove(&image.id).await {
            failures.push(format!("{} ({error})", label(image)));
        } else {
            report.removed(image, "Withdrawn");
        }
    }
    fail_unless_empty(failures)
}
