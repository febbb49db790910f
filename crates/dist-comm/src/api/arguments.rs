//! Checks a collective's root, lengths and counts, and works out where its parts lie.

use super::caller::Caller;
use crate::backend::Parts;

/// Or why the call is refused.
pub(super) type Checked<T> = Result<T, String>;

/// A buffer's name and its number of elements.
type Buffer = (&'static str, usize);

impl Caller<'_> {
    #[inline]
    pub(super) fn check_root(&self, root: usize) -> Checked<()> {
        if root < self.size() {
            Ok(())
        } else {
            Err(format!("root {root} is no rank of a communicator of {}", self.size()))
        }
    }

    /// Divides `whole` among the ranks, given this rank's `own` part.
    pub(super) fn divide<T>(
        &self,
        whole: Buffer,
        counts: Option<&[usize]>,
        (own_name, own): Buffer,
    ) -> Checked<Parts> {
        let Some(counts) = counts else { return self.even::<T>(whole, own) };
        let parts = self.varying::<T>(whole, counts)?;
        match counts[self.rank()] {
            count if count == own => Ok(parts),
            count => {
                Err(format!("the {own_name} has {own} elements, but this rank's count is {count}"))
            }
        }
    }

    /// The parts of a buffer that only the root has, and those of the buffer that each rank has.
    pub(super) fn divide_at<T>(
        &self,
        root: usize,
        whole: Buffer,
        counts: Option<&[usize]>,
        own: Buffer,
    ) -> Checked<(Parts, Parts)> {
        self.check_root(root)?;
        let whole =
            if self.rank() == root { self.divide::<T>(whole, counts, own)? } else { Parts::NONE };
        Ok((whole, Parts::Only { rank: root, len: own.1 * size_of::<T>() }))
    }

    pub(super) fn even<T>(&self, (name, len): Buffer, each: usize) -> Checked<Parts> {
        if each.checked_mul(self.size()) == Some(len) {
            Ok(Parts::Even(each * size_of::<T>()))
        } else {
            Err(format!(
                "the {name} has {len} elements, but needs {each} for each of {} ranks",
                self.size()
            ))
        }
    }

    pub(super) fn varying<T>(&self, (name, len): Buffer, counts: &[usize]) -> Checked<Parts> {
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if counts.len() != self.size() {
            return Err(format!(
                "there are {} counts for the {name}, but {} ranks",
                counts.len(),
                self.size()
            ));
        }
        if total != len as u128 {
            return Err(format!("the {name} has {len} elements, but its counts add up to {total}"));
        }
        Ok(Parts::of_lengths(counts.iter().map(|count| count * size_of::<T>())))
    }
}
