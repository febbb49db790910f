//! `distworld doctor`: checks this machine and, under a launcher, the paths between its hosts.

mod job;
mod machine;
mod optional;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;

use dist_env::{Detection, Settings, Vars};
use serde::{Deserialize, Serialize};

/// Check this machine; under a launcher, also every pair of the job's hosts
///
/// Exits with 1 if it finds a problem. A note is no problem: it says what is absent or slow.
#[derive(clap::Args)]
pub struct Args {}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Level {
    Ok,
    Note,
    Problem,
}

/// One line of the report, and what to do about it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Finding {
    level: Level,
    topic: String,
    text: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(topic: &str, text: impl fmt::Display) -> Self {
        Self { level: Level::Ok, topic: topic.into(), text: text.to_string(), fix: None }
    }

    fn note(topic: &str, text: impl fmt::Display, fix: &str) -> Self {
        Self { level: Level::Note, fix: Some(fix.into()), ..Self::ok(topic, text) }
    }

    fn problem(topic: &str, text: impl fmt::Display, fix: &str) -> Self {
        Self { level: Level::Problem, ..Self::note(topic, text, fix) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Problem => "PROBLEM",
        };
        writeln!(f, "{level:<8}{:<15}{}", self.topic, self.text)?;
        self.fix.iter().try_for_each(|fix| writeln!(f, "{:23}fix: {fix}", ""))
    }
}

pub fn main(_: Args) -> anyhow::Result<ExitCode> {
    let vars = Vars::from_process();
    let findings = match crate::env::detect(&vars) {
        Ok((settings, Detection { contract: Some(contract), .. })) => {
            job::check(&contract, &settings, &vars)
        }
        Ok((settings, detection)) => {
            let none = format!("none ({})", detection.reasons.join("; "));
            let launcher = match detection.sign {
                Some(sign) => Finding::note("launcher", none, &sign.error.to_string()),
                None => Finding::ok("launcher", none),
            };
            [vec![launcher], machine::check(None, &settings, &vars)].concat()
        }
        Err(error) => {
            let fix = format!("correct {}; `distworld env` shows what is set", error.variable());
            let launcher = Finding::problem("launcher", error, &fix);
            [vec![launcher], machine::check(None, &Settings::default(), &vars)].concat()
        }
    };
    // One write, so that the reports of several ranks do not mix.
    let report: String = findings.iter().map(Finding::to_string).collect();
    std::io::stdout().write_all(report.as_bytes())?;
    let is_healthy = findings.iter().all(|finding| finding.level != Level::Problem);
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
