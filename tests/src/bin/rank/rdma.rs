//! Scenarios for the RDMA backend. They are small, since they run in an emulator.

use std::time::Duration;

use distworld::{Comm, Op, Order, bf16};

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("rdma-everything", everything),
    ("rdma-neighbourly", neighbourly),
    ("rdma-until-failure", until_failure),
    ("rdma-last-words", last_words),
];

/// Of many magnitudes and both signs, so that any other order rounds differently.
fn value(rank: usize, index: usize) -> f32 {
    let bits = (rank as u32 + 1).wrapping_mul(0x9e37_79b9).wrapping_mul(2 * index as u32 + 1);
    (bits as i32 >> 8) as f32 / (1 << (bits % 13)) as f32
}

/// Repeats with a period that divides no buffer's size, which is cheap to make without optimising.
fn series(len: usize, element: impl Fn(usize) -> f32) -> Vec<f32> {
    const PERIOD: usize = 509;
    let period: Vec<_> = (0..PERIOD.min(len)).map(element).collect();
    period.repeat(len.div_ceil(PERIOD))[..len].to_vec()
}

fn values(rank: usize, len: usize) -> Vec<f32> {
    series(len, |index| value(rank, index))
}

fn tree(mut level: Vec<f32>) -> f32 {
    while level.len() > 1 {
        level = level.chunks(2).map(|pair| pair.iter().sum()).collect();
    }
    level[0]
}

/// The sum over the first `ranks` ranks.
fn sums(ranks: usize, len: usize) -> Vec<f32> {
    series(len, |index| tree((0..ranks).map(|rank| value(rank, index)).collect()))
}

#[track_caller]
fn assert_bits(actual: &[f32], expected: &[f32]) {
    let bytes = bytemuck::cast_slice::<f32, u8>;
    assert!(bytes(actual) == bytes(expected), "{} elements differ somewhere", actual.len());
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
    assert_bits(&in_place(&|data| world.all_reduce(data, Op::Sum))?, &total);
    assert_bits(&world.nonblocking().all_reduce(own.clone(), Op::Sum).wait()?, &total);
    let reduced = in_place(&|data| world.reduce(data, Op::Sum, root))?;
    assert_bits(&reduced, if rank == root { &total } else { &own });
    assert_bits(&in_place(&|data| world.scan(data, Op::Sum))?, &sums(rank + 1, len));
    assert_bits(&in_place(&|data| world.exclusive_scan(data, Op::Sum))?, &sums(rank.max(1), len));
    assert_bits(&in_place(&|data| world.broadcast(data, root))?, &values(root, len));

    let mut counts = series(len, |index| (index + rank) as f32);
    world.with_order(Order::Any).all_reduce(&mut counts, Op::Sum)?;
    assert_bits(&counts, &series(len, |index| (index * size + size * (size - 1) / 2) as f32));

    let narrow = |rank| bf16::from_f32(value(rank, len));
    let mut halves = [narrow(rank)].repeat(len);
    world.all_reduce(&mut halves, Op::Sum)?;
    let sum = bf16::from_f32(tree((0..size).map(|rank| narrow(rank).to_f32()).collect()));
    assert!(bytemuck::cast_slice::<_, u16>(&halves) == [sum.to_bits()].repeat(len));

    let (mut mine, mut all) = (vec![0.0; part], vec![0.0; part * size]);
    world.reduce_scatter(&own[..part * size], &mut mine, Op::Sum)?;
    assert_bits(&mine, &total[rank * part..][..part]);
    world.all_gather(&mine, &mut all)?;
    assert_bits(&all, &total[..part * size]);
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
    assert_bits(&gathered, &joined(&|from| values(from, part))[..gathered.len()]);
    world.scatter(&gathered, &mut back, root)?;
    assert_bits(&back, &values(rank, part));
    let mut swapped = vec![0.0; part * size];
    world.all_to_all(&joined(&|to| values(rank * size + to, part)), &mut swapped)?;
    assert_bits(&swapped, &joined(&|from| values(from * size + rank, part)));

    // Uneven, with some empty.
    let count = |from: usize, to: usize| (from + 2 * to + 1) % 3 * part / 2;
    let counts = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>();
    let (sends, receives) = (counts(&|to| count(rank, to)), counts(&|from| count(from, rank)));
    let mut swapped = vec![0.0; receives.iter().sum()];
    world.all_to_all_v(&joined(&|to| values(rank, sends[to])), &sends, &mut swapped, &receives)?;
    assert_bits(&swapped, &joined(&|from| values(from, receives[from])));
    let shares = counts(&|from| count(from, 0));
    let (own, all) = (values(rank, shares[rank]), joined(&|from| values(from, shares[from])));
    let (mut everywhere, mut gathered) = (vec![0.0; all.len()], at_root(all.len()));
    world.all_gather_v(&own, &mut everywhere, &shares)?;
    assert_bits(&everywhere, &all);
    let mut back = vec![0.0; own.len()];
    world.gather_v(&own, &mut gathered, &shares, root)?;
    world.scatter_v(&gathered, &shares, &mut back, root)?;
    assert_bits(&back, &own);
    world.reduce_scatter_v(&values(rank, all.len()), &shares, &mut back, Op::Sum)?;
    assert_bits(&back, &sums(size, all.len())[shares[..rank].iter().sum()..][..own.len()]);

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let sending = world.nonblocking().send(values(rank, len), next, 7);
    assert_bits(&world.recv_vec(distworld::ANY_SOURCE, 7)?.0, &values(previous, len));
    sending.wait()?;
    Ok(())
}

/// Prints `ready` once data has moved, and then reduces until that fails.
fn until_failure(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    let mut data = vec![0u8; 100_000];
    world.all_reduce(&mut data, Op::Max)?;
    println!("ready over {}", world.transport());
    loop {
        world.all_reduce(&mut data, Op::Max)?;
        std::thread::sleep(Duration::from_millis(20));
    }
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
        println!("then: {}", world.recv(&mut [0u32], 0, 0).expect_err("nothing more was sent"));
    }
    report(&world)
}
