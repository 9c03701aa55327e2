//! The images that a command is given: as arguments, and in the files of `-f`.

use std::{collections::HashSet, fs::File, io, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use image_usage::{images::named_by, resources::Rules};
use kuik_core::{ImageRef, bounded::Limit, text, yaml};

use crate::{
    cluster::Cluster,
    flags::{self, Images, WrittenImage},
};

const MAX_FILE: Limit = Limit::mebibytes(64);

/// Each image once, in the order of its first mention.
pub async fn images(cluster: &Cluster, flags: &Images) -> Result<Vec<WrittenImage>> {
    let mut images = flags.images.clone();
    let mut rules = Rules::shipped();
    if !flags.filename.is_empty() {
        rules = cluster.image_rules().await?;
    }
    for path in &flags.filename {
        let found = images_in_file(path, &rules);
        images.extend(found.with_context(|| format!("-f {}", path.display()))?);
    }
    let mut seen = HashSet::new();
    images.retain(|written| seen.insert(written.image.clone()));
    ensure!(!images.is_empty(), "no file names an image");
    Ok(images)
}

fn images_in_file(path: &Path, rules: &Rules) -> Result<Vec<WrittenImage>> {
    let bytes = if path == "-" {
        MAX_FILE.read(io::stdin())?
    } else {
        MAX_FILE.read(File::open(path)?)?
    };
    images_in(&bytes, rules)
}

/// No manifest begins with the name of an image, so the first line tells the two forms apart.
fn images_in(bytes: &[u8], rules: &Rules) -> Result<Vec<WrittenImage>> {
    let text = text::decode(bytes)?;
    let lines = meaningful_lines(&text);
    match lines.first() {
        Some((_, first)) if first.parse::<ImageRef>().is_ok() => lines
            .iter()
            .map(|(number, line)| parse(line, *number))
            .collect(),
        _ => images_in_manifests(bytes, rules),
    }
}

/// Each line with its number, and without its comment.
fn meaningful_lines(text: &str) -> Vec<(usize, &str)> {
    let mut lines = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let (content, _comment) = line.split_once('#').unwrap_or((line, ""));
        let content = content.trim();
        if !content.is_empty() && content != "---" {
            lines.push((index + 1, content));
        }
    }
    lines
}

fn images_in_manifests(bytes: &[u8], rules: &Rules) -> Result<Vec<WrittenImage>> {
    let mut images = Vec::new();
    for document in yaml::documents(bytes)? {
        ensure!(
            document.value.is_object(),
            "line {} is neither an image nor the start of a manifest",
            document.line
        );
        for pod in rules.pods_in(&document.value) {
            for named in named_by(&pod) {
                images.push(parse(&named.written, document.line)?);
            }
        }
    }
    Ok(images)
}

fn parse(name: &str, line: usize) -> Result<WrittenImage> {
    flags::written(name).map_err(|why| {
        let name = text::shorten(name, 300);
        anyhow!("line {line}: {name:?} is not an image: {why}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = "# For the air gap\nnginx:1  # the web\n\nr.example:5000/app:2\n";
    const MANIFESTS: &str = "# Source: web.yaml
---
kind: CronJob
spec: {jobTemplate: {spec: {template: {spec: {containers: [{name: a, image: 'nginx:1'}]}}}}}
---
---
kind: Widget
spec:
  containers:
    - {name: patched}
    - {name: b, image: 'r.example:5000/app:2'}
";

    fn names(text: &str) -> Result<Vec<String>, String> {
        let images =
            images_in(text.as_bytes(), &Rules::shipped()).map_err(|error| error.to_string())?;
        Ok(images.into_iter().map(|image| image.written).collect())
    }

    #[test]
    fn both_forms_give_the_same_however_they_were_saved() {
        for text in [LIST, MANIFESTS] {
            let saved_on_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            for text in [text, &saved_on_windows] {
                assert_eq!(names(text).unwrap(), ["nginx:1", "r.example:5000/app:2"]);
            }
        }
    }

    #[test]
    fn a_bad_name_is_an_error_with_its_line() {
        assert!(
            names("a:1\n\nNot Valid\n")
                .unwrap_err()
                .starts_with("line 3")
        );
        assert!(names("Not Valid\na:1\n").unwrap_err().starts_with("line 1"));
    }
}
