//! Turns a seed into injected delays and deaths. Every choice is a hash of the seed, so it does not
//! depend on timing. A *victim* is a rank that is chosen to be killed.

use std::ops::Range;
use std::time::Duration;

use dist_comm::Fault;

#[derive(Debug, Clone, Default)]
pub(super) struct FaultPlan {
    pub seed: u64,
    pub longest_delay: Duration,
    pub deaths: usize,
    pub fatal_calls: Range<u64>,
}

impl FaultPlan {
    pub fn is_none(&self) -> bool {
        self.longest_delay.is_zero() && self.deaths == 0
    }

    pub fn check(&self, ranks: usize) -> Result<(), String> {
        if self.deaths > ranks {
            Err(format!("cannot kill {} of {ranks} ranks", self.deaths))
        } else if self.deaths > 0 && self.fatal_calls.is_empty() {
            Err(format!("the range of calls {:?} is empty", self.fatal_calls))
        } else {
            Ok(())
        }
    }

    pub fn victims(&self, ranks: usize) -> Vec<usize> {
        let mut all: Vec<usize> = (0..ranks).collect();
        all.sort_by_cached_key(|&rank| self.hash_of("victim", rank, 0));
        all.truncate(self.deaths);
        all.sort_unstable();
        all
    }

    /// The hook for one rank's calls. It runs `die` at the fatal one.
    pub fn hook<Die: Fn() + Send + Sync + 'static>(
        &self,
        rank: usize,
        ranks: usize,
        die: Die,
    ) -> impl Fn(u64) -> Fault + Send + Sync + use<Die> {
        let Range { start, end } = self.fatal_calls;
        let is_victim = self.victims(ranks).contains(&rank);
        let fatal = is_victim.then(|| start + self.hash_of("death", rank, 0) % (end - start));
        let faults = self.clone();
        move |call| {
            if !faults.longest_delay.is_zero() {
                let share = faults.hash_of("delay", rank, call) as f64 / u64::MAX as f64;
                std::thread::sleep(faults.longest_delay.mul_f64(share));
            }
            if fatal != Some(call) {
                return Fault::None;
            }
            die();
            Fault::Die
        }
    }

    fn hash_of(&self, purpose: &str, rank: usize, call: u64) -> u64 {
        let hash = blake3::hash(format!("{purpose} {} {rank} {call}", self.seed).as_bytes());
        u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}
