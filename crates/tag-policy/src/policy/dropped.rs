//! How many tags each step of a ranking dropped, with a few of them as examples.

use kuik_core::text::shorten;

const EXAMPLES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Pattern,
    NotSemver,
    Prerelease,
    OutOfRange,
    NotNumber,
    NoBuildTime,
    TooYoung,
    Unreadable,
    LacksPlatform,
    Unsigned,
    Withdrawn,
}

impl Step {
    /// In the order of their declaration, which is that of the ranking.
    const ALL: [Self; 11] = [
        Self::Pattern,
        Self::NotSemver,
        Self::Prerelease,
        Self::OutOfRange,
        Self::NotNumber,
        Self::NoBuildTime,
        Self::TooYoung,
        Self::Unreadable,
        Self::LacksPlatform,
        Self::Unsigned,
        Self::Withdrawn,
    ];

    /// What the tags that it drops are, to follow their count.
    fn phrase(self) -> &'static str {
        match self {
            Self::Pattern => "not matching filterTags.pattern",
            Self::NotSemver => "not semantic versions, which have three numbers, as in 1.2.3",
            Self::Prerelease => "prereleases that the range leaves out",
            Self::OutOfRange => "outside the range",
            Self::NotNumber => {
                "not numbers, which fails a numerical policy unless filterTags leaves them out"
            }
            Self::NoBuildTime => {
                "whose images carry no real build time, as with reproducible builds"
            }
            Self::TooYoung => "younger than minimumAge",
            Self::Unreadable => "that cannot be read",
            Self::LacksPlatform => "without one of requirePlatforms",
            Self::Unsigned => "not signed by a trusted key",
            Self::Withdrawn => "withdrawn",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Dropped {
    /// How many tags there were at the start.
    pub total: usize,
    by_step: [Tally; Step::ALL.len()],
}

#[derive(Clone, Debug, Default)]
struct Tally {
    count: usize,
    examples: Vec<String>,
}

impl Dropped {
    pub fn add(&mut self, step: Step, tag: &str) {
        let tally = &mut self.by_step[step as usize];
        tally.count += 1;
        if tally.examples.len() < EXAMPLES {
            tally.examples.push(shorten(tag, 130).into());
        }
    }

    pub fn count(&self, step: Step) -> usize {
        self.by_step[step as usize].count
    }

    /// Counts every tag that no step has dropped yet under `step`.
    pub fn add_rest(&mut self, step: Step) {
        let dropped: usize = self.by_step.iter().map(|tally| tally.count).sum();
        self.by_step[step as usize].count += self.total.saturating_sub(dropped);
    }

    /// A phrase for each step that dropped something.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for step in Step::ALL {
            let Tally { count, examples } = &self.by_step[step as usize];
            if *count > 0 {
                let more = if *count > examples.len() { ", …" } else { "" };
                lines.push(format!(
                    "{count} {} ({}{more})",
                    step.phrase(),
                    examples.join(", ")
                ));
            }
        }
        lines
    }
}
