//! The latency that the cache's webhook adds to the creation of a pod.
//!
//! The webhook is timed by a client that posts reviews to it.

use anyhow::{Context, Result, ensure};
use kuik_core::{rewrite::POLICY_LABEL, transfer::CACHE_NAME};
use kuik_tests::{
    Local,
    api::text,
    objects::{pod, with},
};
use serde_json::{Value, json};

use super::timing::{Pair, median};

const RUNS: usize = 5;

/// The p99, in milliseconds, of one client that posts to the webhook, and of one that creates pods
/// which the webhook is not called for.
pub async fn p99(local: &Local, image: &str) -> Result<Pair> {
    let api = &local.api;
    let metadata = json!({"generateName": "timed-", "labels": {POLICY_LABEL: "ignore"}});
    let opted_out = with(pod("", "elsewhere", &[image]), "/metadata", metadata);
    // The webhook gets a pod with all the defaults that the API server has filled in by then.
    let defaulted = api.create(opted_out.clone()).await?;
    let review = json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "1",
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "name": "",
            "namespace": "default",
            "operation": "CREATE",
            "userInfo": {},
            "object": with(defaulted, "/metadata/labels", Value::Null),
        },
    });

    let configuration = api.get("MutatingWebhookConfiguration", CACHE_NAME).await?;
    let webhook_url = text(&configuration["webhooks"][0]["clientConfig"]["url"]);
    let pods_url = format!("{}/api/v1/namespaces/default/pods", local.plane.server);
    let mut reviews = Vec::new();
    let mut creates = Vec::new();
    for _ in 0..RUNS {
        reviews.push(p99_of_posts(local, webhook_url, &review).await?);
        creates.push(p99_of_posts(local, &pods_url, &opted_out).await?);
    }
    Ok(Pair {
        ours: median(&reviews),
        peer: median(&creates),
    })
}

/// Has wrk post `body` for three seconds, one request at a time.
async fn p99_of_posts(local: &Local, url: &str, body: &Value) -> Result<f64> {
    let token = &local.plane.token;
    let script = format!(
        "wrk.method = 'POST'\n\
         wrk.body = [==[{body}]==]\n\
         wrk.headers['Content-Type'] = 'application/json'\n\
         wrk.headers['Authorization'] = 'Bearer {token}'\n\
         done = function(_, latency) print('p99 ' .. latency:percentile(99)) end"
    );
    let script = local.sandbox.write("post.lua", script)?;
    let args = ["-t1", "-c1", "-d3s", "-s", &script, url];
    let report = local.sandbox.run("wrk", &args).await?;
    ensure!(!report.contains("Non-2xx"), "{report}");
    let (_, microseconds) = report
        .rsplit_once("p99 ")
        .context("wrk did not run the script")?;
    Ok(microseconds.parse::<f64>()? / 1000.0)
}
