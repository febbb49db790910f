//! Makes the calls that a file lists and saves their outputs, for comparison with another library.

use std::path::Path;

use distworld::{Communicator, Op};
use serde_json::{Value, from_value};

use crate::Outcome;

/// `calls-replay FOLDER`: reads `cases.json` there, and writes `ours-RANK.json`.
pub fn run(world: &Communicator, args: &[String]) -> Outcome {
    let folder = Path::new(&args[0]);
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(folder.join("cases.json"))?)?;
    let outputs = cases.iter().map(|case| call(world, case)).collect::<Result<Vec<_>, _>>()?;
    let path = folder.join(format!("ours-{}.json", world.rank()));
    Ok(std::fs::write(path, serde_json::to_vec(&outputs)?)?)
}

/// `counts[from][to]` is the length of a part. Where MPI defines no output, this gives none.
fn call(world: &Communicator, case: &Value) -> Result<Vec<i64>, Box<dyn std::error::Error>> {
    let (rank, root): (_, usize) = (world.rank(), from_value(case["root"].clone())?);
    let mut data: Vec<i64> = from_value(case["inputs"][rank].clone())?;
    let counts: Vec<Vec<usize>> = from_value(case["counts"].clone())?;
    let to = |to: usize| counts.iter().map(|row| row[to]).collect::<Vec<_>>();
    let room = |counts: &[usize]| vec![0; counts.iter().sum()];
    let (mut gathered, mut part) = (room(&to(root)), vec![0; counts[root][rank]]);
    let (mut exchanged, given) =
        (room(&to(rank)), data.get(..counts[rank][root]).unwrap_or(&[]).to_vec());
    let op = match case["op"].as_str().unwrap_or("sum") {
        "sum" => Op::Sum,
        "product" => Op::Product,
        "min" => Op::Min,
        "max" => Op::Max,
        "and" => Op::BitAnd,
        "or" => Op::BitOr,
        "xor" => Op::BitXor,
        other => return Err(format!("no operator is named {other:?}").into()),
    };
    let only_if = |is_defined: bool, output| if is_defined { output } else { Vec::new() };
    let call = case["call"].as_str().unwrap_or_default();
    let output = match call {
        "barrier" => world.barrier().map(|()| Vec::new()),
        "broadcast" => world.broadcast(&mut data, root).map(|()| data),
        "all_reduce" => world.all_reduce(&mut data, op).map(|()| data),
        "reduce" => world.reduce(&mut data, op, root).map(|()| only_if(rank == root, data)),
        "scan" => world.scan(&mut data, op).map(|()| data),
        "exclusive_scan" => world.exclusive_scan(&mut data, op).map(|()| only_if(rank > 0, data)),
        "reduce_scatter" => world.reduce_scatter(&data, &mut part, op).map(|()| part),
        "reduce_scatter_v" => {
            world.reduce_scatter_v(&data, &counts[root], &mut part, op).map(|()| part)
        }
        "first_odd" => {
            let first_odd = |left: i64, right: i64| if left & 1 == 1 { left } else { right };
            world.all_reduce(&mut data, first_odd).map(|()| data)
        }
        "any" => world.any(data[0] > 0).map(|any| vec![any.into()]),
        "all" => world.all(data[0] > 0).map(|all| vec![all.into()]),
        "all_gather" => world.all_gather(&given, &mut gathered).map(|()| gathered),
        "all_gather_v" => world.all_gather_v(&given, &mut gathered, &to(root)).map(|()| gathered),
        "gather" => {
            world.gather(&given, &mut gathered, root).map(|()| only_if(rank == root, gathered))
        }
        "gather_v" => world
            .gather_v(&given, &mut gathered, &to(root), root)
            .map(|()| only_if(rank == root, gathered)),
        "scatter" => world.scatter(&data, &mut part, root).map(|()| part),
        "scatter_v" => world.scatter_v(&data, &counts[root], &mut part, root).map(|()| part),
        "all_to_all" => world.all_to_all(&data, &mut exchanged).map(|()| exchanged),
        "all_to_all_v" => {
            world.all_to_all_v(&data, &counts[rank], &mut exchanged, &to(rank)).map(|()| exchanged)
        }
        "split" => {
            let half = world.split(Some(data[0] as usize % 2), data[1] as usize % 3)?;
            let half = half.ok_or("a rank with a colour gets a group")?;
            let mut members = vec![0; half.size()];
            half.all_gather(&[rank as i64], &mut members).map(|()| members)
        }
        other => return Err(format!("no call is named {other:?}").into()),
    };
    Ok(output?)
}
