//! Seeded random programs: collectives and messages, blocking or not, on groups that come and go.
//!
//! Every rank derives the same steps from the seed, and checks each result against a plain model.
//! Whether it blocks in a call, when it waits for a request and when it dawdles are its own choices.

use std::cell::Cell;
use std::time::Duration;

use distworld::{ANY_SOURCE, Communicator, Op, Operator, Request, Result};

use crate::Outcome;
use crate::data::{assert_bits, pattern, random, tile, tree};

const STEPS: usize = 150;
const MOST_GROUPS: usize = 5;

struct Group {
    comm: Communicator,
    /// Their ranks in the world, as the model expects them.
    members: Vec<usize>,
}

/// Waits for a request and checks its result.
type Pending = Box<dyn FnOnce() -> Result<()>>;

/// `calls-program SEED...`
pub fn run(world: &Communicator, seeds: &[String]) -> Outcome {
    for seed in seeds {
        program(world, seed.parse()?).map_err(|error| format!("seed {seed}: {error}"))?;
    }
    Ok(())
}

fn program(world: &Communicator, seed: usize) -> Result<()> {
    // One entry for each split, with `None` where this rank was left out.
    let mut groups =
        vec![Some(Group { comm: world.clone(), members: (0..world.size()).collect() })];
    let mut pending: Vec<Pending> = Vec::new();
    for number in 0..STEPS {
        let shared = Dice::new(&[seed, number]);
        let which = shared.below(groups.len());
        match (shared.below(12), &groups[which]) {
            (0, _) if which > 0 => drop(groups.remove(which)),
            (1 | 2, parent) if groups.len() < MOST_GROUPS => {
                let child = parent.as_ref().map(|parent| divide(parent, &shared)).transpose()?;
                groups.push(child.flatten());
            }
            (_, Some(group)) => pending.extend(Step::new(group, seed, number, shared).make()?),
            (_, None) => {}
        }

        let own = Dice::new(&[seed, number, world.rank()]);
        while !pending.is_empty() && own.below(4) == 0 {
            pending.remove(own.below(pending.len()))()?;
        }
        if own.below(30) == 0 {
            // Long enough for the others to stop spinning and sleep.
            std::thread::sleep(Duration::from_millis(4));
        }
    }
    pending.into_iter().try_for_each(|finish| finish())
}

fn divide(Group { comm, members }: &Group, dice: &Dice) -> Result<Option<Group>> {
    if dice.below(3) == 0 {
        return Ok(Some(Group { comm: comm.duplicate()?, members: members.clone() }));
    }
    let colours = 1 + dice.below(2);
    let wish = |_| ((dice.below(8) > 0).then(|| dice.below(colours)), dice.below(3));
    let wishes: Vec<_> = members.iter().map(wish).collect();
    let (colour, key) = wishes[comm.rank()];
    let mut ranks: Vec<_> = (0..comm.size()).filter(|&rank| wishes[rank].0 == colour).collect();
    ranks.sort_by_key(|&rank| (wishes[rank].1, rank));
    let members = ranks.into_iter().map(|rank| members[rank]).collect();
    Ok(comm.split(colour, key)?.map(|comm| Group { comm, members }))
}

struct Dice(Cell<usize>);

impl Dice {
    fn new(name: &[usize]) -> Self {
        Self(Cell::new(random(name)))
    }

    fn below(&self, bound: usize) -> usize {
        self.0.set(random(&[self.0.get()]));
        self.0.get() % bound
    }
}

/// Composes two maps `x -> a * x + b` of 16 bits. That is associative, and does not commute.
fn compose(left: u32, right: u32) -> u32 {
    let (a, b, c, d) = (left >> 16 | 1, left & 0xffff, right >> 16 | 1, right & 0xffff);
    (a * c) << 16 | (b * c + d) & 0xffff
}

/// One call on one group.
struct Step<'a> {
    comm: &'a Communicator,
    members: &'a [usize],
    seed: usize,
    number: usize,
    dice: Dice,
    len: usize,
    root: usize,
    is_blocking: bool,
    is_varying: bool,
}

