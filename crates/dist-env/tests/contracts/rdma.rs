//! JACCL's variables and device matrix, and the `DIST_RDMA_*` variables.

use dist_env::{Contract, RdmaPort, Settings, Vars};

use crate::assert_invalid;

const RING: &str = r#"[
    [null, ["a0", "a1"], null, "b:2"],
    [["c0", "c1"], null, "d", []],
    [null, "e", null, "f"],
    ["g", null, "h", null]
]"#;
const MLX: [(&str, &str); 3] =
    [("MLX_RANK", "0"), ("MLX_IBV_DEVICES", "FILE"), ("MLX_JACCL_COORDINATOR", "10.0.0.1:7")];

/// The value `FILE` stands for a file that holds `matrix`.
fn detect(matrix: &str, pairs: &[(&str, &str)]) -> dist_env::Result<Contract> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, matrix).unwrap();
    let path = file.path().to_str().unwrap();
    let vars = pairs.iter().map(|(name, value)| (*name, value.replace("FILE", path))).collect();
    Contract::detect(&vars).map(Option::unwrap)
}

fn names(ports: &[RdmaPort]) -> String {
    ports.iter().map(RdmaPort::to_string).collect::<Vec<_>>().join(" ")
}

fn row(contract: &Contract) -> Vec<String> {
    contract.cabling.as_ref().unwrap().towards.iter().map(|ports| names(ports)).collect()
}

#[test]
fn a_rank_gets_its_own_row() {
    for text in [RING.to_owned(), format!("\u{feff}{}\r\n", RING.replace('\n', "\r\n"))] {
        let found = detect(&text, &MLX).unwrap();
        assert_eq!(row(&found), ["", "a0 a1", "", "b:2"]);
        assert!(!found.cabling.unwrap().prefers_ring);
    }
    for alone in ["[[null]]", "\n"] {
        assert_eq!(detect(alone, &MLX).unwrap().world, Some(1));
    }
}

#[test]
fn jaccls_own_names_win() {
    let own = [
        ("JACCL_RANK", "1"),
        ("JACCL_IBV_DEVICES", "FILE"),
        ("JACCL_COORDINATOR", "10.0.0.2:8"),
        ("JACCL_RING", "0"),
    ];
    for others in [&[][..], &[MLX[0], ("MLX_IBV_DEVICES", "/absent"), MLX[2]]] {
        let found = detect(RING, &[&own, others].concat()).unwrap();
        assert_eq!(row(&found), ["c0 c1", "", "d", ""]);
        assert_eq!(found.meeting.to_string(), "tcp://10.0.0.2:8, served by rank 0");
        assert!(found.cabling.unwrap().prefers_ring);
    }
}

#[test]
fn a_host_file_comes_first_unless_rdma_is_asked_for() {
    let both = [&MLX[..], &[("MLX_HOSTFILE", "/absent")]].concat();
    assert_eq!(detect(RING, &both).unwrap_err().variable(), "MLX_HOSTFILE");
    let asked = [&both[..], &[("DIST_BACKEND", "jaccl")]].concat();
    assert_eq!(detect(RING, &asked).unwrap().world, Some(4));
}

#[test]
fn a_half_set_contract_names_what_is_missing() {
    for (index, (missing, _)) in MLX.iter().enumerate() {
        let mut pairs = MLX.to_vec();
        pairs.remove(index);
        assert_eq!(detect(RING, &pairs).unwrap_err().variable(), *missing);
    }
    assert_eq!(detect(RING, &[("JACCL_RANK", "0")]).unwrap_err().variable(), "JACCL_IBV_DEVICES");
    let beyond = [&MLX[..], &[("JACCL_RANK", "4")]].concat();
    assert_eq!(detect(RING, &beyond).unwrap_err().variable(), "JACCL_RANK");
}

#[test]
fn a_faulty_matrix_is_explained() {
    for (matrix, message) in [
        ("", "the file is empty"),
        ("[]", "one entry for each rank"),
        (r#"[[null, "a"], ["b"]]"#, "the row of rank 1: expected a list of 2 entries"),
        (r#"[[null, 3], ["b", null]]"#, "the entry of rank 0 for rank 1: expected null"),
        (r#"[[null, "a"], ["", null]]"#, "the entry of rank 1 for rank 0: \"\""),
        (r#"[[null, "a"], ["b", "c"]]"#, "rank 1 for itself must be null"),
        (r#"[[null, "a"], [null, null]]"#, "rank 1 has none for rank 0"),
    ] {
        assert_invalid(&detect(matrix, &MLX).unwrap_err(), message);
    }
}

#[test]
fn devices_are_listed_with_ports_and_addresses() {
    let read = |text| Settings::from_vars(&Vars::from_iter([("DIST_RDMA_DEVICES", text)]));
    let ports = read(" mlx5_0, mlx5_1:2 ,rxe0:1:3\r\n").unwrap().rdma_devices.unwrap();
    assert_eq!(names(&ports), "mlx5_0 mlx5_1:2 rxe0:1:3");
    for text in ["a,,b", "a b", "a:0", "a:x", "a:1:256", "a:1:2:3", ":1"] {
        assert_eq!(read(text).unwrap_err().variable(), "DIST_RDMA_DEVICES", "{text}");
    }
}

#[test]
fn packets_are_marked_in_decimal_or_hexadecimal() {
    let [class, level, key] =
        ["DIST_RDMA_TRAFFIC_CLASS", "DIST_RDMA_SERVICE_LEVEL", "DIST_RDMA_PARTITION_KEY"];
    let vars = Vars::from_iter([(class, " 106 "), (level, "0xf"), (key, "0X80aB\n")]);
    let read = Settings::default().or(Settings::from_vars(&vars).unwrap());
    assert_eq!(
        (read.rdma_traffic_class, read.rdma_service_level, read.rdma_partition_key),
        (Some(106), Some(15), Some(0x80ab))
    );
    for (name, text, message) in [
        (class, "256", "from 0 to 255"),
        (class, "-1", "from 0 to 255"),
        (level, "16", "from 0 to 15"),
        (level, "0x", "from 0 to 15"),
        (key, "0", "not an index"),
        (key, "0x8000", "names none"),
        (key, "0x10001", "16 bits"),
        (key, "ffff", "such as 0x8001"),
    ] {
        let error = Settings::from_vars(&Vars::from_iter([(name, text)])).unwrap_err();
        assert_eq!(error.variable(), name);
        assert_invalid(&error, message);
    }
}
