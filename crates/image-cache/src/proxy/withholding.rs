//! Keeps withdrawn content from a node, whichever source would supply it.

use kuik_core::{Digest, Reference};
use oci_serve::{Answer, ErrorCode, Pull, Refusal, Source};
use withdrawals::{Withdrawal, Withdrawals};

/// Refuses the manifests of withdrawn images. Without one, a runtime asks for no layer.
pub struct Withholding<S> {
    pub source: S,
    pub withdrawals: Withdrawals,
}

fn refusal(withdrawal: &Withdrawal) -> Refusal {
    Refusal::new(http::StatusCode::FORBIDDEN, ErrorCode::Denied, withdrawal)
}

impl<S: Source> Source for Withholding<S> {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        if let Reference::Digest(digest) = reference {
            // containerd asks by HEAD for what a pod names, and by GET for what an index lists.
            let withdrawal = if pull.is_head() {
                self.withdrawals.of_digest(digest)
            } else {
                self.withdrawals.of_child(digest)
            };
            if let Some(withdrawal) = withdrawal {
                return Err(refusal(&withdrawal).into());
            }
        }
        let reply = self.source.manifest(pull, reference).await?;
        if let Reference::Tag(_) = reference
            && let Some(header) = reply.header("docker-content-digest")
            && let Ok(digest) = header.parse()
            && let Some(withdrawal) = self.withdrawals.of_digest(&digest)
        {
            return Err(refusal(&withdrawal).into());
        }
        Ok(reply)
    }

    fn blob(&self, pull: &Pull, digest: &Digest) -> impl Future<Output = Answer> + Send {
        self.source.blob(pull, digest)
    }

    fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> impl Future<Output = Answer> + Send {
        self.source.referrers(pull, subject, artifact_type)
    }
}

#[cfg(test)]
mod tests {
    use oci_serve::testing::{Sample, Served};

    use super::*;

    #[tokio::test]
    async fn it_is_a_source_of_all_but_what_is_withdrawn() {
        let withdrawals = Withdrawals::default();
        withdrawals.add(&Digest::of("another"), "it mines");
        let served = Served::start(Withholding {
            source: Sample::default(),
            withdrawals: withdrawals.clone(),
        })
        .await;
        served.check().await;

        let digest = Sample::default().digest();
        withdrawals.add(&digest, "it mines");
        for path in ["manifests/1", &format!("manifests/{digest}")] {
            let reply = served.get(path).await;
            assert_eq!(reply.status(), 403);
            assert!(reply.text().await.unwrap().contains("it mines"));
        }
    }
}
