//! Renders the charts of the checkout.

use anyhow::Result;
use serde_json::Value;

use crate::{controller::documents, sandbox::Sandbox};

/// The path of one controller's chart or, without one, of the chart of all five.
pub fn chart(controller: Option<&str>) -> String {
    let mut path = crate::workspace().join("charts/kuik");
    if let Some(controller) = controller {
        path.push(format!("charts/kuik-{controller}"));
    }
    path.display().to_string()
}

/// The objects that a chart installs with these values.
pub async fn template(sandbox: &Sandbox, chart: &str, values: &Value) -> Result<Vec<Value>> {
    let mut objects = render(sandbox, "helm", chart, values).await?;
    objects.retain(|object| !is_hook(object));
    Ok(objects)
}

/// The objects that it makes when it is uninstalled.
pub async fn hooks(sandbox: &Sandbox, chart: &str, values: &Value) -> Result<Vec<Value>> {
    let mut objects = render(sandbox, "helm", chart, values).await?;
    objects.retain(is_hook);
    Ok(objects)
}

fn is_hook(object: &Value) -> bool {
    object["metadata"]["annotations"]["helm.sh/hook"].is_string()
}

/// All that one version of `helm` renders.
pub async fn render(
    sandbox: &Sandbox,
    helm: &str,
    chart: &str,
    values: &Value,
) -> Result<Vec<Value>> {
    let values = sandbox.write("values.json", values.to_string())?;
    let args = ["template", "kuik", chart, "--values", &values];
    documents(&sandbox.run(helm, &args).await?)
}
