//! The steps of one run on a node: find the candidates, have them scanned, and remove them.

use std::collections::HashSet;

use anyhow::anyhow;
use kuik_core::api::peer::KEEP_LAYERS;
use kuik_core::text::some_of;
use node_runtime::cri::{Image, Runtime};

use super::{
    cluster::NodePods,
    keep::{self, Guards, Uses},
    report::{Failure, FiledUnder, Report, label},
    scanner::{Scanner, Verdict},
};
use crate::names::{Aliases, Names};

pub const RUNTIME_FAILED: &str = "RuntimeFailed";
pub const API_FAILED: &str = "ApiFailed";
const SCANNER_FAILED: &str = "ScannerFailed";

pub struct Sweep<'a> {
    pub runtime: Runtime,
    pub pods: NodePods,
    pub guards: Guards,
    pub is_dry_run: bool,
    pub report: &'a mut Report,
}

/// An image that is to go.
pub struct Removal<'a> {
    pub image: &'a Image,
    pub why: &'static str,
}

impl Sweep<'_> {
    pub fn aliases(&self, image: &Image) -> Aliases {
        Aliases::of(image, self.guards.proxy_port)
    }

    /// Reports the entries of a list that match none of `images`, since they may be mistyped.
    pub fn report_unmatched(&mut self, entries: &[String], images: &[Image]) {
        let mut entries = entries.iter().filter(|entry| *entry != "*").peekable();
        if entries.peek().is_none() {
            return;
        }
        let aliases: Vec<_> = images.iter().map(|image| self.aliases(image)).collect();
        let is_unmatched = |entry: &&String| {
            let mut alone = Names::default();
            alone.add(entry).is_ok() && !aliases.iter().any(|image| alone.covers(image))
        };
        self.report.unmatched(entries.filter(is_unmatched));
    }

    /// What the node uses at this moment.
    pub async fn uses(&mut self) -> Result<Uses, Failure> {
        let containers = self
            .runtime
            .container_images()
            .await
            .filed_under(RUNTIME_FAILED)?;
        let pods = self.pods.images().await.filed_under(API_FAILED)?;
        Ok(Uses {
            containers: Names::in_use(containers),
            pods,
        })
    }

    /// The images that were `asked` for and that nothing guards.
    pub fn candidates<'i>(
        &mut self,
        images: &'i [Image],
        asked: &Names,
        uses: &Uses,
    ) -> Vec<&'i Image> {
        let mut candidates = Vec::new();
        for image in images {
            if !asked.covers(&self.aliases(image)) {
                continue;
            }
            match self.guards.reason_to_keep(image, uses) {
                Some(reason) => self.report.kept(image, reason),
                None => candidates.push(image),
            }
        }
        candidates
    }

    /// Takes the `count` newest images of each repository out of `candidates`.
    pub async fn spare_newest(
        &mut self,
        candidates: &mut Vec<&Image>,
        images: &[Image],
        count: usize,
    ) -> Result<(), Failure> {
        // Images in use count towards the newest, so the ages of a candidate's whole repository are
        // needed.
        let repos: HashSet<_> = candidates
            .iter()
            .flat_map(|image| self.aliases(image).repos)
            .collect();
        let mut dated = Vec::new();
        for image in images {
            if self
                .aliases(image)
                .repos
                .iter()
                .any(|repo| repos.contains(repo))
            {
                let created = self.runtime.created(&image.id).await;
                dated.push((image, created.filed_under(RUNTIME_FAILED)?));
            }
        }
        let newest = keep::newest(dated, count, self.guards.proxy_port);
        for image in candidates.extract_if(.., |image| newest.contains(&*image.id)) {
            self.report.kept(image, "Newest");
        }
        Ok(())
    }

    /// Removes the candidates that the scanner rejects. `control` is an image that stays anyway.
    pub async fn remove_rejected(
        &mut self,
        scanner: &Scanner<'_>,
        candidates: &[&Image],
        control: Option<&Image>,
    ) -> Result<(), Failure> {
        let verdicts = scanner
            .scan_all(candidates, control)
            .await
            .filed_under(SCANNER_FAILED)?;
        let mut removals = Vec::new();
        let mut not_scanned = 0;
        let mut without_layers = 0;
        for (image, verdict) in candidates.iter().zip(verdicts) {
            let why = verdict.word();
            let is_rejected = match verdict {
                Verdict::Vulnerable | Verdict::EndOfLife => {
                    self.report.count_vulnerable();
                    true
                }
                Verdict::Failed(cause) => {
                    eprintln!("cannot scan {}: {cause}", label(image));
                    scanner.config.delete_failed_images
                }
                Verdict::NotScanned => {
                    not_scanned += 1;
                    false
                }
                Verdict::LayersDiscarded => {
                    without_layers += 1;
                    false
                }
                Verdict::Clean => false,
            };
            if is_rejected {
                removals.push(Removal { image, why });
            } else {
                self.report.kept(image, why);
            }
        }

        if without_layers > 0 {
            self.report.warn(&format!(
                "{without_layers} images were kept unscanned, because containerd no longer has \
                 their layers; {KEEP_LAYERS}"
            ));
        }
        self.remove(removals).await?;
        if not_scanned > 0 {
            let error = anyhow!(
                "timeout.total ran out with {not_scanned} images not scanned; they were kept"
            );
            return Err(error).filed_under(SCANNER_FAILED);
        }
        Ok(())
    }

    fn warn_of_narrower_exclusions(&mut self, removals: &[Removal<'_>]) {
        let images = removals.iter().map(|removal| removal.image);
        let kept_by_eraser: Vec<_> = images
            .filter(|image| self.guards.excluded.would_cover_in_eraser(image))
            .map(label)
            .collect();
        for name in &kept_by_eraser {
            eprintln!("Eraser would keep {name}");
        }
        if !kept_by_eraser.is_empty() {
            self.report.warn(&format!(
                "Eraser takes an exclusion that ends in :* as a prefix, and so would keep {}",
                some_of(kept_by_eraser, 5)
            ));
        }
    }

    /// Each image is judged again just before its removal, as it and the node are by then.
    pub async fn remove(&mut self, removals: Vec<Removal<'_>>) -> Result<(), Failure> {
        if self.is_dry_run {
            self.warn_of_narrower_exclusions(&removals);
        }
        let mut failures = Vec::new();
        for Removal { image, why } in removals {
            if self.is_dry_run {
                self.report.removed(image, why);
                continue;
            }
            let current = self.runtime.image(&image.id).await;
            let Some(current) = current.filed_under(RUNTIME_FAILED)? else {
                continue;
            };
            let uses = self.uses().await?;
            if let Some(reason) = self.guards.reason_to_keep(&current, &uses) {
                self.report.kept(image, reason);
                continue;
            }
            match self.runtime.remove(&image.id).await {
                Ok(()) => self.report.removed(image, why),
                Err(error) => failures.push(format!("{} ({error})", label(image))),
            }
        }
        fail_unless_empty(failures)
    }
}

/// Each of `failures` is an image that the runtime has not removed, with the cause.
pub fn fail_unless_empty(failures: Vec<String>) -> Result<(), Failure> {
    if failures.is_empty() {
        return Ok(());
    }
    Err(anyhow!("cannot remove {}", some_of(failures, 3))).filed_under("RemovalFailed")
}
