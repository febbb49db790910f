//! Which device a rank takes. The global rank plays no part.

use crate::{Result, Vars, var};

/// The index, among the devices that this process can see, of the one that it should use.
///
/// `DIST_DEVICE` decides if it is set. Otherwise local ranks take the devices in
/// `CUDA_VISIBLE_DEVICES` in turn, so a rank that is shown one device takes index 0; without that
/// variable the index is the local rank. The answer is `None` if no device is visible, or if it
/// depends on a local rank that is not known.
pub fn device_for(local_rank: Option<usize>, vars: &Vars) -> Result<Option<usize>> {
    if let Some(device) = vars.number(var::DEVICE)? {
        return Ok(Some(device));
    }
    let Some(list) = vars.get("CUDA_VISIBLE_DEVICES") else { return Ok(local_rank) };
    // CUDA stops at the first entry that names no device, such as -1 or Slurm's NoDevFiles.
    let names_device = |entry: &&str| {
        entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    Ok(match list.to_string_lossy().split(',').map(str::trim).take_while(names_device).count() {
        0 => None,
        1 => Some(0),
        visible => local_rank.map(|local_rank| local_rank % visible),
    })
}
