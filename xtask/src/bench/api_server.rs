//! What several benchmarks do with the API server: load it, time a pod, and read its counters.

use anyhow::{Context, Result};
use controller_kit::API_REQUESTS_AT_ONCE;
use futures::{StreamExt, TryStreamExt, stream};
use kuik_tests::{api::Api, objects::retained};
use serde_json::Value;

use super::timing::seconds;

const WRITE_VERBS: [&str; 5] = ["POST", "PUT", "PATCH", "APPLY", "DELETE"];

/// Does `work` for each item, as many at once as a controller makes requests.
pub async fn for_each<I, T>(
    items: impl IntoIterator<Item = I>,
    work: impl AsyncFn(I) -> Result<T>,
) -> Result<()> {
    stream::iter(items)
        .map(Ok)
        .try_for_each_concurrent(API_REQUESTS_AT_ONCE, async |item| {
            work(item).await?;
            Ok(())
        })
        .await
}

/// Has the cache keep an image, and waits until it is ready.
pub async fn retain(api: &Api, name: &str, image: &str) -> Result<()> {
    api.create(retained(name, image)).await?;
    api.phase("CachedImage", name, "Ready").await?;
    Ok(())
}

/// The sum of the API server's series that start with `name` and whose labels `select` takes.
pub async fn sum_of_series(api: &Api, name: &str, select: impl Fn(&str) -> bool) -> Result<f64> {
    let page = api.kubectl(&["get", "--raw=/metrics"]).await?;
    sum_in_page(&page, name, select)
}

/// The same for any page of metrics.
pub fn sum_in_page(page: &str, name: &str, select: impl Fn(&str) -> bool) -> Result<f64> {
    page.lines()
        .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '))
        .filter(|(labels, _)| select(labels))
        .filter_map(|(_, value)| value.parse::<f64>().ok())
        .reduce(|sum, value| sum + value)
        .context("there is no such series")
}

/// How many of the writes that the API server has seen have labels that `select` takes.
pub async fn count_writes(api: &Api, select: impl Fn(&str) -> bool) -> Result<f64> {
    let is_counted = |labels: &str| {
        let has_verb = |verb| labels.contains(&format!("verb=\"{verb}\""));
        WRITE_VERBS.into_iter().any(has_verb) && select(labels)
    };
    sum_of_series(api, "apiserver_request_total{", is_counted).await
}

/// The seconds from a pod's creation until it runs.
pub async fn time_to_run(api: &Api, pod: Value) -> Result<f64> {
    let name = pod["metadata"]["name"].clone();
    let mut changes = api.watch("Pod").await?;
    let is_running =
        |seen: &Value| seen["metadata"]["name"] == name && seen["status"]["phase"] == "Running";
    seconds(async {
        api.create(pod).await?;
        changes.until(is_running).await
    })
    .await
}
