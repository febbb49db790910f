//! What every kind of communicator is underneath: one of distworld's, and what MPI attaches to it.
//!
//! An intercommunicator is a communicator of both its sides, of which one range of ranks is *local* and
//! the other *remote*. In any other, both ranges are all its ranks.

use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use distworld::{ANY_SOURCE, ANY_TAG, Comm, Communicator, Nonblocking, SourceFilter, TagFilter};

use crate::attribute::Attributes;
use crate::datatype::signature::{Element, PRIMITIVES};
use crate::topology::Grid;
use crate::{Rank, Tag, lock, natural};

/// As a source or a tag, it matches any.
pub(crate) const ANY: i32 = -1;

static ALL: Mutex<Vec<Weak<State>>> = Mutex::new(Vec::new());

/// Gives a communicator's handle. Other crates cannot name this trait, and so cannot make communicators.
pub trait AsHandle {
    #[doc(hidden)]
    fn as_handle(&self) -> &Handle;
}

/// Clones are the same communicator.
#[derive(Clone)]
pub struct Handle(Arc<State>);

pub struct State {
    pub(crate) comm: Comm,
    pub(crate) local: Range<usize>,
    pub(crate) remote: Range<usize>,
    pub(crate) grid: Option<Grid>,
    pub(crate) name: Mutex<String>,
    pub(crate) attributes: Attributes,
    /// Kept, since making them would add a tenth to a short message.
    by_primitive: [OnceLock<Calls>; PRIMITIVES.len()],
}

/// The communicator's calls, on bytes that hold one kind of element.
pub(crate) struct Calls {
    pub blocking: Communicator,
    pub nonblocking: Nonblocking<'static>,
}

pub(crate) enum CallsRef<'a> {
    Kept(&'a Calls),
    New(Box<Calls>),
}

impl Handle {
    pub(crate) fn new(comm: Comm, grid: Option<Grid>) -> Self {
        let all = 0..comm.size();
        Self::with_sides(comm, [all.clone(), all], grid)
    }

    pub(crate) fn with_sides(
        comm: Comm,
        [local, remote]: [Range<usize>; 2],
        grid: Option<Grid>,
    ) -> Self {
        let (name, attributes, by_primitive) = Default::default();
        let state = Arc::new(State { comm, local, remote, grid, name, attributes, by_primitive });
        let mut all = lock(&ALL);
        if all.len() == all.capacity() {
            all.retain(|state| state.strong_count() > 0);
        }
        all.push(Arc::downgrade(&state));
        Self(state)
    }

    pub(crate) fn named(self, name: &str) -> Self {
        name.clone_into(&mut lock(&self.name));
        self
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn all() -> Vec<Arc<State>> {
        lock(&ALL).iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn close_all() {
        Self::all().iter().for_each(|state| state.comm.close());
    }

    /// Ends every call of this process, and those of other ranks that wait for it.
    pub(crate) fn revoke_all(reason: &str) {
        Self::all().iter().for_each(|state| state.comm.revoke(reason));
    }
}

impl State {
    pub(crate) fn is_inter(&self) -> bool {
        self.local != self.remote
    }

    /// The communicator, for a `call` that MPI or rsmpi does not have between two sides.
    #[track_caller]
    pub(crate) fn intra(&self, call: &str) -> &Comm {
        assert!(!self.is_inter(), "an intercommunicator has no {call}; merge it first");
        &self.comm
    }

    #[inline]
    pub(crate) fn calls(&self, element: Element) -> CallsRef<'_> {
        let new = |typed: Communicator| {
            let blocking = typed.with_partial_receives();
            Calls { nonblocking: blocking.nonblocking(), blocking }
        };
        match element {
            Element::Primitive(index) => {
                let index = usize::from(index);
                let typed = || new((*self.comm).with_dtype(PRIMITIVES[index]));
                CallsRef::Kept(self.by_primitive[index].get_or_init(typed))
            }
            Element::Mixed(hash) => CallsRef::New(Box::new(new((*self.comm).with_signature(hash)))),
        }
    }

    /// The rank in `comm` of a destination or a source.
    #[inline]
    #[track_caller]
    pub(crate) fn peer(&self, rank: Rank) -> usize {
        let size = self.remote.len();
        match usize::try_from(rank) {
            Ok(rank) if rank < size => self.remote.start + rank,
            _ => panic!("there is no rank {rank} in a group of {size}"),
        }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn filters(&self, source: Rank, tag: Tag) -> (SourceFilter, TagFilter) {
        let source = if source == ANY { ANY_SOURCE } else { self.peer(source).into() };
        (source, if tag == ANY { ANY_TAG } else { wire_tag(tag).into() })
    }
}

#[inline]
#[track_caller]
pub(crate) fn wire_tag(tag: Tag) -> u32 {
    natural("the tag", tag) as u32
}

impl Deref for Handle {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.0
    }
}

impl Deref for CallsRef<'_> {
    type Target = Calls;

    #[inline]
    fn deref(&self) -> &Calls {
        match self {
            Self::Kept(calls) => calls,
            Self::New(calls) => calls,
        }
    }
}
