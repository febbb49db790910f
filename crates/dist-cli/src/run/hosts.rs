//! The hosts of `distworld run`: a list on the command line, MPI's host file, or `mlx.launch`'s.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A host, written `NAME` or `NAME:SLOTS`.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// As ssh takes it: an alias, a name or an address, perhaps after `USER@`.
    pub name: String,
    /// Its number of ranks, unless a flag gives one.
    pub slots: usize,
}

impl FromStr for Host {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        // An IPv6 address has several colons.
        let (name, slots) =
            match text.trim().split_once(':').filter(|(_, rest)| !rest.contains(':')) {
                Some((name, slots)) => (name, parse_slots(slots)?),
                None => (text.trim(), 1),
            };
        // ssh would take a leading dash for an option, and may hand a name to a shell.
        let is_allowed = |c: char| c.is_alphanumeric() || "-._@:%+".contains(c);
        ensure!(
            !name.is_empty() && !name.starts_with('-') && name.chars().all(is_allowed),
            "{:?} is no host's name",
            format!("{name:.80}")
        );
        Ok(Self { name: name.into(), slots })
    }
}

fn parse_slots(text: &str) -> Result<usize> {
    let slots = text.parse().ok().filter(|&slots| slots > 0);
    slots.with_context(|| {
        format!("expected a number of slots above 0, not {:?}", format!("{text:.80}"))
    })
}

#[derive(Debug, Default, PartialEq)]
pub struct HostFile {
    pub hosts: Vec<Host>,
    /// The variables that the file sets.
    pub env: Vec<OsString>,
}

#[derive(Deserialize)]
struct MlxFile {
    hosts: Vec<MlxHost>,
    #[serde(default)]
    envs: Vec<String>,
}

#[derive(Deserialize)]
struct MlxHost {
    ssh: String,
}

impl HostFile {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(
                bytes.len() as u64 <= MAX_FILE_BYTES,
                "it is over {} MiB",
                MAX_FILE_BYTES >> 20
            );
            Self::parse(str::from_utf8(&bytes).context("save it as UTF-8")?)
        };
        read().with_context(|| format!("the host file {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let (text, mut file) = (text.trim_start_matches('\u{feff}'), Self::default());
        if text.trim_start().starts_with(['[', '{']) {
            let MlxFile { hosts, envs } = match text.trim_start().starts_with('{') {
                true => serde_json::from_str(text),
                false => {
                    serde_json::from_str(text).map(|hosts| MlxFile { hosts, envs: Vec::new() })
                }
            }
            .context(r#"expected JSON as for mlx.launch, such as [{"ssh": "node0"}]"#)?;
            hosts.iter().try_for_each(|host| host.ssh.parse().map(|host| file.add(host)))?;
            file.env = envs.into_iter().map(OsString::from).collect();
        } else {
            for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
                let host = parse_line(line).with_context(|| format!("line {number}"))?;
                host.into_iter().for_each(|host| file.add(host));
            }
        }
        ensure!(!file.hosts.is_empty(), "it lists no host");
        Ok(file)
    }

    /// Schedulers and `mlx.launch` list a host once for each rank.
    fn add(&mut self, host: Host) {
        match self.hosts.iter_mut().rfind(|listed| listed.name.eq_ignore_ascii_case(&host.name)) {
            Some(listed) => listed.slots = listed.slots.saturating_add(host.slots),
            None => self.hosts.push(host),
        }
    }
}

/// `NAME`, MPICH's `NAME:SLOTS`, or Open MPI's `NAME slots=SLOTS`, with a comment or without.
fn parse_line(line: &str) -> Result<Option<Host>> {
    let line = line.split('#').next().unwrap_or_default().replace('=', " ");
    let mut words = line.split_whitespace();
    let Some(mut host) = words.next().map(Host::from_str).transpose()? else { return Ok(None) };
    while let Some(name) = words.next() {
        match (name.to_ascii_lowercase().as_str(), words.next()) {
            ("slots", slots) => host.slots = parse_slots(slots.unwrap_or_default())?,
            ("max_slots" | "max-slots", _) => {}
            _ => bail!("expected slots=N after the host, not {:?}", format!("{name:.80}")),
        }
    }
    Ok(Some(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_host_file_gives_the_same_hosts() {
        let hosts =
            [("a", 2), ("me@fd00::1", 1)].map(|(name, slots)| Host { name: name.into(), slots });
        for text in [
            "a slots=2\nme@fd00::1",
            "\u{feff}# The cluster\r\n  a  SLOTS = 2 max_slots=8 # fast\r\n\r\nme@fd00::1\r\n",
            "a:2\rme@fd00::1\r",
            "a\nme@fd00::1\nA\n",
            r#"[{"ssh": "a", "ips": ["10.0.0.1"]}, {"ssh": "a"}, {"ssh": "me@fd00::1"}]"#,
            "\u{feff} {\"backend\": \"ring\", \"hosts\": [{\"ssh\": \"a:2\"}, {\"ssh\": \"me@fd00::1\"}]}",
        ] {
            assert_eq!(HostFile::parse(text).unwrap().hosts, hosts, "{text}");
        }
        let file = HostFile::parse(r#"{"envs": ["A=1"], "hosts": [{"ssh": "a"}]}"#).unwrap();
        assert_eq!(file.env, ["A=1"]);
    }

    #[test]
    fn a_faulty_host_file_is_refused_with_its_line() {
        for (text, cause) in [
            ("# nothing", "no host"),
            ("a\r\nb slots=0", "line 2: expected a number of slots above 0"),
            ("a slots", "line 1: expected a number"),
            ("a b", r#"not "b""#),
            ("-oProxyCommand", "is no host's name"),
            ("a;b", "is no host's name"),
            (r#"[["10.0.0.1:5000", "10.0.0.2:5000"]]"#, "such as"),
            ("[{\"ips\": []}]", "missing field `ssh` at line 1"),
        ] {
            let error = format!("{:#}", HostFile::parse(text).unwrap_err());
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
