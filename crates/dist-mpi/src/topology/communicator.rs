//! What every communicator can do, but for messages and collectives.

use std::ffi::c_int;

use super::group::{AsProcesses, ranks_in};
use super::{
    AnyProcess, CartesianCommunicator, Color, CommunicatorRelation, Grid, Group, GroupRelation,
    InterCommunicator, Key, Process, Rank, SimpleCommunicator, UserGroup, processes,
};
use crate::attribute::CommAttribute;
use crate::datatype::{Buffer, BufferMut, Datatype};
use crate::environment::with_job;
use crate::handle::{AsHandle, Handle, wire_tag};
use crate::wire::Typed;
use crate::{Count, Tag, check, lock, natural, to_count};

/// A group of processes that communicate. The calls that make a new one are collective, unless they say
/// otherwise.
pub trait Communicator: AsHandle {
    /// How many processes messages can go to: those of the other side, on an intercommunicator.
    fn target_size(&self) -> Rank {
        self.as_handle().remote.len() as Rank
    }

    /// How many processes it has, on this side.
    #[inline]
    fn size(&self) -> Rank {
        self.as_handle().local.len() as Rank
    }

    /// This process's number among those.
    #[inline]
    fn rank(&self) -> Rank {
        let handle = self.as_handle();
        (handle.comm.rank() - handle.local.start) as Rank
    }

    /// A process to send to, receive from or use as a root.
    #[inline]
    #[track_caller]
    fn process_at_rank(&self, r: Rank) -> Process<'_> {
        self.as_handle().peer(r);
        Process { of: self.any_process(), rank: r }
    }

    /// The source that matches every process.
    #[inline]
    fn any_process(&self) -> AnyProcess<'_> {
        AnyProcess(self.as_handle())
    }

    /// The process of this one's rank.
    fn this_process(&self) -> Process<'_> {
        Process { of: self.any_process(), rank: self.rank() }
    }

    /// Compares it with `other`. It involves no other process.
    #[track_caller]
    fn compare(&self, other: &dyn Communicator) -> CommunicatorRelation {
        let (ours, theirs) = (self.as_handle(), other.as_handle());
        if ours.is(theirs) {
            return CommunicatorRelation::Identical;
        }
        let remote =
            |handle: &Handle| UserGroup(processes::of(&handle.comm, handle.remote.clone()));
        match [self.group().compare(&other.group()), remote(ours).compare(&remote(theirs))] {
            [GroupRelation::Identical, GroupRelation::Identical] => CommunicatorRelation::Congruent,
            sides if sides.contains(&GroupRelation::Unequal) => CommunicatorRelation::Unequal,
            _ => CommunicatorRelation::Similar,
        }
    }

    /// The same processes and grid, with messages and collectives of their own.
    #[track_caller]
    fn duplicate(&self) -> SimpleCommunicator {
        let handle = self.as_handle();
        let duplicate =
            Handle::new(check(handle.intra("duplicate").duplicate()), handle.grid.clone());
        handle.attributes.copy_to(&duplicate.attributes);
        SimpleCommunicator(duplicate)
    }

    /// The processes that pass the same `color`, in their present order.
    #[track_caller]
    fn split_by_color(&self, color: Color) -> Option<SimpleCommunicator> {
        self.split_by_color_with_key(color, 0)
    }

    /// The processes that pass the same `color`, ordered by `key` and then by rank.
    #[track_caller]
    fn split_by_color_with_key(&self, color: Color, key: Key) -> Option<SimpleCommunicator> {
        split(self.as_handle(), color.0, key, None)
    }

    /// The processes of this host, ordered by `key` and then by rank.
    #[track_caller]
    fn split_shared(&self, key: c_int) -> SimpleCommunicator {
        let host = Handle::new(check(self.as_handle().intra("split").split_by_host()), None);
        split(&host, Some(0), key, None).expect("it has a colour")
    }

    /// The processes of `group`, if this is one of them. Groups that different processes pass must be the
    /// same or have no process in common.
    #[track_caller]
    fn split_by_subgroup_collective(&self, group: &dyn Group) -> Option<SimpleCommunicator> {
        let (ranks, own) = (ranks_of(group, &self.group()), group.rank());
        split(self.as_handle(), own.map(|_| ranks[0] as Rank), own.unwrap_or(0), None)
    }

    /// The same, but only the processes of `group` need call it.
    #[track_caller]
    fn split_by_subgroup(&self, group: &dyn Group) -> Option<SimpleCommunicator> {
        self.split_by_subgroup_with_tag(group, 0)
    }

    /// The same, where `tag` tells apart the calls that threads make at once.
    #[track_caller]
    fn split_by_subgroup_with_tag(
        &self,
        group: &dyn Group,
        tag: Tag,
    ) -> Option<SimpleCommunicator> {
        group.rank()?;
        let (comm, ranks) = (self.as_handle().intra("split"), ranks_of(group, &self.group()));
        Some(SimpleCommunicator(Handle::new(check(comm.subgroup(&ranks, wire_tag(tag))), None)))
    }

    /// Its processes, on this side.
    #[track_caller]
    fn group(&self) -> UserGroup {
        let handle = self.as_handle();
        UserGroup(processes::of(&handle.comm, handle.local.clone()))
    }

    /// Ends every process of the job with `errorcode`.
    fn abort(&self, errorcode: c_int) -> ! {
        self.as_handle().comm.abort(errorcode)
    }

    /// Whether it is an intercommunicator.
    fn test_inter(&self) -> bool {
        self.as_handle().is_inter()
    }

    /// Names it, in this process.
    fn set_name(&self, name: &str) {
        name.clone_into(&mut lock(&self.as_handle().name));
    }

    /// Its name, which is empty if it has none.
    fn get_name(&self) -> String {
        lock(&self.as_handle().name).clone()
    }

    /// Puts the first ranks on a grid, and gives the others `None`. No rank is reordered.
    #[track_caller]
    fn create_cartesian_communicator(
        &self,
        dims: &[Count],
        periods: &[bool],
        reorder: bool,
    ) -> Option<CartesianCommunicator> {
        let ((grid, cells), _) = (Grid::new(dims, periods, self.size()), reorder);
        let on_grid = split(self.as_handle(), (self.rank() < cells).then_some(0), 0, Some(grid))?;
        Some(CartesianCommunicator(on_grid.0))
    }

    /// The rank that this process would have on such a grid. It involves no other process.
    #[track_caller]
    fn cartesian_map(&self, dims: &[Count], periods: &[bool]) -> Option<Rank> {
        let (_, cells) = Grid::new(dims, periods, self.size());
        Some(self.rank()).filter(|&rank| rank < cells)
    }

    /// How many bytes `incount` elements take when packed.
    #[track_caller]
    fn pack_size<Dt: Datatype>(&self, incount: Count, datatype: &Dt) -> Count
    where
        Self: Sized,
    {
        to_count(natural("the count", incount).saturating_mul(datatype.typemap().size))
    }

    /// A buffer's values, with no gaps between them.
    #[track_caller]
    fn pack<Buf: Buffer + ?Sized>(&self, inbuf: &Buf) -> Vec<u8>
    where
        Self: Sized,
    {
        Typed::input(inbuf).bytes.into_vec()
    }

    /// Packs them into `outbuf` from byte `position` on, and returns the position after them.
    #[track_caller]
    fn pack_into<Buf: Buffer + ?Sized>(
        &self,
        inbuf: &Buf,
        outbuf: &mut [u8],
        position: Count,
    ) -> Count
    where
        Self: Sized,
    {
        let bytes = Typed::input(inbuf).bytes;
        let range = packed_range(position, bytes.len(), outbuf.len());
        outbuf[range.clone()].copy_from_slice(bytes.as_ref());
        to_count(range.end)
    }

    /// Fills `outbuf` from byte `position` of `inbuf` on, and returns the position after what it read.
    ///
    /// # Safety
    /// Those bytes were packed from values of the same primitive types.
    #[track_caller]
    unsafe fn unpack_into<Buf: BufferMut + ?Sized>(
        &self,
        inbuf: &[u8],
        outbuf: &mut Buf,
        position: Count,
    ) -> Count
    where
        Self: Sized,
    {
        let mut bytes = Typed::output(outbuf).bytes;
        let range = packed_range(position, bytes.len(), inbuf.len());
        bytes.as_mut().copy_from_slice(&inbuf[range.clone()]);
        bytes.deliver_all();
        to_count(range.end)
    }

    /// The intercommunicator to the processes that spawned this one, if any did.
    #[track_caller]
    fn parent(&self) -> Option<InterCommunicator> {
        with_job(|job| job.parent.clone()).map(InterCommunicator)
    }
}

