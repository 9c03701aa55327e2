//! `kuik-remote-sync render`: prints a package's objects as the controller would read them.

use std::{fs::File, path::PathBuf, sync::Arc};

use anyhow::{Context, Error, Result, ensure};
use clap::{Args, ValueEnum};
use image_usage::resources::Rules;
use kuik_core::{Digest, yaml};
use registry_access::RegistryFlags;
use serde_json::{Value, json};

use super::{block_on, load, print};
use crate::package::{Release, Text, Values, Variant, is_namespace_name, is_value_name};

#[derive(Args)]
pub struct Flags {
    /// A directory, or an image such as registry.example/packages/web:v1, pulled with Docker's
    /// config.json
    #[arg(value_name = "REF|DIR")]
    source: String,
    /// YAML documents, one JSON List, or a line for each image that its pods pull
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t = Format::Yaml)]
    output: Format,
    /// What ${NAME} stands for. With any, a name that has no value is an error
    #[arg(long = "set", value_name = "NAME=TEXT", value_parser = parse_value)]
    values: Vec<(String, Text)>,
    /// The namespace that every object goes to
    #[arg(long, value_name = "NAME", value_parser = parse_namespace)]
    target_namespace: Option<String>,
    /// For -o images: a file of rules, as in the ConfigMap kuik-image-rules. Repeats
    #[arg(long, value_name = "FILE")]
    image_rules: Vec<PathBuf>,
    #[command(flatten)]
    registries: RegistryFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Yaml,
    Json,
    Images,
}

fn parse_value(argument: &str) -> Result<(String, Text), &'static str> {
    match argument.split_once('=') {
        Some((name, text)) if is_value_name(name) => Ok((name.into(), text.into())),
        _ => Err("it must be NAME=TEXT, with a name of letters, digits and underscores"),
    }
}

fn parse_namespace(name: &str) -> Result<String> {
    ensure!(is_namespace_name(name), "it is not the name of a namespace");
    Ok(name.into())
}

pub fn run(flags: &Flags) -> Result<()> {
    let package = block_on(load::package(&flags.source, &flags.registries))?;
    if let Some(note) = package.note() {
        eprintln!("warning: {note}");
    }
    let values = Values {
        own: flags.values.iter().cloned().collect(),
        ..Values::default()
    };
    let variant = Variant {
        namespace: flags.target_namespace.clone(),
        values: (!flags.values.is_empty()).then_some(values),
    };
    let release =
        Release::new(Digest::of(&flags.source), Arc::new(package), variant).map_err(Error::msg)?;

    let objects = release.objects().iter().map(|object| release.value(object));
    let text = match flags.output {
        Format::Json => {
            let items: Vec<Value> = objects.collect();
            let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
            format!("{list:#}\n")
        }
        Format::Yaml => {
            let documents: Vec<String> = objects
                .map(|object| to_yaml(&object))
                .collect::<Result<_>>()?;
            documents.join("---\n")
        }
        Format::Images => {
            let rules = read_rules(&flags.image_rules)?;
            let images = release.images(&rules).map_err(Error::msg)?;
            images.keys().map(|image| format!("{image}\n")).collect()
        }
    };
    print(&text)
}

fn read_rules(paths: &[PathBuf]) -> Result<Rules> {
    let mut rules = Rules::shipped();
    for path in paths {
        let origin = path.display().to_string();
        let file = File::open(path).and_then(|file| Rules::MAX_FILE.read(file));
        rules.add(&origin, &file.with_context(|| origin.clone())?);
    }
    rules.all_valid()
}

/// serde_yaml writes YAML 1.2, which leaves text such as `yes` bare. Where kubectl would misread
/// that, the object is written as JSON.
fn to_yaml(object: &Value) -> Result<String> {
    let text = serde_yaml::to_string(object)?;
    if let Ok(documents) = yaml::documents(text.as_bytes())
        && let [document] = &documents[..]
        && document.value == *object
    {
        return Ok(text);
    }
    Ok(format!(
        "# In JSON form, which keeps its strings strings.\n{object:#}\n"
    ))
}