/// Makes a call that works in place, by the face that the step chose.
macro_rules! in_place {
    ($step:ident.$call:ident($data:expr $(, $after:expr)*), $expected:expr) => {{
        let (mut data, check) = ($data, $step.checker(stringify!($call), $expected));
        if $step.is_blocking {
            $step.comm.$call(&mut data $(, $after)*).map(|()| check(data)).map(|()| None)
        } else {
            Ok(later($step.comm.nonblocking().$call(data $(, $after)*), check))
        }
    }};
}

/// The same for a call with an input and an output, which `_` stands for.
macro_rules! apart {
    ($step:ident.$call:ident($input:expr, $([$between:expr],)? _ $(, $after:expr)*), $expected:expr) => {{
        let (input, expected): (_, Vec<u32>) = ($input, $expected);
        let mut output = vec![0; expected.len()];
        let check = $step.checker(stringify!($call), expected);
        if $step.is_blocking {
            $step.comm.$call(&input, $($between,)? &mut output $(, $after)*).map(|()| check(output)).map(|()| None)
        } else {
            let request = $step.comm.nonblocking().$call(input, $($between,)? output $(, $after)*);
            Ok(later(request, |(_, output)| check(output)))
        }
    }};
}

fn later<T: 'static>(request: Request<T>, check: impl FnOnce(T) + 'static) -> Option<Pending> {
    Some(Box::new(|| request.wait().map(check)))
}

impl<'a> Step<'a> {
    fn new(Group { comm, members }: &'a Group, seed: usize, number: usize, dice: Dice) -> Self {
        let len = dice.below([2, 10, 10, 600, 600, 600, 20_000, 120_000][dice.below(8)]);
        let (root, is_varying) = (dice.below(comm.size()), dice.below(2) == 0);
        let is_blocking = random(&[seed, number, comm.rank(), 0]).is_multiple_of(2);
        Self { comm, members, seed, number, dice, len, root, is_blocking, is_varying }
    }

    fn make(&self) -> Result<Option<Pending>> {
        match self.dice.below(8) {
            0 | 1 => self.reduction(Op::Sum, u32::wrapping_add),
            2 => self.reduction(compose, compose),
            3..=5 => self.movement(),
            _ => self.message(),
        }
    }

    fn checker(&self, call: &'static str, expected: Vec<u32>) -> impl FnOnce(Vec<u32>) + use<> {
        let Self { seed, number, .. } = *self;
        move |actual| {
            assert_bits(&actual, &expected, format_args!("seed {seed}, step {number}, {call}"))
        }
    }

    fn pattern(&self, from: usize, to: usize) -> Vec<u32> {
        pattern(&[self.seed, self.number, self.members[from], to], |bits| bits as u32)
    }

    fn count(&self, from: usize, to: usize) -> usize {
        let uneven = self.len * (random(&[self.number, from, to]) % 4) / 3;
        if self.is_varying { uneven } else { self.len }
    }

    /// What rank `from` has for rank `to`.
    fn part(&self, from: usize, to: usize) -> Vec<u32> {
        tile(&self.pattern(from, to), self.count(from, to))
    }

    fn for_each_rank<T>(&self, value: impl Fn(usize) -> T) -> Vec<T> {
        (0..self.comm.size()).map(value).collect()
    }