/// The attributes of a communicator. They are apart from [`Communicator`] so that it can be a `dyn`.
pub trait AnyCommunicator: Communicator {
    /// Its value of type `A`, if it has one.
    fn get_attr<A: CommAttribute>(&self) -> Option<&A>;

    /// Attaches a value, in place of any of the same type.
    fn set_attr<A: CommAttribute>(&mut self, val: A);
}

impl<C: Communicator + ?Sized> AnyCommunicator for C {
    #[track_caller]
    fn get_attr<A: CommAttribute>(&self) -> Option<&A> {
        self.as_handle().attributes.get()
    }

    fn set_attr<A: CommAttribute>(&mut self, val: A) {
        self.as_handle().attributes.set(val);
    }
}

/// `colour` is not negative.
#[track_caller]
pub(super) fn split(
    handle: &Handle,
    colour: Option<c_int>,
    key: Key,
    grid: Option<Grid>,
) -> Option<SimpleCommunicator> {
    let (colour, key) = (colour.map(|colour| colour as usize), key.abs_diff(Key::MIN) as usize);
    Some(SimpleCommunicator(Handle::new(check(handle.intra("split").split(colour, key))?, grid)))
}

#[track_caller]
fn ranks_of(group: &dyn Group, within: &UserGroup) -> Vec<usize> {
    let ranks = ranks_in(group.processes(), within.processes()).into_iter();
    let ranks: Option<_> = ranks.map(|rank| Some(rank? as usize)).collect();
    ranks.expect("the group has a process that the communicator lacks")
}

#[track_caller]
fn packed_range(position: Count, len: usize, room: usize) -> std::ops::Range<usize> {
    let start = natural("the position", position);
    assert!(
        start + len <= room,
        "{len} bytes from position {start} pass the end of {room} packed bytes"
    );
    start..start + len
}
