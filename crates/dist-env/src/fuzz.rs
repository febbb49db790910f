//! Feeds arbitrary bytes to each parser, for the fuzz targets. Not part of a normal build.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::contract::{Contract, MAX_WORLD};
use crate::hosts;
use crate::launchers::jaccl;
use crate::meeting::Meeting;
use crate::node_list::{expand_node_list, expand_task_counts};
use crate::settings::Settings;
use crate::vars::Vars;

/// Lines of `NAME=value`, to launcher detection.
pub fn contract(data: &[u8]) {
    let mut vars = Vars::new();
    for line in data.split(|&byte| byte == b'\n') {
        let mut parts = line.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        if let (Some(name), Some(value)) = (parts.next(), parts.next()) {
            vars.set(name, value);
        }
    }
    // Detection would open the files that these variables name. `host_file` fuzzes their contents.
    vars.remove("MLX_HOSTFILE").remove("MLX_IBV_DEVICES").remove("JACCL_IBV_DEVICES");
    if let Ok(Some(found)) = Contract::detect(&vars) {
        let world = found.world.unwrap_or(MAX_WORLD);
        assert!(found.rank < world && found.local_rank.unwrap_or(0) < world);
        assert_eq!(found.meeting == Meeting::Alone, world == 1);
        if let Meeting::At(rendezvous) = found.meeting {
            assert_eq!(rendezvous.to_string().parse(), Ok(rendezvous));
        }
    }
}

/// The files that `mlx.launch` names: the host file and the device matrix.
pub fn host_file(data: &[u8]) {
    if let Ok(hosts) = hosts::parse(data)
        && let Some(last) = hosts.len().checked_sub(1)
    {
        let found = Contract::from_hosts(hosts, last, &Settings::default());
        let found = found.expect("every row has an address");
        assert_eq!(found.local_rank.map(|rank| rank + 1), found.local_world);
    }
    if let Ok(matrix) = jaccl::parse_matrix(data) {
        for (rank, row) in matrix.iter().enumerate() {
            assert!(row.len() == matrix.len() && row[rank].is_empty());
        }
    }
}

/// Slurm's node lists and task counts.
pub fn node_list(list: &str) {
    if let Ok(nodes) = expand_node_list(list) {
        assert!((1..=MAX_WORLD).contains(&nodes.len()));
        assert_eq!(expand_node_list(&nodes[0]).as_deref(), Ok(&nodes[..1]));
    }
    if let Ok(counts) = expand_task_counts(list) {
        assert!((1..=MAX_WORLD).contains(&counts.len()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    // These patterns stay close to each grammar, so that many cases parse and reach the assertions.
    const VARIABLES: &str = "DIST_RANK=[0-2]\nDIST_WORLD=[0-4]\n(DIST_LOCAL_(RANK|WORLD)=-?[0-5]\n)?\
        DIST_RENDEZVOUS=(tcp://|store://|file://)?(h|/ h|.::1.|.):[0-9]{0,5}";
    const JSON: &str = r#"\[(\[(null|"[ab]:[0-2]")(,null|,"[ab]:1")?\],?){1,2}\]|.{0,4}"#;
    const LIST: &str = r"([n1-3](\[[0-9]{1,2}(-[0-9]{1,2})?\]|\(x[0-3]\))?[,\] ]?){1,3}";

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn parsers_survive_random_input(variables in VARIABLES, json in JSON, list in LIST) {
            super::contract(variables.as_bytes());
            super::host_file(json.as_bytes());
            super::node_list(&list);
        }
    }
}