    fn reduction(
        &self,
        op: impl Operator<u32> + Send + 'static,
        model: fn(u32, u32) -> u32,
    ) -> Result<Option<Pending>> {
        let Self { len, root, .. } = *self;
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let patterns = self.for_each_rank(|rank| self.pattern(rank, 0));
        let first = |ranks: usize, len| tile(&tree(&patterns[..ranks], model), len);
        let own = tile(&patterns[rank], len);
        match self.dice.below(6) {
            0 | 1 => in_place!(self.all_reduce(own, op), first(size, len)),
            2 if rank == root => in_place!(self.reduce(own, op, root), first(size, len)),
            2 => in_place!(self.reduce(own.clone(), op, root), own),
            3 if self.is_varying => in_place!(self.scan(own, op), first(rank + 1, len)),
            3 => in_place!(self.exclusive_scan(own, op), first(rank.max(1), len)),
            _ => {
                let counts = self.for_each_rank(|rank| self.count(0, rank));
                let (start, total) = (counts[..rank].iter().sum(), counts.iter().sum());
                let input = tile(&patterns[rank], total);
                let part = first(size, total)[start..][..counts[rank]].to_vec();
                if self.is_varying {
                    apart!(self.reduce_scatter_v(input, [&counts], _, op), part)
                } else {
                    apart!(self.reduce_scatter(input, _, op), part)
                }
            }
        }
    }

    fn movement(&self) -> Result<Option<Pending>> {
        let (rank, root) = (self.comm.rank(), self.root);
        let from = |from| self.for_each_rank(|to| self.part(from, to)).concat();
        let to = |to| self.for_each_rank(|from| self.part(from, to)).concat();
        let counts_from = |from| self.for_each_rank(|to| self.count(from, to));
        let counts_to = |to| self.for_each_rank(|from| self.count(from, to));
        let at_root = |whole: Vec<u32>| if rank == root { whole } else { Vec::new() };
        let (given, taken) = (self.part(rank, root), self.part(root, rank));
        match (self.dice.below(6), self.is_varying) {
            (0, _) if self.is_blocking => self.comm.barrier().map(|()| None),
            (0, _) => Ok(later(self.comm.nonblocking().barrier(), drop)),
            (1, _) => {
                let data = |rank| tile(&self.pattern(rank, 0), self.len);
                in_place!(self.broadcast(data(rank), root), data(root))
            }
            (2, false) => apart!(self.all_gather(given, _), to(root)),
            (2, true) => apart!(self.all_gather_v(given, _, &counts_to(root)), to(root)),
            (3, false) => apart!(self.gather(given, _, root), at_root(to(root))),
            (3, true) => apart!(self.gather_v(given, _, &counts_to(root), root), at_root(to(root))),
            (4, false) => apart!(self.scatter(at_root(from(root)), _, root), taken),
            (4, true) => {
                apart!(self.scatter_v(at_root(from(root)), [&counts_from(root)], _, root), taken)
            }
            (_, false) => apart!(self.all_to_all(from(rank), _), to(rank)),
            (_, true) => {
                let (sends, receives) = (counts_from(rank), counts_to(rank));
                apart!(self.all_to_all_v(from(rank), [&sends], _, &receives), to(rank))
            }
        }
    }

    /// Each rank sends to the one `root` places on, which may be itself.
    fn message(&self) -> Result<Option<Pending>> {
        let (comm, rank, size) = (self.comm, self.comm.rank(), self.comm.size());
        let (dest, source) = ((rank + self.root) % size, (rank + size - self.root) % size);
        let (tag, data, expected) =
            (self.number as u32, self.part(rank, dest), self.part(source, rank));
        let mut room = vec![0; expected.len()];
        let check = self.checker("message", expected);
        match self.dice.below(3) {
            0 => {
                comm.send_recv(&data, dest, tag, &mut room, source, tag)?;
                check(room);
                Ok(None)
            }
            1 => {
                let request = comm.nonblocking().recv(room, ANY_SOURCE, tag);
                comm.send(&data, dest, tag)?;
                Ok(later(request, move |(room, status)| {
                    assert_eq!(status.source, source);
                    check(room);
                }))
            }
            _ => {
                let request = comm.nonblocking().send(data, dest, tag);
                assert_eq!(comm.probe(ANY_SOURCE, tag)?.count, room.len());
                check(comm.recv_vec(source, tag)?.0);
                // A send whose request is dropped is delivered all the same.
                Ok(later(request, drop).filter(|_| self.is_blocking))
            }
        }
    }
}
