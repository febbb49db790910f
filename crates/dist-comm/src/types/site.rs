//! The line of the user's program that made a call, which errors and reports name.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::Location;
use std::ptr::NonNull;
use std::sync::Mutex;

use dist_rdzv::guest::without_forks;

use crate::util::lock;

/// A named line is kept for the life of the process, so their number and their paths are bounded.
const MAX_NAMED: usize = 1 << 16;
/// How much of the end of a path is kept.
const MAX_PATH: usize = 256;

/// A line of Rust, or a line that a binding for another language has named.
///
/// Every request holds one, so it is a single word: a `&'static Location`, or a `&'static Named` with
/// its lowest bit set.
#[derive(Clone, Copy)]
pub(crate) struct Site(NonNull<()>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Named<'a> {
    line: u32,
    file: &'a str,
}

const _: () = assert!(align_of::<Location>() > 1 && align_of::<Named>() > 1);

// SAFETY: it stands for a shared reference to a type that is `Sync`.
unsafe impl Send for Site {}
// SAFETY: as above.
unsafe impl Sync for Site {}

impl Site {
    #[inline(always)]
    #[track_caller]
    pub(crate) fn caller() -> Self {
        Self(NonNull::from(Location::caller()).cast())
    }

    /// Equal arguments give the same site.
    pub(crate) fn named(file: &str, line: u32) -> Self {
        static ALL: Mutex<BTreeSet<&'static Named<'static>>> = Mutex::new(BTreeSet::new());
        static UNKNOWN: Named<'static> = Named { file: "an unknown file", line: 0 };
        let file = &file[file.ceil_char_boundary(file.len().saturating_sub(MAX_PATH))..];
        let named = without_forks(|| {
            let mut all = lock(&ALL);
            // The set is borrowed with a shorter lifetime, so that the search needs no copy of `file`.
            let known = (&*all as &BTreeSet<&Named<'_>>).get(&Named { file, line });
            if let Some(&known) = known {
                return NonNull::from(known).cast();
            }
            if all.len() == MAX_NAMED {
                return NonNull::from(&UNKNOWN).cast();
            }
            let new = &*Box::leak(Box::new(Named { file: file.to_owned().leak(), line }));
            all.insert(new);
            NonNull::from(new).cast::<()>()
        });
        Self(named.map_addr(|address| address | 1))
    }

    /// A number that no other site has.
    #[inline]
    pub(crate) fn id(self) -> usize {
        self.0.addr().get()
    }

    pub(crate) fn file_and_line(self) -> (&'static str, u32) {
        let target = self.0.as_ptr().map_addr(|address| address & !1);
        if self.id() & 1 == 0 {
            // SAFETY: `caller` made it, from a `&'static Location`.
            let location = unsafe { &*target.cast::<Location<'static>>() };
            (location.file(), location.line())
        } else {
            // SAFETY: `named` made it, from a static or a leaked `Named`, whose path is so too.
            let named = unsafe { &*target.cast::<Named<'static>>() };
            (named.file, named.line)
        }
    }
}

/// Such as `train.rs:40`.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (file, line) = self.file_and_line();
        write!(f, "{file}:{line}")
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_line_is_kept_once_and_a_long_path_loses_its_start() {
        assert_eq!(Site::caller().file_and_line(), (file!(), line!()));
        let site = Site::named(&String::from("train.py"), 12);
        assert_eq!(site.to_string(), "train.py:12");
        assert_eq!(site.id(), Site::named("train.py", 12).id());
        assert_ne!(site.id(), Site::named("train.py", 13).id());
        let long = Site::named(&format!("{}/a.py", "é".repeat(200)), 1);
        assert_eq!(long.to_string(), format!("{}/a.py:1", "é".repeat(125)));
    }
}
