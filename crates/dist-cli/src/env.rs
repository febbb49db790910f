//! `distworld env`: shows what the launcher told this process, and why that launcher was chosen.
//! Connects to nothing.

use std::borrow::Cow;
use std::io::Write;
use std::process::ExitCode;

use dist_env::{Detection, Settings, Vars, var};
use serde_json::{Value, json};

/// Show the rank that this process would have, and why; connects to nothing
#[derive(clap::Args)]
pub struct Args {
    /// Print one line of JSON. Its `meeting`, `reasons` and `warnings` are prose, whose wording may change
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let vars = Vars::from_process();
    let (settings, Detection { contract, reasons, sign, .. }) =
        detect(&vars).inspect_err(|_| {
            if !args.json {
                let _ = std::io::stdout().write_all(set_variables(&vars).trim_start().as_bytes());
            }
        })?;
    let contract = contract.as_ref();

    let job_id = contract.map_or(settings.job_id.as_ref(), |found| found.job_id.as_ref());
    let facts = [
        ("launcher", json!(contract.map(|found| found.launcher.name()))),
        ("rank", json!(contract.map(|found| found.rank))),
        ("world", json!(contract.and_then(|found| found.world))),
        ("local_rank", json!(contract.and_then(|found| found.local_rank))),
        ("local_world", json!(contract.and_then(|found| found.local_world))),
        ("node", json!(contract.and_then(|found| found.node))),
        ("job_id", json!(job_id.map(ToString::to_string))),
        ("device", json!(contract.and_then(|found| found.device))),
        ("seed", json!(settings.seed)),
        ("meeting", json!(contract.map(|found| found.meeting.to_string()))),
    ];
    let warnings = contract.iter().flat_map(|found| &found.warnings).map(ToString::to_string);
    let warnings = warnings.chain(sign.map(|sign| sign.error.to_string()));
    let unknown = |name| format!("{name:?} is set, but distworld has no such variable");
    let warnings: Vec<_> = warnings.chain(unknown_variables(&vars).map(unknown)).collect();

    let report = if args.json {
        let lists = [("reasons", json!(reasons)), ("warnings", json!(warnings))];
        format!("{}\n", Value::from_iter(facts.into_iter().chain(lists)))
    } else {
        table(&facts, &reasons) + &set_variables(&vars)
    };
    // One write each, so that the lines of several ranks do not mix.
    std::io::stdout().write_all(report.as_bytes())?;
    for warning in warnings {
        std::io::stderr().write_all(format!("distworld: warning: {warning}\n").as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn detect(vars: &Vars) -> Result<(Settings, Detection), dist_env::Error> {
    let settings = Settings::from_vars(vars)?;
    let detection = Detection::run(vars, &settings)?.check()?;
    Ok((settings, detection))
}

fn table(facts: &[(&str, Value)], reasons: &[String]) -> String {
    let is_rank = !facts[0].1.is_null();
    let mut lines = Vec::new();
    if !is_rank {
        lines.push("This process is no rank: init() would give a world of one.".to_owned());
    }
    for (name, value) in facts {
        let value = match value {
            Value::Null if !is_rank => continue,
            Value::Null => "-".to_owned(),
            Value::String(text) => text.clone(),
            number => number.to_string(),
        };
        lines.push(format!("{:<12} {value}", name.replace('_', " ")));
    }
    lines.push("\nWhy:".into());
    lines.extend(reasons.iter().map(|reason| format!("  {reason}")));
    lines.join("\n") + "\n"
}

fn set_variables(vars: &Vars) -> String {
    let set = var::ALL.iter().map(|known| known.name).filter(|name| vars.get(name).is_some());
    let lines: String =
        set.map(|name| format!("  {name}={:?}\n", vars.display_value(name))).collect();
    if lines.is_empty() { lines } else { format!("\nSet:\n{lines}") }
}

/// The `DIST_*` variables that are set but that distworld does not define. They are reported
/// because a misspelt setting is otherwise ignored in silence.
pub fn unknown_variables(vars: &Vars) -> impl Iterator<Item = Cow<'_, str>> {
    let names = vars.iter().map(|(name, _)| name.to_string_lossy());
    names
        .filter(|name| name.starts_with("DIST_") && var::ALL.iter().all(|known| known.name != name))
}
