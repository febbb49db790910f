//! Scenarios for the RDMA backend. They are small, since they run in an emulator.

use std::ops::Add;
use std::time::Duration;

use dist_tests::errors;
use distworld::{Comm, Op, Order, bf16};

use crate::data::{assert_bits, pattern, tile, tree};
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("rdma-everything", everything),
    ("rdma-neighbourly", neighbourly),
    ("rdma-last-words", last_words),
];

/// Of many magnitudes and both signs, so that any other order rounds differently.
fn period(rank: usize) -> Vec<f32> {
    pattern(&[rank], |bits| (bits as i32 >> 8) as f32 / (1 << (bits % 13)) as f32)
}

fn values(rank: usize, len: usize) -> Vec<f32> {
    tile(&period(rank), len)
}

/// The sum over the first `ranks` ranks.
fn sums(ranks: usize, len: usize) -> Vec<f32> {
    tile(&tree(&(0..ranks).map(period).collect::<Vec<_>>(), f32::add), len)
}

fn report(world: &Comm) -> Outcome {
    println!("rank {} of {} is right over {}", world.rank(), world.size(), world.transport());
    Ok(())
}

/// `rdma-everything LENGTH...`: every collective and kind of message.
fn everything(lengths: &[String]) -> Outcome {
    let world = distworld::init()?;
    for len in lengths {
        along_the_ring(&world, len.parse()?)?;
        between_all(&world, len.parse()?)?;
    }
    let half = world.split(Some(world.rank() % 2), 0)?.ok_or("no half")?;
    along_the_ring(&half, 3000)?;
    report(&world)
}

/// `rdma-neighbourly LENGTH`: the collectives that need only links between neighbours.
fn neighbourly(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    along_the_ring(&world, args[0].parse()?)?;
    report(&world)
}

fn along_the_ring(world: &Comm, len: usize) -> Outcome {
    let (rank, size) = (world.rank(), world.size());
    let (own, total, root, part) = (values(rank, len), sums(size, len), size / 2, len / size);
    let in_place = |call: &dyn Fn(&mut [f32]) -> distworld::Result<()>| {
        let mut data = own.clone();
        call(&mut data).map(|()| data)
    };
    world.barrier()?;
    assert_bits(&in_place(&|data| world.all_reduce(data, Op::Sum))?, &total, "all_reduce");
    assert_bits(
        &world.nonblocking().all_reduce(own.clone(), Op::Sum).wait()?,
        &total,
        "nonblocking",
    );
    let reduced = in_place(&|data| world.reduce(data, Op::Sum, root))?;
    assert_bits(&reduced, if rank == root { &total } else { &own }, "reduce");
    assert_bits(&in_place(&|data| world.scan(data, Op::Sum))?, &sums(rank + 1, len), "scan");
    assert_bits(
        &in_place(&|data| world.exclusive_scan(data, Op::Sum))?,
        &sums(rank.max(1), len),
        "exclusive_scan",
    );
    assert_bits(&in_place(&|data| world.broadcast(data, root))?, &values(root, len), "broadcast");

    let whole =
        |value: &dyn Fn(usize) -> usize| tile(&pattern(&[], |bits| value(bits % 1000) as f32), len);
    let mut counts = whole(&|base| base + rank);
    world.with_order(Order::Any).all_reduce(&mut counts, Op::Sum)?;
    assert_bits(&counts, &whole(&|base| base * size + size * (size - 1) / 2), "any order");

    let narrow = |wide: Vec<f32>| wide.into_iter().map(bf16::from_f32).collect::<Vec<_>>();
    let rounded = |rank| narrow(period(rank)).into_iter().map(bf16::to_f32).collect();
    let mut halves = tile(&narrow(period(rank)), len);
    world.all_reduce(&mut halves, Op::Sum)?;
    let sum = tree(&(0..size).map(rounded).collect::<Vec<_>>(), f32::add);
    assert_bits(&halves, &tile(&narrow(sum), len), "bf16");

    let (mut mine, mut all) = (vec![0.0; part], vec![0.0; part * size]);
    world.reduce_scatter(&own[..part * size], &mut mine, Op::Sum)?;
    assert_bits(&mine, &total[rank * part..][..part], "reduce_scatter");
    world.all_gather(&mine, &mut all)?;
    assert_bits(&all, &total[..part * size], "all_gather");
    Ok(())
}

