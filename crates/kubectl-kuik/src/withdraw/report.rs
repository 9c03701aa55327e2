//! Who has the content of a withdrawal, as `kubectl kuik withdraw` shows it.

use std::collections::BTreeSet;

use kuik_core::{
    ImageRef, Reference,
    api::withdrawal::{ImageWithdrawal, ImageWithdrawalStatus, Listed},
    text::some_of,
};
use withdrawals::{Withdrawal, Withdrawals, survey};

use super::resolve::{Known, Users};
use crate::{cluster::Cluster, flags::ProbeFlags, output::printable, probe};

const MAX_SHOWN: usize = 10;

pub struct Report {
    /// Its status has what was found just now.
    pub object: ImageWithdrawal,
    /// The names under which the cache serves it.
    cached: BTreeSet<String>,
    /// The repositories that show it, and from which kuik will not delete it.
    registries: BTreeSet<String>,
    /// Those that have not said whether they do.
    silent_registries: BTreeSet<String>,
}

impl Report {
    pub async fn gather(
        cluster: &Cluster,
        flags: &ProbeFlags,
        known: &Known,
        withdrawal: Withdrawal,
    ) -> anyhow::Result<Self> {
        let mut object = withdrawal.object.clone();
        let digest = withdrawal.digest.clone();
        let withdrawals = Withdrawals::of([withdrawal]);

        let mut cached = BTreeSet::new();
        for summary in known.cached.iter().filter(|summary| summary.is_ready) {
            if summary
                .digest
                .as_ref()
                .is_some_and(|digest| withdrawals.of_digest(digest).is_some())
            {
                cached.insert(summary.image.to_string());
            }
        }
        let mut copies = BTreeSet::new();
        for (name, copy) in known
            .sources
            .iter()
            .flat_map(|source| &source.status.copies)
        {
            if withdrawals.of_copy(copy).is_some() {
                copies.insert(name.clone());
            }
        }
        let status = object.status.get_or_insert_default();
        let holders = survey::take(&cluster.client, &withdrawals)
            .await?
            .remove(&digest);
        holders.unwrap_or_default().describe(status);
        status.mirrors = Some((&copies).into());

        let mut report = Self {
            cached,
            registries: BTreeSet::new(),
            silent_registries: BTreeSet::new(),
            object,
        };
        if let Some(name) = report.object.spec.name() {
            let pinned = name.repo().image(Reference::Digest(digest));
            report
                .ask_registries(cluster, flags, known, &pinned, &copies)
                .await?;
        }
        Ok(report)
    }

    /// Asks the image's own repository, and those of its alternates that have none of our `copies`.
    async fn ask_registries(
        &mut self,
        cluster: &Cluster,
        flags: &ProbeFlags,
        known: &Known,
        pinned: &ImageRef,
        copies: &BTreeSet<String>,
    ) -> anyhow::Result<()> {
        let copies = copies
            .iter()
            .filter_map(|name| name.parse::<ImageRef>().ok());
        let filled: BTreeSet<_> = copies.map(|copy| copy.repo().clone()).collect();
        let users = Users::of(cluster, pinned.repo()).await?;
        let mut questions: BTreeSet<_> = users.questions(pinned).collect();
        for alternate in known
            .sources
            .iter()
            .flat_map(|source| source.lists.alternates(pinned))
        {
            if !filled.contains(alternate.image.repo()) {
                questions.extend(users.questions(&alternate.image));
            }
        }
        for (question, answer) in probe::ask_all(cluster, flags, questions).await? {
            let repo = question.image.repo().to_string();
            match answer {
                Ok(_) => self.registries.insert(repo),
                Err(oci_registry::Error::NotFound { .. }) => false,
                Err(_) => self.silent_registries.insert(repo),
            };
        }
        self.silent_registries = &self.silent_registries - &self.registries;
        Ok(())
    }

    pub fn for_people(&self, headline: &str) -> String {
        let ImageWithdrawalStatus {
            pods,
            nodes,
            mirrors,
            ..
        } = self.object.status.clone().unwrap_or_default();
        let mut lines = vec![
            headline.to_owned(),
            format!("  image:    {}", self.object.spec.image),
        ];
        for (title, listed) in [
            ("pods:", pods),
            ("nodes:", nodes),
            ("cache:", Some((&self.cached).into())),
            ("mirrors:", mirrors),
        ] {
            lines.push(format!(
                "  {title:<10}{}",
                in_words(&listed.unwrap_or_default())
            ));
        }
        lines.push(String::new());
        if !self.registries.is_empty() {
            lines.push(format!(
                "It is still in {}. Delete it there.",
                some_of(&self.registries, MAX_SHOWN)
            ));
        }
        if !self.silent_registries.is_empty() {
            let silent = some_of(&self.silent_registries, MAX_SHOWN);
            lines.push(format!(
                "It may still be in {silent}, which gave no clear answer."
            ));
        }
        lines.push(format!("{}.", survey::DIRECT_PULLS));
        lines.iter().map(|line| printable(line) + "\n").collect()
    }
}

fn in_words(listed: &Listed) -> String {
    let shown = &listed.names[..listed.names.len().min(MAX_SHOWN)];
    match listed.count.saturating_sub(shown.len()) {
        _ if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
