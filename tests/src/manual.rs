//! Reads the fenced blocks of the manual, so that tests can do what it says.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use regex::Regex;

use crate::{
    api::Api,
    eventually,
    sandbox::{self, Output},
};

/// What differs from one run to the next: dates, digests, sizes and ages.
static VARYING: LazyLock<Regex> = LazyLock::new(|| {
    let kinds = [
        r"\d{4}-\d\d-\d\d[ T][\d:]+Z?",
        r"\b[0-9a-f]{12,}",
        r"\b[\d.]+ ([KMG]i)?B\b",
        r"\b\d+[smhd]( ?\d+[sm])*\b",
    ];
    Regex::new(&kinds.join("|")).expect("it is a valid pattern")
});

/// One fenced block.
pub struct Block<'a> {
    /// The word after the opening fence, such as `yaml`.
    pub language: &'a str,
    /// What stands between the fences.
    pub content: &'a str,
    /// The text between the last block and this one.
    pub introduction: &'a str,
}

/// The blocks of a page, in order.
pub fn blocks(page: &str) -> Vec<Block<'_>> {
    let parts: Vec<_> = page.split("```").collect();
    let mut blocks = Vec::new();
    for pair in parts.chunks_exact(2) {
        let (language, content) = pair[1].split_once('\n').unwrap_or_default();
        blocks.push(Block {
            language,
            content,
            introduction: pair[0],
        });
    }
    blocks
}

/// Runs a line of the manual in a shell that has the tools and kuik's binaries.
pub async fn run(api: &Api, directory: &Path, line: &str) -> Result<Output> {
    let mut command = api.sandbox.command("sh")?;
    let programs = [crate::tools::bin(), crate::binaries::directory()?];
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = programs.into_iter().chain(std::env::split_paths(&path));
    command.env("PATH", std::env::join_paths(path)?);
    command.env("KUBECONFIG", &api.kubeconfig);
    command.args(["-c", line]).current_dir(directory);
    sandbox::output(command).await
}

/// A page of steps, whose commands are run and whose output is compared with what it shows.
pub struct Guide {
    text: String,
    /// The reader's working directory.
    pub directory: PathBuf,
}

impl Guide {
    /// Reads a page of `docs`, with the test's own names in the place of the examples'.
    pub fn read(api: &Api, page: &str, replacements: &[(&str, &str)]) -> Result<Self> {
        let mut text = fs::read_to_string(crate::workspace().join("docs").join(page))?;
        for (example, actual) in replacements {
            ensure!(text.contains(example), "{page} has no {example}");
            text = text.replace(example, actual);
        }
        let directory = api.sandbox.path("reader");
        fs::create_dir(&directory)?;
        Ok(Self { text, directory })
    }

    /// Runs each command after a `$` in the step of this number. A command is repeated until it prints
    /// each line that is shown, in which `…` stands for anything.
    pub async fn follow(&self, api: &Api, step: u8) -> Result<()> {
        let mut sections = self.text.split("\n## ");
        let section = sections.find(|section| section.starts_with(&format!("{step}. ")));
        let mut transcript = String::new();
        for block in blocks(section.with_context(|| format!("there is no step {step}"))?) {
            if block.language == "console" {
                transcript += &format!("\n{}", block.content);
            }
        }
        ensure!(transcript.contains("\n$ "), "step {step} has no command");
        for exchange in transcript.split("\n$ ").skip(1) {
            let (line, shown) = exchange.split_once('\n').unwrap_or((exchange, ""));
            eventually(line, async || {
                let output = run(api, &self.directory, line).await?;
                let printed = format!("{}{}", output.stdout, output.stderr);
                // The plugin exits with 1 when it has found a problem, which the guide then shows.
                let has_found_problem = output.code == 1 && line.starts_with("kubectl kuik");
                ensure!(output.code == 0 || has_found_problem, "{output:?}");
                match first_missing_line(shown, &printed) {
                    Some(missing) => anyhow::bail!("{missing:?} is not in:\n{printed}"),
                    None => Ok(()),
                }
            })
            .await?;
        }
        Ok(())
    }
}

fn first_missing_line<'a>(shown: &'a str, printed: &str) -> Option<&'a str> {
    let comparable = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        VARYING.replace_all(&words.join(" "), "#").into_owned()
    };
    let printed: Vec<_> = printed.lines().map(comparable).collect();
    let mut lines = shown.lines().filter(|line| !line.trim().is_empty());
    lines.find(|line| {
        let pattern = regex::escape(&comparable(line)).replace('…', ".*");
        let pattern = Regex::new(&format!("^{pattern}$"));
        !pattern.is_ok_and(|pattern| printed.iter().any(|line| pattern.is_match(line)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_and_widths_may_differ_from_what_is_shown_and_counts_may_not() {
        let printed = "NAME   PODS   AGE\nweb    2      5s\nfailed: no route\n";
        assert_eq!(first_missing_line("web 2 3m 4s\nfailed: …", printed), None);
        assert_eq!(first_missing_line("web 1 5s", printed), Some("web 1 5s"));
    }
}
