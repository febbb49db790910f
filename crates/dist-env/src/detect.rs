//! Chooses among the launchers that left variables, and records why.
//!
//! A launcher that runs inside another keeps the outer one's variables, so a process may have the
//! variables of several. The first in [`Launcher::ALL`] is chosen. A fault in its variables is an
//! error. A fault in a later launcher's is not, since those variables describe some other process.

use crate::contract::{Contract, Warning};
use crate::device::device_for;
use crate::error::Result;
use crate::launcher::Launcher;
use crate::launchers::{self, Candidate, ReadOutcome};
use crate::meeting::Meeting;
use crate::settings::Settings;
use crate::signs::{self, Sign};
use crate::var;
use crate::vars::Vars;

impl Contract {
    /// The contract in `vars`, or `None` if they describe no rank.
    ///
    /// A half-set or contradictory contract is an error, never `None`. So are the variables of a system
    /// that starts several processes and gives them no contract.
    pub fn detect(vars: &Vars) -> Result<Option<Self>> {
        Self::detect_with(vars, &Settings::from_vars(vars)?)
    }

    /// Like [`detect`](Self::detect), with settings that the caller has merged with its own, as in
    /// `Settings::from_vars(vars)?.or(configured)`.
    pub fn detect_with(vars: &Vars, settings: &Settings) -> Result<Option<Self>> {
        Ok(Detection::run(vars, settings)?.check()?.contract)
    }
}

/// A contract, or the lack of one, with the reasons for it.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Detection {
    /// The contract, or `None` if this process is no rank.
    pub contract: Option<Contract>,
    /// A sentence for each launcher that left variables: why it was chosen or ignored.
    pub reasons: Vec<String>,
    /// Without a contract, what suggests that this process has peers all the same.
    pub sign: Option<Sign>,
}

impl Detection {
    /// Chooses a launcher, and keeps the reasons.
    pub fn run(vars: &Vars, settings: &Settings) -> Result<Self> {
        let forced = vars.parse_with(var::LAUNCHER, |text| {
            let named = (!text.eq_ignore_ascii_case("none")).then(|| text.parse::<Launcher>());
            named.transpose().map_err(|expected| format!("{expected}, none"))
        })?;
        let mut reasons = Vec::new();
        let candidate = match forced {
            None => choose(vars, settings, &mut reasons)?,
            Some(None) => {
                reasons.push(format!("{}=none: every launcher is ignored", var::LAUNCHER));
                None
            }
            Some(Some(launcher)) => {
                let candidate = read_forced(launcher, vars, settings)?;
                reasons.push(format!("{launcher}: chosen by {}", var::LAUNCHER));
                Some(candidate)
            }
        };
        if reasons.is_empty() {
            reasons.push("no launcher's variables are set".into());
        }
        let contract =
            candidate.map(|candidate| apply_settings(candidate, vars, settings)).transpose()?;
        let sign = (forced.is_none() && contract.is_none()).then(|| signs::find(vars)).flatten();
        Ok(Self { contract, reasons, sign })
    }

    /// Fails if the sign is certain. One that is left is a warning.
    pub fn check(self) -> Result<Self> {
        match self.sign {
            Some(Sign { error, is_certain: true }) => Err(error),
            _ => Ok(self),
        }
    }
}

/// Reads the launcher that `DIST_LAUNCHER` names. It is an error if that one describes no rank.
fn read_forced(launcher: Launcher, vars: &Vars, settings: &Settings) -> Result<Box<Candidate>> {
    match launchers::read(launcher, vars, settings)? {
        ReadOutcome::Rank(candidate) => Ok(candidate),
        ReadOutcome::Absent => Err(vars.missing(launchers::rank_variable(launcher), var::LAUNCHER)),
        ReadOutcome::NoRank(why) => Err(vars.invalid(var::LAUNCHER, why)),
        ReadOutcome::Partial { error, .. } => Err(error),
    }
}

/// Picks the first launcher that describes a rank, and adds to `reasons` a sentence for each
/// launcher that left variables.
fn choose(
    vars: &Vars,
    settings: &Settings,
    reasons: &mut Vec<String>,
) -> Result<Option<Box<Candidate>>> {
    let mut chosen: Option<Box<Candidate>> = None;
    let mut partial = None;
    for &launcher in Launcher::ALL {
        match (launchers::read(launcher, vars, settings), &mut chosen) {
            (Ok(ReadOutcome::Absent), _) => {}
            (Ok(ReadOutcome::NoRank(why)), _) => reasons.push(format!("{launcher}: {why}")),
            (Err(error), None) => return Err(error),
            (Ok(ReadOutcome::Partial { error, world }), None) => {
                reasons.push(format!("{launcher}: passed over, as {error}"));
                partial = Some((error, world));
            }
            (Err(error) | Ok(ReadOutcome::Partial { error, .. }), Some(_)) => {
                reasons.push(format!("{launcher}: passed over, and faulty ({error})"));
            }
            (Ok(ReadOutcome::Rank(candidate)), None) => {
                reasons.push(format!(
                    "{launcher}: believed, from {}",
                    describe_variables(launcher, vars)
                ));
                chosen = Some(candidate);
            }
            (Ok(ReadOutcome::Rank(other)), Some(candidate)) => {
                let first = &mut candidate.contract;
                let (chosen, other_world) = (first.launcher, other.contract.world_at_least());
                reasons.push(format!(
                    "{launcher}: passed over with its world of {other_world}, as {chosen} comes first"
                ));
                // The supervisor leaves a node's variables to its ranks, which may read them.
                if chosen == Launcher::Distworld && launcher.starts_nodes() {
                    first.is_started_by_node = true;
                } else if let Some(chosen_world) = first.world.filter(|&world| world < other_world)
                {
                    let other = launcher;
                    first.warnings.push(Warning::Nested {
                        chosen,
                        chosen_world,
                        other,
                        other_world,
                    });
                }
            }
        }
    }
    // A partial set of variables is harmless only beside a chosen launcher that agrees with it on
    // the world's size.
    match (partial, &chosen) {
        (Some((error, _)), None) => Err(error),
        (Some((error, Some(world))), Some(candidate))
            if candidate.contract.world.is_some_and(|actual| actual != world) =>
        {
            Err(error)
        }
        _ => Ok(chosen),
    }
}

/// Lists those of the launcher's variables that are set, as `NAME="value"`.
fn describe_variables(launcher: Launcher, vars: &Vars) -> String {
    let set = launchers::variables(launcher).into_iter().filter(|name| vars.has(name));
    set.map(|name| format!("{name}={:?}", vars.display_value(name))).collect::<Vec<_>>().join(" ")
}

/// Completes the chosen launcher's contract with what no launcher decides: the user's rendezvous,
/// job id and seed, and the device.
fn apply_settings(candidate: Box<Candidate>, vars: &Vars, settings: &Settings) -> Result<Contract> {
    let Candidate { mut contract, meeting } = *candidate;
    if contract.world == Some(1) {
        (contract.local_rank, contract.local_world) = (Some(0), Some(1));
    } else if let Some(rendezvous) = &settings.rendezvous {
        contract.meeting = Meeting::At(rendezvous.clone());
    } else {
        contract.meeting = meeting?;
    }
    contract.job_id = settings.job_id.clone().or(contract.job_id);
    contract.seed = settings.seed;
    contract.device = device_for(contract.local_rank, vars)?;
    Ok(contract)
}
