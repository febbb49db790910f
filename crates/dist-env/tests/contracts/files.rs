//! MLX's files, and arbitrary damage to real environments.

use dist_env::{Contract, MAX_WORLD, Vars};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::{assert_invalid, captures};

fn with_file(variable: &str, text: impl AsRef<[u8]>, rank: usize) -> dist_env::Result<Contract> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let mut vars = Vars::from_iter([("MLX_JACCL_COORDINATOR", "10.0.0.1:32323")]);
    vars.set("MLX_RANK", rank.to_string()).set(variable, file.path());
    Contract::detect(&vars).map(Option::unwrap)
}

#[test]
fn a_host_file_gives_the_layout() {
    let hosts = r#"[["10.0.0.2:1", "10.0.1.2:2"], ["10.0.0.1:3"], ["10.0.0.2:4"], ["10.0.0.1:5"], ["10.0.0.1:6"]]"#;
    for text in [hosts.to_owned(), format!("\u{feff}{}\r\n", hosts.replace("], ", "],\r\n\t"))] {
        let found = with_file("MLX_HOSTFILE", &text, 3).unwrap();
        assert_eq!(
            [found.world, found.local_rank, found.local_world, found.node],
            [5, 1, 3, 1].map(Some)
        );
        assert_eq!(found.hosts[0][1].to_string(), "10.0.1.2:2");
    }
    assert_eq!(with_file("MLX_HOSTFILE", "\n", 0).unwrap().world, Some(1));
    let spellings = r#"[["127.0.0.1:1"], ["LocalHost:2"]]"#;
    assert_eq!(with_file("MLX_HOSTFILE", spellings, 1).unwrap().local_rank, Some(1));
}

#[test]
fn a_device_matrix_gives_the_size() {
    let found =
        with_file("MLX_IBV_DEVICES", r#"[[null, "rdma_en2"], ["rdma_en2", null]]"#, 1).unwrap();
    assert_eq!((found.world, found.local_rank), (Some(2), None));
    assert_eq!(found.meeting.to_string(), "tcp://10.0.0.1:32323, served by rank 0");
}

#[test]
fn a_faulty_host_file_is_explained() {
    let cases = [
        ("\n", "lists 0 ranks"),
        (r#"[["a:1"]]"#, "lists 1 ranks"),
        ("", "the file is empty"),
        ("[]", "one entry for each rank"),
        ("[[\"a:1\"],\n[]]", "no address at line 2"),
        (
            "[[\"a:1\"],\n\n[\"b\"\n]]",
            r#""b": expected HOST:PORT, with an IPv6 address in brackets at line 3"#,
        ),
        ("[[\"a:1\"],\r\n[5000]]", r#"expected an "IP:PORT" string at line 2"#),
        ("[\n\"a:1\",\n\"b:2\"]", r#"a list of "IP:PORT" strings at line 2"#),
        (r#"[{"ssh": "a"}, {"ssh": "b"}]"#, "for `mlx.launch --hostfile`"),
        (r#"{"hosts": []}"#, "for `mlx.launch --hostfile`"),
        ("[[\"a:1\"],\n[\"b:2\"],]", "not JSON: trailing comma at line 2"),
        ("10.0.0.1:5000\n10.0.0.2:5000\n", r#"the plain line "10.0.0.1:5000"; it needs a list"#),
        ("node0 slots=2\n", r#"the plain line "node0 slots=2""#),
        ("[::1]:5000\n[::1]:5001\n", r#"such as [["10.0.0.1:5000"], "#),
        ("[[10.0.0.1:5000], [10.0.0.2:5000]]", "not JSON: "),
    ];
    for (text, message) in cases {
        assert_invalid(&with_file("MLX_HOSTFILE", text, 1).unwrap_err(), message);
    }
    let latin = with_file("MLX_HOSTFILE", b"[\n[\"h\xf4te:1\"]]", 0).unwrap_err();
    assert_invalid(&latin, "line 2 is not UTF-8");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_an_error_or_a_consistent_contract(
        capture: Index,
        damage in prop::collection::vec((any::<Index>(), r"[0-4]|[-0-9\[\](),x:é ]{0,12}"), 1..20),
    ) {
        let mut capture = captures::load(capture.get::<String>(&captures::names()));
        let names: Vec<_> = capture.vars.iter().map(|(name, _)| name.to_owned()).collect();
        for (name, value) in damage {
            capture.vars.set(name.get(&names), value);
        }
        if let Ok(Some(found)) = Contract::detect(&capture.vars) {
            prop_assert!(found.rank < found.world.unwrap_or(MAX_WORLD));
            prop_assert!(found.local_rank.unwrap_or(0) < found.local_world.unwrap_or(usize::MAX));
        }
    }
}
