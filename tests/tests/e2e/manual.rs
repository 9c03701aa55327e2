//! The manual's examples work, and its links lead somewhere.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use anyhow::{Context, Result, ensure};
use kuik_tests::{
    api::text,
    control_plane::ControlPlane,
    controller::{documents, kustomize},
    helm, manual,
    sandbox::Sandbox,
    workspace,
};
use serde_json::Value;

fn pages() -> Result<Vec<PathBuf>> {
    let mut pages = Vec::new();
    for directory in [workspace(), workspace().join("docs")] {
        for entry in fs::read_dir(directory)? {
            pages.push(entry?.path());
        }
    }
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.sort();
    Ok(pages)
}

/// The objects that a block stands for. It holds manifests, a kustomization or Helm values.
async fn objects_of(sandbox: &Sandbox, block: &str) -> Result<Vec<Value>> {
    let documents = documents(block)?;
    let first = documents.first().context("it is empty")?;
    if first["kind"].is_string() {
        return Ok(documents);
    }
    if first["resources"].is_array() {
        let directory = sandbox.path("overlay");
        fs::create_dir(&directory)?;
        fs::write(directory.join("kustomization.yaml"), block)?;
        return kustomize(sandbox, &directory.to_string_lossy()).await;
    }
    let mut objects = helm::template(sandbox, &helm::chart(None), first).await?;
    // Prometheus Operator's definitions are not at hand.
    objects.retain(|object| !text(&object["apiVersion"]).starts_with("monitoring.coreos.com"));
    Ok(objects)
}

#[tokio::test]
async fn every_yaml_block_is_accepted_by_a_real_api_server() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let plane = ControlPlane::api_only(&sandbox).await?;
    let api = &plane.api;
    // The manual has the checkout beside the reader's own overlay.
    symlink(workspace(), sandbox.directory().join("kuik"))?;
    let mut installation = kustomize(&sandbox, "kustomize/overlays/all").await?;
    let is_definition = |object: &Value| object["kind"] == "CustomResourceDefinition";
    installation.retain(|object| is_definition(object) || object["kind"] == "Namespace");
    api.apply(&installation).await?;
    api.until_established().await?;

    let mut applied = 0;
    for page in pages()? {
        let content = fs::read_to_string(&page)?;
        for block in manual::blocks(&content) {
            ensure!(
                !block.language.is_empty(),
                "a block of {page:?} has no language"
            );
            // A package has no values yet. The scenario of its guide applies it.
            if block.language != "yaml" || block.introduction.contains("Save this as `package/") {
                continue;
            }
            let apply = async {
                let mut objects = objects_of(&sandbox, block.content).await?;
                // A claim cannot be changed from one example to the next.
                objects.retain(|object| {
                    !is_definition(object) && object["kind"] != "PersistentVolumeClaim"
                });
                api.apply(&objects).await
            };
            let context = || format!("in {page:?}:\n{}", block.content);
            apply.await.with_context(context)?;
            applied += 1;
        }
    }
    assert!(applied >= 12, "only {applied} blocks were found");
    Ok(())
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase();
    let mut anchor = words.replace(' ', "-");
    anchor.retain(|character| character.is_alphanumeric() || "-_".contains(character));
    anchor
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() -> Result<()> {
    let mut broken = Vec::new();
    for page in pages()? {
        let content = fs::read_to_string(&page)?;
        for rest in content.split("](").skip(1) {
            let (link, _) = rest.split_once(')').context("a link is not closed")?;
            if link.starts_with("https://") {
                continue;
            }
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.clone(),
                _ => page.with_file_name(file),
            };
            let has_heading = |text: String| {
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                headings.any(|heading| anchor(heading) == wanted)
            };
            let leads_somewhere = match wanted {
                "" => target.exists(),
                _ => fs::read_to_string(target).is_ok_and(has_heading),
            };
            if !leads_somewhere {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    Ok(())
}
