//! Chooses a rank's GPU from its local rank and the variables. The global rank plays no part.

use crate::error::Result;
use crate::var;
use crate::vars::Vars;

/// How many devices `CUDA_VISIBLE_DEVICES` shows, or `None` if it is not set.
#[doc(hidden)]
pub fn visible_devices(vars: &Vars) -> Option<usize> {
    // CUDA stops at the first entry that names no device, such as -1 or Slurm's NoDevFiles.
    let names_device = |entry: &&str| {
        entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    let list = vars.get("CUDA_VISIBLE_DEVICES")?.to_string_lossy();
    Some(list.split(',').map(str::trim).take_while(names_device).count())
}

/// The index in `DIST_DEVICE`, if that is set.
pub(crate) fn chosen_device(vars: &Vars) -> Result<Option<usize>> {
    vars.parse_with(var::DEVICE, |text| {
        text.parse().map_err(|_| "expected the index of a visible device: a whole number, from 0")
    })
}

/// The index, among the devices that this process can see, of the one that it should use.
///
/// `DIST_DEVICE` decides if it is set, except that under our supervisor a rank that is shown one
/// device always takes index 0. Otherwise local ranks take the devices in `CUDA_VISIBLE_DEVICES` in
/// turn; without that variable the index is the local rank. The answer is `None` if no device is
/// visible, or if it depends on a local rank that is not known.
pub fn device_for(local_rank: Option<usize>, vars: &Vars) -> Result<Option<usize>> {
    Ok(match (chosen_device(vars)?, visible_devices(vars)) {
        // The supervisor set `DIST_DEVICE` for the list of devices that it saw. A wrapper script
        // may since have narrowed that list to one device, whose index is then 0.
        (Some(_), Some(1)) if vars.has(var::SUPERVISOR_FD) => Some(0),
        (Some(device), _) => Some(device),
        (None, None) => local_rank,
        (None, Some(0)) => None,
        (None, Some(1)) => Some(0),
        (None, Some(visible)) => local_rank.map(|local_rank| local_rank % visible),
    })
}
