//! How much of the store each namespace may take.

use controller_kit::{
    Process,
    watch::{Cache, Key},
};
use k8s_openapi::api::core::v1::Namespace;
use kuik_core::text::shorten;

/// On a Namespace: its limit, such as `20Gi`.
const LIMIT_ANNOTATION: &str = "kuik.enix.io/cache-limit";

pub struct NamespaceLimits {
    /// The limit of each namespace that has the annotation, or what is wrong with that.
    pub annotated: Cache<Result<u64, String>>,
    default: Option<u64>,
}

/// Reads a size as Kubernetes spells it.
pub fn bytes(text: &str) -> Result<u64, &'static str> {
    text.parse::<bytesize::ByteSize>()
        .map(|size| size.0)
        .map_err(|_| "write a number of bytes, such as 500Mi or 45Gi")
}

impl NamespaceLimits {
    pub(super) fn new(default: Option<u64>) -> Self {
        Self {
            annotated: Cache::default(),
            default,
        }
    }

    pub(super) fn watch(&self, process: &Process) {
        self.annotated
            .watch_metadata::<Namespace>(process, |metadata| {
                let text = metadata.annotations?.remove(LIMIT_ANNOTATION)?;
                Some(bytes(text.trim()).map_err(|advice| {
                    let text = shorten(&text, 50);
                    format!("{LIMIT_ANNOTATION} is {text:?}, so the default holds; {advice}")
                }))
            });
    }

    pub fn of(&self, namespace: &str) -> Option<u64> {
        match self.annotated.get(&Key::global(namespace)).as_deref() {
            Some(Ok(limit)) => Some(*limit),
            Some(Err(_)) | None => self.default,
        }
    }

    /// What is wrong with a namespace's annotation.
    pub fn problem_of(&self, namespace: &str) -> Option<String> {
        let annotated = self.annotated.get(&Key::global(namespace))?;
        annotated.as_ref().clone().err()
    }
}
