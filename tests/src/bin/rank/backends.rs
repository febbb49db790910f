//! Scenarios that choose a backend, and the Rust rank of a ring with MLX.

use std::path::Path;
use std::sync::Barrier;

use dist_tests::errors;
use distworld::{Backend, Comm, Config, Dtype, Op, Transport, default_group, init, init_backend};

use crate::data::tile;
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("backend-init", choose),
    ("backend-cache", cache),
    ("backend-rejoin", rejoin),
    ("backend-threads", threads),
    ("backend-hosts", hosts),
    ("backend-loop", sum_for_ever),
    ("backend-mlx-cases", mlx_cases),
];

fn report(world: &Comm) -> Outcome {
    let mut sum = [world.rank() as f32 + 1.0];
    world.all_reduce(&mut sum, Op::Sum)?;
    println!("{}/{} over {}: sum {}", world.rank(), world.size(), world.transport(), sum[0]);
    Ok(())
}

/// A message to oneself shows only on the group that it was sent on.
fn are_one_group(first: &Comm, second: &Comm) -> distworld::Result<bool> {
    first.send(&[0u8], first.rank(), 0)?;
    let is_seen = second.try_probe(second.rank(), 0)?.is_some();
    first.recv(&mut [0u8], first.rank(), 0).map(|_| is_seen)
}

/// `backend-init STRICT BACKEND...`: each call follows the one before, whose group is kept.
fn choose(args: &[String]) -> Outcome {
    let mut groups = Vec::new();
    for call in args.chunks(2) {
        groups.push(init_backend(call[0].parse()?, call[1].parse()?)?);
        report(&groups[groups.len() - 1])?;
    }
    Ok(())
}

fn cache(_: &[String]) -> Outcome {
    assert!(default_group().is_none());
    let (tcp, shm) = (init_backend(true, Backend::Tcp)?, init_backend(true, Backend::Shm)?);
    assert_eq!((tcp.transport(), shm.transport()), (Transport::Tcp, Transport::Shm));
    for again in [init()?, init_backend(false, Backend::Tcp)?, default_group().ok_or("none")?] {
        assert!(are_one_group(&tcp, &again)? && !are_one_group(&shm, &again)?);
    }

    tcp.close();
    assert!(are_one_group(&shm, &init()?)?, "the first healthy group is the default");
    let tcp = init_backend(true, Backend::Tcp)?;
    report(&tcp)?;

    assert!(shm.all_reduce(&mut vec![0u8; 1 + shm.rank()], Op::Sum).is_err());
    let shm = init_backend(true, Backend::Shm)?;
    report(&shm)?;
    assert!(are_one_group(&tcp, &init()?)?, "the healthy group stays");

    drop((tcp, shm));
    let any = init()?;
    assert!(are_one_group(&any, &init_backend(true, Backend::Shm)?)?, "`any` chose shared memory");
    report(&any)
}

/// `backend-rejoin RANK`: that rank leaves, and the others try to form the world again.
fn rejoin(args: &[String]) -> Outcome {
    let world = init()?;
    world.any(true)?;
    if world.rank() == args[0].parse::<usize>()? {
        return Ok(());
    }
    assert!(world.any(true).is_err() && default_group().is_none());
    report(&init()?)
}

/// Reports the error of each thread that fails, and then ends with the first of them.
fn threads(_: &[String]) -> Outcome {
    const THREADS: usize = 8;
    let start = Barrier::new(THREADS);
    let groups: Vec<_> = std::thread::scope(|scope| {
        let join = || (start.wait(), init().inspect_err(|error| errors::report(error))).1;
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(join)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let groups = groups.into_iter().collect::<Result<Vec<_>, _>>()?;
    for group in &groups {
        assert!(are_one_group(&groups[0], group)?);
    }
    report(&groups[0])
}

/// `backend-hosts RANK HOST...`
fn hosts(args: &[String]) -> Outcome {
    let world = distworld::init_with(&args[1..], args[0].parse()?, Config::new())?;
    assert!(default_group().is_none() && world.launcher().is_none());
    report(&world)
}

/// `backend-loop LENGTH`: prints `ready` once data has moved, and then sums until that fails.
fn sum_for_ever(args: &[String]) -> Outcome {
    let (world, mut data) = (init()?, vec![0u32; args[0].parse()?]);
    world.all_reduce(&mut data, Op::Sum)?;
    println!("ready over {}", world.transport());
    loop {
        world.all_reduce(&mut data, Op::Sum)?;
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// `backend-mlx-cases FOLDER`: does what `tests/interop/oracles/mlx_ring.py check` does.
fn mlx_cases(args: &[String]) -> Outcome {
    use Dtype::*;
    let (folder, world) = (Path::new(&args[0]), init()?);
    let (rank, size) = (world.rank(), world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let cases = std::fs::read_to_string(folder.join("cases"))?;
    for (index, case) in cases.lines().enumerate() {
        let [call, name, count] = case.split(' ').collect::<Vec<_>>()[..] else { panic!("{case}") };
        let dtypes = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64, ComplexF32];
        let dtype = dtypes.into_iter().find(|dtype| dtype.to_string() == name).ok_or(name)?;
        let len = count.parse::<usize>()? * dtype.size();
        let input = |rank: usize| -> std::io::Result<Vec<u8>> {
            let kind = if call == "sum" { "sum" } else { "other" };
            let pattern = std::fs::read(folder.join(format!("input-{kind}-{name}-{rank}")))?;
            Ok(tile(&pattern, len))
        };
        let mut data = input(rank)?;
        let mut source = None;
        match call {
            "sum" => world.all_reduce_bytes(&mut data, dtype, Op::Sum)?,
            "max" => world.all_reduce_bytes(&mut data, dtype, Op::Max)?,
            "min" => world.all_reduce_bytes(&mut data, dtype, Op::Min)?,
            "gather" => {
                let own = std::mem::replace(&mut data, vec![0; len * size]);
                world.all_gather(&own, &mut data)?;
            }
            _ => {
                let (to, from) = if call == "right" { (right, left) } else { (left, right) };
                let own = std::mem::replace(&mut data, vec![0; len]);
                source = Some(world.send_recv(&own, to, 0, &mut data, from, 0)?.source);
            }
        }
        let expected = match source {
            Some(source) => input(source)?,
            None => std::fs::read(folder.join(format!("result-{index}")))?,
        };
        if data != expected {
            let at = data.iter().zip(&expected).position(|(got, expected)| got != expected);
            return Err(format!("{case}: differs from MLX's result at byte {at:?}").into());
        }
    }
    println!("rank {rank} matched {} cases", cases.lines().count());
    Ok(())
}
