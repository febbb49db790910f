//! What a test has asked to go wrong: `STAND_IN_SCRIPT`, a list of `FUNCTION#NTH=ACTION` with spaces
//! between. Calls count from 1, and with no `#NTH` a rule is for every call.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use crate::violation;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Action {
    #[default]
    Behave,
    /// `return:CODE`: the call fails at once.
    Return(c_int),
    /// `answer:VALUE`: a version or a count is this.
    Answer(c_int),
    /// `block:MILLISECONDS`: the call takes this long to return.
    Block(Duration),
    /// `pending`: NCCL stays in progress until it is aborted.
    Pending,
    /// `async:CODE`: NCCL is in progress, and then reports this.
    Async(c_int),
    /// `stall`: the work reaches its stream, and runs until it is aborted.
    Stall,
    /// `late:CODE`: it stalls, and NCCL reports this meanwhile.
    Late(c_int),
    /// `abandon:CODE`: the work ends as if aborted, before any rank knows why. NCCL reports this.
    Abandon(c_int),
}

struct Rule {
    function: String,
    nth: Option<usize>,
    action: Action,
}

static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    let script = std::env::var("STAND_IN_SCRIPT").unwrap_or_default();
    let read = |rule| parse(rule).unwrap_or_else(|| violation(format!("a bad rule: {rule}")));
    script.split_whitespace().map(read).collect()
});

fn parse(rule: &str) -> Option<Rule> {
    let (call, action) = rule.split_once('=')?;
    let (function, nth) = match call.split_once('#') {
        Some((function, nth)) => (function, Some(nth.parse().ok()?)),
        None => (call, None),
    };
    let (verb, number) = action.split_once(':').unwrap_or((action, "0"));
    let number: c_int = number.parse().ok()?;
    let action = match verb {
        "return" => Action::Return(number),
        "answer" => Action::Answer(number),
        "block" => Action::Block(Duration::from_millis(number as u64)),
        "pending" => Action::Pending,
        "async" => Action::Async(number),
        "stall" => Action::Stall,
        "late" => Action::Late(number),
        "abandon" => Action::Abandon(number),
        _ => return None,
    };
    Some(Rule { function: function.to_owned(), nth, action })
}

/// Counts a call, blocks if it should, and says what else it should do.
pub fn on(function: &'static str) -> Action {
    static COUNTS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());
    let nth = *COUNTS.lock().unwrap().entry(function).and_modify(|count| *count += 1).or_insert(1);
    let applies = |rule: &&Rule| rule.function == function && rule.nth.is_none_or(|n| n == nth);
    match RULES.iter().find(applies).map(|rule| rule.action).unwrap_or_default() {
        Action::Block(time) => {
            std::thread::sleep(time);
            Action::Behave
        }
        action => action,
    }
}

/// The script's answer for a version or a count, or else the usual one.
pub fn answer(function: &'static str, usual: c_int) -> c_int {
    if let Action::Answer(value) = on(function) { value } else { usual }
}

/// Returns from the calling function if the script says so, and is otherwise the script's action.
macro_rules! consult {
    ($function:expr) => {
        match $crate::script::on($function) {
            $crate::script::Action::Return(code) => return code,
            action => action,
        }
    };
}
pub(crate) use consult;
