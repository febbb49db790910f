//! NCCL's functions, as `nccl.h` has them. Handles are numbers.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::SUCCESS;
use super::communicator::{COMMUNICATORS, Communicator, Entered, Task};
use super::wire::Wire;
use super::work::{Kind, Work};
use crate::cuda::stream::Stream;
use crate::script::{self, Action, consult};
use crate::{put, require, say, violation};

#[repr(C)]
struct UniqueId([u8; 128]);

/// How every version of the config begins.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

/// The calls since `ncclGroupStart`.
#[derive(Default)]
struct Group {
    /// The communicator's handle, the stay in it, and the stream's handle.
    target: Option<(usize, Entered, usize)>,
    work: Vec<Work>,
    action: Action,
    error: Option<c_int>,
}

thread_local! {
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Option<&mut c_int>) -> c_int {
    put(version, super::version())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_code: c_int) -> *const c_char {
    c"a scripted error".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Option<&mut UniqueId>) -> c_int {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    consult!("ncclGetUniqueId");
    let name = format!("nccl-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
    std::fs::create_dir(std::env::temp_dir().join(&name)).unwrap();
    // At the end, so that all of an id must travel.
    let mut bytes = [b' '; 128];
    bytes[127 - name.len()..].copy_from_slice(format!("{name}\0").as_bytes());
    put(id, UniqueId(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    comm: Option<&mut usize>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: &Config,
) -> c_int {
    let action = consult!("ncclCommInitRankConfig");
    require!(config.magic == 0xcafe_beef && config.version >= 21_400, "an uninitialised config");
    require!(
        config.size >= 24 && config.size.is_multiple_of(8),
        "a config of {} bytes",
        config.size
    );
    require!((0..size).contains(&rank), "rank {rank} of {size}");
    let name = CStr::from_bytes_with_nul(&id.0).unwrap_or_else(|_| violation("a damaged id"));
    let folder = std::env::temp_dir().join(name.to_string_lossy().trim());
    let wire = Wire::join(folder, rank as usize, size as usize);
    let handle = COMMUNICATORS.add(Communicator::new(wire, config.blocking != 0));
    put(comm, handle);
    say(if config.blocking == 0 { "ncclCommInitRankConfig" } else { "blocking mode" });
    Entered::new(handle).0.begin(Task::Join, action)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: usize, state: Option<&mut c_int>) -> c_int {
    let entered = Entered::new(comm);
    consult!("ncclCommGetAsyncError");
    put(state, entered.0.poll())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: usize) -> c_int {
    let entered = Entered::new(comm);
    entered.0.begin(Task::Finalize, consult!("ncclCommFinalize"))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: usize) -> c_int {
    end("ncclCommDestroy", comm, Communicator::destroy)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: usize) -> c_int {
    end("ncclCommAbort", comm, Communicator::abort)
}

fn end(name: &'static str, comm: usize, end: fn(&Communicator)) -> c_int {
    let entered = Entered::new(comm);
    end(&entered.0);
    entered.0.free();
    COMMUNICATORS.remove(comm);
    say(name);
    consult!(name);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> c_int {
    require!(GROUP.replace(Some(Group::default())).is_none(), "a group was left open");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> c_int {
    let group = GROUP.take().unwrap_or_else(|| violation("ncclGroupEnd with no group"));
    match (group.error, group.target) {
        (None, Some((_, entered, stream))) => {
            let find = if entered.0.is_blocking { Stream::get } else { Stream::get_on_new_thread };
            entered.0.begin(Task::Launch(find(stream), group.work), group.action)
        }
        (error, _) => error.unwrap_or(SUCCESS),
    }
}

fn submit(name: &'static str, work: Work, comm: usize, stream: usize) -> c_int {
    if GROUP.with_borrow(Option::is_none) {
        ncclGroupStart();
        submit(name, work, comm, stream);
        return ncclGroupEnd();
    }
    GROUP.with_borrow_mut(|group| {
        let group = group.as_mut().unwrap();
        let target = group.target.get_or_insert_with(|| (comm, Entered::new(comm), stream));
        require!((target.0, target.2) == (comm, stream), "a group spans communicators or streams");
        target.1.0.require_ready();
        work.check(&target.1.0.wire);
        match script::on(name) {
            Action::Return(code) => return *group.error.insert(code),
            Action::Behave => {}
            action => group.action = action,
        }
        group.work.push(work);
        SUCCESS
    })
}

/// Exports calls that take their buffers, a count, a type, more arguments, a communicator and a stream.
macro_rules! calls {
    ($(fn $name:ident($first:ident $(, $second:ident)?; $($more:ident),*) => $kind:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            $first: u64, $($second: u64,)? count: usize, dtype: c_int, $($more: c_int,)*
            comm: usize, stream: usize,
        ) -> c_int {
            let output = *[$first $(, $second)?].last().unwrap();
            let work = Work { kind: $kind, input: $first, output, count, dtype };
            submit(stringify!($name), work, comm, stream)
        }
    )*};
}

calls! {
    fn ncclAllReduce(input, output; op) => Kind::AllReduce { op };
    fn ncclReduce(input, output; op, root) => Kind::Reduce { op, root: root as usize };
    fn ncclReduceScatter(input, output; op) => Kind::ReduceScatter { op };
    fn ncclBroadcast(input, output; root) => Kind::Broadcast { root: root as usize };
    fn ncclAllGather(input, output;) => Kind::AllGather;
    fn ncclSend(input; peer) => Kind::Send { peer: peer as usize };
    fn ncclRecv(output; peer) => Kind::Recv { peer: peer as usize };
}
