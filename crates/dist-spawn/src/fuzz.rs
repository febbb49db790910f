//! Feeds arbitrary bytes to each parser, for the fuzz targets. Not part of a normal build.

use crate::blame::BlameSender;
use crate::devices::Devices;
use crate::limits::MAX_LOCAL_RANKS;
use crate::output::lines::{LineBuffer, LinePrefixer};
use crate::output::tail::Tail;
use crate::process::Bind;
use crate::report::{RankRecord, Report};

/// What a user or a wrapper may put in a flag or a variable.
pub fn supervisor_text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(devices) = text.parse::<Devices>() {
        assert!(!matches!(&devices, Devices::List(list) if list.len() > MAX_LOCAL_RANKS));
        assert_eq!(devices.to_string().parse().ok(), Some(devices));
    }
    if let Ok(bind) = text.parse::<Bind>() {
        assert_eq!(bind.to_string().parse().ok(), Some(bind));
    }
    // The result is not used to send, since that would write to whichever descriptor the bytes
    // name.
    BlameSender::parse(&text);
}

/// The writes of three ranks, in turn.
pub fn rank_output(bytes: &[u8]) {
    let mut ranks: [(LineBuffer, Vec<u8>, Vec<u8>); 3] = Default::default();
    let (mut prefixer, mut tail, mut merged) =
        (LinePrefixer::default(), Tail::default(), Vec::new());
    for (turn, write) in bytes.split(|&byte| byte == 0xFD).enumerate() {
        let (pending, written, shown) = &mut ranks[turn % 3];
        let lines = pending.push(write);
        merged.extend(prefixer.prefix(turn % 3, &lines));
        written.extend(write);
        shown.extend(lines);
        tail.push(write);
    }
    for (mut pending, written, shown) in ranks {
        assert_eq!([shown, pending.take()].concat(), written, "output was lost");
    }
    for line in merged.split_inclusive(|&byte| byte == b'\n') {
        assert!(matches!(line, [b'[', b'0'..=b'2', b']', b' ', ..]), "a line has no label");
    }
    assert!(tail.lines().iter().all(|line| !line.contains(['\n', '\r'])));
}

/// The records that supervisors exchange, and the report that is made from them.
pub fn node_outcomes(bytes: &[u8]) {
    let Ok((mut records, signal, least)) = postcard::from_bytes::<(Vec<RankRecord>, _, _)>(bytes)
    else {
        return;
    };
    records.iter_mut().enumerate().for_each(|(rank, record)| record.rank = rank);
    let report = Report::new(records, least, signal, 0);
    assert_eq!(report.exit_code() == 0, report.success(), "{report}");
    assert!(!report.to_string().is_empty());
}

/// A process's `stat` line, and a line of its `maps`.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn proc_files(bytes: &[u8]) {
    #[cfg(target_os = "linux")]
    crate::process::fuzz_procfs(bytes);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::report::{RankRecord, Report};

    #[test]
    fn no_numbers_from_another_node_make_a_failed_job_exit_with_0() {
        let impossible = RankRecord { wait_status: 1 << 16, ..RankRecord::default() };
        let ended =
            RankRecord { wait_status: 1 << 8, ended_by_supervisor: true, ..RankRecord::default() };
        for (record, signal) in
            [(impossible, None), (ended.clone(), Some(128)), (ended, Some(i32::MAX))]
        {
            assert_ne!(Report::new(vec![record], None, signal, 0).exit_code(), 0);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn parsers_survive_random_input(
            bytes in prop::collection::vec(prop_oneof![4 => 0..2_u8, 1 => any::<u8>()], 0..80),
            text in "([0-9]{1,3}|cuda:|[-,:\\[\\]() \r\n]){0,8}",
        ) {
            for bytes in [&bytes, text.as_bytes()] {
                super::supervisor_text(bytes);
                super::rank_output(bytes);
                super::node_outcomes(bytes);
                super::proc_files(bytes);
            }
        }
    }
}
