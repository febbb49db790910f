//! How scenarios learn their rank before joining, and join on the harness's layouts.

use std::error::Error;

use dist_env::{Contract, Vars};
use distworld::{Communicator, Config};

pub fn contract() -> Result<Contract, Box<dyn Error>> {
    Ok(Contract::detect(&Vars::from_process())?.ok_or("this process is no rank")?)
}

/// `init`, unless `PRETEND_HOSTS`, one digit a rank, asks for hosts that need no root.
pub fn join() -> Result<Communicator, Box<dyn Error>> {
    let Ok(hosts) = std::env::var("PRETEND_HOSTS") else {
        return Ok(Communicator::clone(&*distworld::init()?));
    };
    let digit = hosts.chars().nth(contract()?.rank).and_then(|digit| digit.to_digit(10));
    let host = digit.ok_or("PRETEND_HOSTS has no digit for this rank")? as usize;
    let member = dist_spawn::attach_with(&Config::new(), &Vars::from_process(), |options| {
        options.override_host_id(host)
    })?;
    Ok(member.expect("there is a contract").communicator)
}
