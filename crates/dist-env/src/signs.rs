//! Variables which show that a process is one of several, though they do not make it a rank.
//!
//! Without this check, each process under a launcher that we cannot read would do the whole job by
//! itself, and exit with 0.

use crate::error::Error;
use crate::launcher::{Launcher, Size};
use crate::var::{LAUNCHER, RANK, RENDEZVOUS, WORLD};
use crate::vars::Vars;

/// A variable that suggests peers, in a process that is no rank.
#[derive(Debug, Clone)]
#[doc(hidden)]
pub struct Sign {
    /// Names the variable, and says what to set.
    pub error: Error,
    /// If not, the processes may be meant to work apart, and `error` is only a warning.
    pub is_certain: bool,
}

/// What a value must be to count.
#[derive(Clone, Copy)]
enum Shows {
    Anything,
    AtLeast(usize),
    /// A list of several hosts.
    Several,
}

use Shows::{Anything, AtLeast, Several};

/// The variables of systems whose processes always belong together. The table of launchers adds to them.
const CERTAIN: &[(&str, Shows)] = &[
    ("PMIX_RANK", AtLeast(1)),
    ("PALS_RANKID", AtLeast(1)),
    ("ALPS_APP_PE", AtLeast(1)),
    ("HOROVOD_SIZE", AtLeast(2)),
    ("SM_HOSTS", Several),
    ("AWS_BATCH_JOB_NUM_NODES", AtLeast(2)),
];

/// Those of systems that also run independent tasks, and names that a script may export for another reason.
const LIKELY: &[(&str, Shows)] = &[
    ("JOB_COMPLETION_INDEX", Anything),
    ("PALS_RANKID", Anything),
    ("PRTE_LAUNCHED", Anything),
    ("PBS_NODENUM", AtLeast(1)),
    ("PBS_VNODENUM", AtLeast(1)),
    ("LSF_PM_TASKID", Anything),
    ("AZ_BATCH_NODE_LIST", Several),
    ("TF_CONFIG", Anything),
    ("NODE_RANK", AtLeast(1)),
    ("NNODES", AtLeast(2)),
    (RENDEZVOUS, Anything),
];

impl Shows {
    fn holds(self, value: &str) -> bool {
        match self {
            Anything => true,
            // Either end of a range will do.
            AtLeast(least) => {
                value.split(':').any(|end| end.trim().parse().is_ok_and(|it: usize| it >= least))
            }
            Several => value.contains([',', ';', ' ', '\n']),
        }
    }
}

/// The strongest sign in the variables of a process that is no rank.
pub(crate) fn find(vars: &Vars) -> Option<Sign> {
    let rows = || Launcher::ALL.iter().filter_map(|launcher| launcher.row());
    let of_rows = rows().flat_map(|row| match row.size {
        Size::Count(size) => vec![(size, AtLeast(2)), (row.rank, AtLeast(1))],
        Size::Hosts(hosts) => vec![(hosts, Several), (row.rank, AtLeast(1))],
        Size::Given => vec![],
    });
    let certain = of_rows.chain(CERTAIN.iter().copied()).map(|sign| (sign, true));
    // A launcher that says so outweighs them. But a lone pod that is given a larger `WORLD_SIZE` may be
    // running a script that starts those ranks.
    let is_the_only_one = rows().any(|row| row.read_size(vars) == Ok(Some(1)));
    let likely = LIKELY
        .iter()
        .filter(|_| !is_the_only_one)
        .chain(&[("WORLD_SIZE", AtLeast(2))])
        .map(|&sign| (sign, false));
    let ((name, _), is_certain) = certain.chain(likely).find(|&((name, shows), _)| {
        vars.text(name).ok().flatten().is_some_and(|value| shows.holds(value))
    })?;
    let (is, so) = if is_certain { ("is", "") } else { ("may be", ", so it runs alone") };
    let reason = format!(
        "this process {is} one of several, but its variables give no rank and size{so}; set {RANK}, \
         {WORLD} and {RENDEZVOUS} to join the others, or {LAUNCHER}=none if it is meant to be alone"
    );
    Some(Sign { error: vars.invalid(name, reason), is_certain })
}
