//! Reads the errors of calls to the API server.

/// What went wrong in a call to the API server, without the debug dump that `kube` appends.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.trim().into(),
        // Serde quotes the value that it trips over, which may be part of a Secret.
        kube::Error::SerdeError(_) => "the API server's reply could not be read".into(),
        other => kuik_core::text::root_cause(other),
    }
}

/// Like [`describe`], for an error that may also have another cause.
pub fn explain(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(api_error) => describe(api_error),
        None => format!("{error:#}"),
    }
}

/// Whether the API server answered with the given HTTP status.
pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// Turns a 404 into `None`: the object does not exist or, for a list, its kind is not installed.
///
/// Every other failure stays an error, because it says nothing about what is there.
pub fn if_found<T>(outcome: kube::Result<T>) -> kube::Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if has_code(&error, 404) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether the API server has turned a write down, as Pod Security or a webhook does. To send the same
/// again does not help.
pub fn is_rejection(error: &kube::Error) -> bool {
    [400, 403, 422]
        .into_iter()
        .any(|code| has_code(error, code))
}
