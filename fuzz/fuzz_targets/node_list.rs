//! Slurm's node lists and task counts.
#![no_main]

use dist_env::{MAX_WORLD, expand_node_list, expand_task_counts};

libfuzzer_sys::fuzz_target!(|list: &str| {
    if let Ok(nodes) = expand_node_list(list) {
        assert!((1..=MAX_WORLD).contains(&nodes.len()));
        assert_eq!(expand_node_list(&nodes[0]).unwrap(), nodes[..1]);
    }
    if let Ok(counts) = expand_task_counts(list) {
        assert!((1..=MAX_WORLD).contains(&counts.len()));
    }
});