fn between_all(world: &Comm, len: usize) -> Outcome {
    let (rank, size) = (world.rank(), world.size());
    let (root, part) = (size - 1, len / size);
    let joined =
        |piece: &dyn Fn(usize) -> Vec<f32>| (0..size).map(piece).collect::<Vec<_>>().concat();
    let at_root = |len| vec![0.0; if rank == root { len } else { 0 }];

    let (mut gathered, mut back) = (at_root(part * size), vec![0.0; part]);
    world.gather(&values(rank, part), &mut gathered, root)?;
    assert_bits(&gathered, &joined(&|from| values(from, part))[..gathered.len()], "gather");
    world.scatter(&gathered, &mut back, root)?;
    assert_bits(&back, &values(rank, part), "scatter");
    let mut swapped = vec![0.0; part * size];
    world.all_to_all(&joined(&|to| values(rank * size + to, part)), &mut swapped)?;
    assert_bits(&swapped, &joined(&|from| values(from * size + rank, part)), "all_to_all");

    // Uneven, with some empty.
    let count = |from: usize, to: usize| (from + 2 * to + 1) % 3 * part / 2;
    let counts = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>();
    let (sends, receives) = (counts(&|to| count(rank, to)), counts(&|from| count(from, rank)));
    let mut swapped = vec![0.0; receives.iter().sum()];
    world.all_to_all_v(&joined(&|to| values(rank, sends[to])), &sends, &mut swapped, &receives)?;
    assert_bits(&swapped, &joined(&|from| values(from, receives[from])), "all_to_all_v");
    let shares = counts(&|from| count(from, 0));
    let (own, all) = (values(rank, shares[rank]), joined(&|from| values(from, shares[from])));
    let (mut everywhere, mut gathered) = (vec![0.0; all.len()], at_root(all.len()));
    world.all_gather_v(&own, &mut everywhere, &shares)?;
    assert_bits(&everywhere, &all, "all_gather_v");
    let mut back = vec![0.0; own.len()];
    world.gather_v(&own, &mut gathered, &shares, root)?;
    world.scatter_v(&gathered, &shares, &mut back, root)?;
    assert_bits(&back, &own, "scatter_v");
    world.reduce_scatter_v(&values(rank, all.len()), &shares, &mut back, Op::Sum)?;
    assert_bits(
        &back,
        &sums(size, all.len())[shares[..rank].iter().sum()..][..own.len()],
        "reduce_scatter_v",
    );

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let sending = world.nonblocking().send(values(rank, len), next, 7);
    assert_bits(&world.recv_vec(distworld::ANY_SOURCE, 7)?.0, &values(previous, len), "recv_vec");
    sending.wait()?;
    Ok(())
}

/// Rank 0 sends more messages than a link has credits, and exits at once. Rank 1 reads late, twice.
fn last_words(_: &[String]) -> Outcome {
    const MESSAGES: u32 = 300;
    let world = distworld::init()?;
    for number in 0..MESSAGES {
        if world.rank() == 0 {
            world.send(&[number], 1, 0)?;
            continue;
        }
        if [0, MESSAGES - 20].contains(&number) {
            std::thread::sleep(Duration::from_millis(500));
        }
        assert_eq!(world.recv_vec::<u32>(0, 0)?.0, [number]);
    }
    if world.rank() == 1 {
        errors::report(&world.recv(&mut [0u32], 0, 0).expect_err("nothing more was sent"));
    }
    report(&world)
}
