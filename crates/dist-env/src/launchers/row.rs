//! Reads the variables of a launcher that is a [`Row`] of the table.

use super::{
    ReadOutcome, check_size, identity, pmix_or_one_host, read_endpoint, read_local, read_size,
};
use crate::contract::Contract;
use crate::error::{ParseError, Result};
use crate::launcher::{Launcher, Meets, NONE, Row, Size};
use crate::meeting::{Meeting, Rendezvous, parse_host};
use crate::settings::JobId;
use crate::var;
use crate::vars::Vars;

impl Size {
    pub(crate) fn variable(self) -> &'static str {
        match self {
            Self::Count(name) | Self::Hosts(name) => name,
            Self::Given => var::WORLD,
        }
    }
}

impl Row {
    pub(super) fn variables(&self) -> Vec<&'static str> {
        let all = [self.rank, self.size.variable(), self.local_rank, self.local_size];
        all.into_iter().filter(|&name| name != NONE).collect()
    }

    /// Variables that do not add up to a rank are no error here. `signs` judges what they mean.
    pub(super) fn read(
        &self,
        launcher: Launcher,
        vars: &Vars,
        use_pmi: bool,
    ) -> Result<ReadOutcome> {
        let size_name = self.size.variable();
        let (rank, size) = (vars.number(self.rank)?, self.read_size(vars)?);
        let Some(rank) = rank else { return Ok(ReadOutcome::Absent) };
        let Some(size) = size else {
            return Ok(ReadOutcome::NoRank(format!("no rank, as {size_name} gives no size")));
        };
        let mut contract = identity(launcher, vars, (self.rank, rank), (size_name, size))?;
        // A lone process is then free to start any number of ranks, as with no launcher.
        if size == 1 {
            return Ok(ReadOutcome::NoRank("no rank, as it started only this process".into()));
        }
        read_local(&mut contract, vars, [self.local_rank, self.local_size])?;
        if launcher.starts_nodes() {
            (contract.local_rank, contract.local_world) = (Some(0), Some(1));
            contract.node = Some(rank);
        } else if read_size(vars, self.nodes)? == Some(1) {
            (contract.local_world, contract.node) = (Some(size), Some(0));
        }
        let job = vars.text(self.job)?;
        contract.job_id = job.and_then(JobId::lossy);
        let meeting = self.meeting(vars, &contract, job, use_pmi);
        Ok(ReadOutcome::rank(contract, meeting))
    }

    pub(crate) fn read_size(&self, vars: &Vars) -> Result<Option<usize>> {
        let name = self.size.variable();
        // An elastic job gives `LEAST:MOST`, and leaves the size to torchrun unless those are equal.
        match (self.size, vars.text(name)?.and_then(|text| text.split_once(':'))) {
            (Size::Hosts(_), _) => {
                check_size(vars, name, vars.parse_with(name, hosts)?.map(|all| all.len()))
            }
            (_, Some((least, most))) => {
                let [least, most] = [least, most].map(|end| end.trim().parse::<usize>().ok());
                let (least, most) = least
                    .zip(most)
                    .ok_or_else(|| vars.invalid(name, "expected N or LEAST:MOST"))?;
                check_size(vars, name, (least == most).then_some(most))
            }
            (_, None) => read_size(vars, name),
        }
    }

    fn meeting(
        &self,
        vars: &Vars,
        contract: &Contract,
        job: Option<&str>,
        use_pmi: bool,
    ) -> Result<Meeting> {
        let because = self.size.variable();
        match self.meets {
            Meets::ByPmix => pmix_or_one_host(vars, contract, job, use_pmi, because),
            Meets::At(names) => {
                Ok(Meeting::At(Rendezvous::Tcp(read_endpoint(vars, names, because)?)))
            }
            Meets::On(name) => {
                let hosts =
                    vars.parse_with(name, hosts)?.ok_or_else(|| vars.missing(name, because))?;
                Ok(Meeting::derived(&hosts[0], job.unwrap_or(&hosts[0]), contract.rank == 0))
            }
            Meets::Nowhere => Err(vars.missing(var::RENDEZVOUS, because)),
        }
    }
}

/// The hosts of a list that is not blank, with spaces or line ends between them.
fn hosts(list: &str) -> Result<Vec<String>, ParseError> {
    list.split_whitespace().map(parse_host).collect()
}
