//! Chooses among the launchers that left variables, and records why.
//!
//! An inner launcher keeps the outer one's variables, so several may speak at once. The first in
//! [`Launcher::ALL`] is believed. A fault in its variables is an error; a fault in a later one's
//! is not, since those describe some other process.

use crate::contract::{Contract, Launcher, Warning};
use crate::device::device_for;
use crate::error::Result;
use crate::launchers::{self, Claim, Reading};
use crate::meeting::Meeting;
use crate::settings::Settings;
use crate::var;
use crate::vars::Vars;

impl Contract {
    /// The contract in `vars`, or `None` if they describe no rank.
    ///
    /// A half-set or contradictory contract is an error, never `None`.
    pub fn detect(vars: &Vars) -> Result<Option<Self>> {
        Self::detect_with(vars, &Settings::from_vars(vars)?)
    }

    /// Like [`detect`](Self::detect), with settings that the caller has merged with its own, as in
    /// `Settings::from_vars(vars)?.or(configured)`.
    pub fn detect_with(vars: &Vars, settings: &Settings) -> Result<Option<Self>> {
        Ok(Detection::run(vars, settings)?.contract)
    }
}

/// A contract, or the lack of one, with the reasons for it.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Detection {
    /// The contract, or `None` if this process is no rank.
    pub contract: Option<Contract>,
    /// A sentence for each launcher that left variables: why it was believed or passed over.
    pub reasons: Vec<String>,
}

impl Detection {
    /// Does the work of [`Contract::detect_with`], and keeps the reasons.
    pub fn run(vars: &Vars, settings: &Settings) -> Result<Self> {
        let forced = vars.parse_with(var::LAUNCHER, |text| {
            let named = (!text.eq_ignore_ascii_case("none")).then(|| text.parse::<Launcher>());
            named.transpose().map_err(|expected| format!("{expected}, none"))
        })?;
        let mut reasons = Vec::new();
        let claim = match forced {
            None => choose(vars, settings, &mut reasons)?,
            Some(None) => {
                reasons.push(format!("{}=none: every launcher is ignored", var::LAUNCHER));
                None
            }
            Some(Some(launcher)) => {
                let claim = insist(launcher, vars, settings)?;
                reasons.push(format!("{launcher}: chosen by {}", var::LAUNCHER));
                Some(claim)
            }
        };
        if reasons.is_empty() {
            reasons.push("no launcher's variables are set".into());
        }
        let contract = claim.map(|claim| complete(claim, vars, settings)).transpose()?;
        Ok(Self { contract, reasons })
    }
}

fn insist(launcher: Launcher, vars: &Vars, settings: &Settings) -> Result<Box<Claim>> {
    match launchers::read(launcher, vars, settings)? {
        Reading::Rank(claim) => Ok(claim),
        Reading::Absent => Err(vars.missing(launchers::rank_variable(launcher), var::LAUNCHER)),
        Reading::NoRank(why) => Err(vars.invalid(var::LAUNCHER, why)),
        Reading::Fragment { error, .. } => Err(error),
    }
}

fn choose(
    vars: &Vars,
    settings: &Settings,
    reasons: &mut Vec<String>,
) -> Result<Option<Box<Claim>>> {
    let mut chosen: Option<Box<Claim>> = None;
    let mut fragment = None;
    for &launcher in Launcher::ALL {
        match (launchers::read(launcher, vars, settings), &mut chosen) {
            (Ok(Reading::Absent), _) => {}
            (Ok(Reading::NoRank(why)), _) => reasons.push(format!("{launcher}: {why}")),
            (Err(error), None) => return Err(error),
            (Ok(Reading::Fragment { error, world }), None) => {
                reasons.push(format!("{launcher}: passed over, as {error}"));
                fragment = Some((error, world));
            }
            (Err(error) | Ok(Reading::Fragment { error, .. }), Some(_)) => {
                reasons.push(format!("{launcher}: passed over, and faulty ({error})"));
            }
            (Ok(Reading::Rank(claim)), None) => {
                reasons.push(format!("{launcher}: believed, from {}", evidence(launcher, vars)));
                chosen = Some(claim);
            }
            (Ok(Reading::Rank(other)), Some(claim)) => {
                let first = &mut claim.contract;
                let (chosen, other_world) = (first.launcher, other.contract.world_at_least());
                reasons.push(format!(
                    "{launcher}: passed over with its world of {other_world}, as {chosen} comes first"
                ));
                if let Some(chosen_world) = first.world.filter(|&world| world < other_world) {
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
    match (fragment, &chosen) {
        (Some((error, _)), None) => Err(error),
        (Some((error, Some(world))), Some(claim))
            if claim.contract.world.is_some_and(|actual| actual != world) =>
        {
            Err(error)
        }
        _ => Ok(chosen),
    }
}

fn evidence(launcher: Launcher, vars: &Vars) -> String {
    let set = launchers::variables(launcher).iter().filter(|name| vars.has(name));
    set.map(|name| format!("{name}={:?}", vars.shown(name))).collect::<Vec<_>>().join(" ")
}

/// Adds what holds under every launcher.
fn complete(claim: Box<Claim>, vars: &Vars, settings: &Settings) -> Result<Contract> {
    let Claim { mut contract, meeting } = *claim;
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
