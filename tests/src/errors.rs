//! Carries an error's kind and fields from a rank's process to the test that checks them.
//!
//! The wording of errors may change, so tests tell errors apart by kind and fields. A rank calls
//! [`report`], and the test compares what it printed with an [`Expected`]. Every comparison also
//! checks that the text names what the fields hold: ranks, hosts, calls, lines and variables.

use std::error::Error;
use std::fmt::{self, Debug};
use std::time::{Duration, SystemTime};

use distworld::{ErrorKind, LaunchError, Peer, RendezvousError};
use serde_json::{Value, json};

/// Stands between an error's text and its fields, which are in JSON.
pub(crate) const SEPARATOR: &str = " <> ";
/// Of a longer list of ranks, an error's text names so many and counts the rest.
const NAMED: usize = 8;

/// Prints `error: TEXT <> FIELDS` on standard error.
pub fn report(error: &(dyn Error + 'static)) {
    // One write, so that the lines of several ranks do not mix.
    let line = format!("{}\n", Failure::of(error));
    eprint!("{line}");
}

/// An error that a rank got.
#[derive(Debug)]
pub struct Failure {
    /// Its text, on one line.
    pub text: String,
    fields: Value,
}

impl Failure {
    /// Describes an error that this process has just got. One that is not distworld's has no kind.
    pub fn of(error: &(dyn Error + 'static)) -> Self {
        let text = error.to_string().replace('\n', " ");
        let (mut fields, mut names) = error.downcast_ref().map(describe).unwrap_or_default();
        names.retain(|name| !text.contains(name));
        fields["missing_from_text"] = json!(names);
        let now = SystemTime::UNIX_EPOCH.elapsed().expect("the clock is past 1970");
        fields["at_micros"] = json!(now.as_micros() as u64);
        Self { text, fields }
    }

    /// Reads a line of [`report`]. A supervisor's quotation of one is indented, so it is not read.
    pub(crate) fn parse(line: &str) -> Option<Self> {
        let (text, fields) = line.strip_prefix("error: ")?.split_once(SEPARATOR)?;
        Some(Self { text: text.to_owned(), fields: serde_json::from_str(fields).ok()? })
    }

    /// The rank that its fields blame.
    pub fn culprit(&self) -> Option<usize> {
        self.fields["culprit"].as_u64().map(|rank| rank as usize)
    }

    /// When the rank got it.
    pub fn at(&self) -> SystemTime {
        let micros = self.fields["at_micros"].as_u64().expect("every failure has a time");
        SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
    }

    /// Whether it is as expected, and its text names what its fields hold.
    pub fn is(&self, expected: &Expected) -> bool {
        let holds = |check: &Check| match check {
            Check::Equals(field, value) => self.fields[field] == *value,
            Check::Contains(field, part) => {
                self.fields[field].as_str().is_some_and(|whole| whole.contains(part))
            }
            Check::Mentions(part) => self.text.contains(part),
        };
        expected.0.iter().all(holds) && self.fields["missing_from_text"] == json!([])
    }

    /// Panics unless it [`is`](Self::is) as expected.
    #[track_caller]
    pub fn assert(&self, expected: &Expected) {
        assert!(self.is(expected), "expected {expected:?}, but got {self}");
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error: {}{SEPARATOR}{}", self.text, self.fields)
    }
}

/// What a test requires of an error. The default allows any kind.
#[derive(Clone, Debug, Default)]
pub struct Expected(Vec<Check>);

#[derive(Clone, Debug)]
enum Check {
    Equals(&'static str, Value),
    Contains(&'static str, String),
    Mentions(String),
}

/// Expects a variant of `ErrorKind`, such as `PeerDied`. A variant that wraps another crate's error
/// is followed by that error's variant, as in `Rendezvous::Missing`.
pub fn kind(name: &str) -> Expected {
    Expected::default().with("kind", name)
}

/// Expects a [`kind`] of error that blames `culprit`.
pub fn blame(name: &str, culprit: usize) -> Expected {
    kind(name).with("culprit", culprit)
}

impl Expected {
    /// Requires a field to have this value. `describe` in this module lists the fields.
    pub fn with(mut self, field: &'static str, value: impl Into<Value>) -> Self {
        self.0.push(Check::Equals(field, value.into()));
        self
    }

    /// Requires a field that is a string to contain `part`.
    pub fn with_part(mut self, field: &'static str, part: impl Into<String>) -> Self {
        self.0.push(Check::Contains(field, part.into()));
        self
    }

    /// Requires the text to contain `part`. This is for a value or a reason that no field holds.
    pub fn mentioning(mut self, part: impl Into<String>) -> Self {
        self.0.push(Check::Mentions(part.into()));
        self
    }
}

/// Returns an error's fields, and the names that its text must contain.
fn describe(error: &distworld::Error) -> (Value, Vec<String>) {
    let rank_name = |rank: usize| format!("rank {rank}");
    let peer_names = |peer: &Peer| [rank_name(peer.rank), peer.host.to_string(), peer.to_string()];
    let ranks = |peers: &[Peer]| peers.iter().map(|peer| peer.rank).collect::<Vec<_>>();
    let mut names: Vec<_> = error.peer().into_iter().flat_map(peer_names).collect();
    names.extend(error.culprit().map(rank_name));

    let mut wrapped = None;
    let mut fields = match error.kind() {
        ErrorKind::PeerSilent { silence, .. } => json!({ "silence_ms": silence.as_millis() }),
        ErrorKind::Timeout { missing, after, .. } => {
            names.extend(missing.iter().take(NAMED).flat_map(peer_names));
            json!({ "missing": ranks(missing), "after_ms": after.as_millis() })
        }
        ErrorKind::Deadlock { stuck, .. } => json!({ "stuck": ranks(stuck) }),
        ErrorKind::NoQuorum { absent, .. } => {
            names.extend(absent.iter().take(NAMED).flat_map(peer_names));
            json!({ "absent": ranks(absent) })
        }
        ErrorKind::Mismatch { theirs, ours, .. } => {
            for party in [theirs, ours] {
                names.extend(peer_names(&party.peer));
                names.extend(party.location.iter().chain([&party.action]).cloned());
            }
            json!({
                "their_action": theirs.action,
                "their_location": theirs.location,
                "our_rank": ours.peer.rank,
                "our_action": ours.action,
                "our_location": ours.location,
            })
        }
        ErrorKind::Environment(cause) => {
            wrapped = Some(variant_name(cause));
            names.push(cause.variable().to_owned());
            json!({ "variable": cause.variable() })
        }
        ErrorKind::Rendezvous(cause) => {
            wrapped = Some(variant_name(cause));
            match &**cause {
                RendezvousError::Missing { ranks, size, .. } => {
                    json!({ "missing": ranks, "size": size })
                }
                _ => json!({}),
            }
        }
        ErrorKind::Launch(cause) => {
            let cause = cause.downcast_ref::<LaunchError>();
            wrapped = cause.map(variant_name);
            match cause {
                Some(LaunchError::WrongSize { configured, started, launcher, .. }) => json!({
                    "configured": configured,
                    "started": started,
                    "launcher": launcher.to_string(),
                }),
                _ => json!({}),
            }
        }
        _ => json!({}),
    };
    let suffix = wrapped.map(|name| format!("::{name}")).unwrap_or_default();
    fields["kind"] = json!(variant_name(error.kind()) + &suffix);
    fields["culprit"] = json!(error.culprit());
    fields["operation"] = json!(error.operation());
    if let Some(peer) = error.peer() {
        fields["host"] = json!(*peer.host);
        fields["is_remote"] = json!(peer.is_remote);
    }
    (fields, names)
}

/// An enum's derived `Debug` form begins with the variant's name.
fn variant_name(value: &impl Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}
