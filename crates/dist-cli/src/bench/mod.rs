//! `distworld bench`: times one collective at several sizes, and checks its results.

mod measure;
mod memory;
mod printer;
mod workload;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use distworld::{Bind, Comm, Config, Order, bf16, f16};

use self::printer::Printer;
use self::workload::{Collective, Number};

/// Measure a collective's latency and bus bandwidth by size
///
/// Starts its own ranks, or runs as the ranks of any launcher. A time is the median of several
/// batches of calls, each batch as long as its slowest rank. DIST_BACKEND forces a transport.
#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start [default: the launcher's, or 2]
    #[arg(short = 'n', long, value_name = "N")]
    ranks: Option<usize>,
    /// Bind the ranks that it starts: `core` or `none`
    #[arg(long)]
    bind: Option<Bind>,
    /// What to time. Reductions are sums
    #[arg(long, value_enum, ignore_case = true, default_value_t = Collective::AllReduce)]
    collective: Collective,
    /// Bytes in the buffer; for all_gather, reduce_scatter and all_to_all, in one rank's block.
    /// K, M and G are powers of 1024
    #[arg(long, value_parser = sizes, num_args = 1..)]
    #[arg(default_value = "8,1KiB,64KiB,1MiB,16MiB,128MiB")]
    sizes: Vec<Sizes>,
    /// The element type
    #[arg(long, value_enum, ignore_case = true, default_value_t = Type::F32)]
    dtype: Type,
    /// The order of a reduction
    #[arg(long, value_enum, ignore_case = true, default_value_t = OrderFlag::Tree)]
    order: OrderFlag,
    /// Use buffers that the library allocates in shared memory
    #[arg(long)]
    shared: bool,
    /// How many batches to time at each size
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    batches: u16,
    /// The calls in one batch [default: 2 to 500, enough to move 32 MiB or to take 10 ms]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    calls: Option<u32>,
    /// Print CSV in place of a table
    #[arg(long)]
    csv: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Type {
    F16,
    Bf16,
    F32,
    F64,
    U8,
    I32,
    I64,
}

#[derive(Clone, Copy, ValueEnum)]
enum OrderFlag {
    /// The pairwise tree, whose bits are the same everywhere
    Tree,
    /// Whichever is fastest
    Any,
}

/// One word of `--sizes`.
type Sizes = Box<[usize]>;

/// A comma may end the word, as in `--sizes 8, 1KiB`.
fn sizes(word: &str) -> Result<Sizes> {
    word.strip_suffix(',').unwrap_or(word).split(',').map(size).collect()
}

fn size(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    let bytes = bytes.context("expected a size such as 8, 1KiB or 16MiB")?;
    ensure!(bytes > 0, "a size is at least one element");
    Ok(bytes.try_into()?)
}

pub fn main(args: Args) -> Result<ExitCode> {
    match args.dtype {
        Type::F16 => launch::<f16>(args),
        Type::Bf16 => launch::<bf16>(args),
        Type::F32 => launch::<f32>(args),
        Type::F64 => launch::<f64>(args),
        Type::U8 => launch::<u8>(args),
        Type::I32 => launch::<i32>(args),
        Type::I64 => launch::<i64>(args),
    }
}

fn launch<T: Number>(args: Args) -> Result<ExitCode> {
    let mut sizes =
        if args.collective == Collective::Barrier { vec![0] } else { args.sizes.concat() };
    // A process's peak memory never falls, so a row's figure is that size's own only if the sizes
    // are measured in rising order.
    sizes.sort_unstable();
    sizes.dedup();
    for bytes in &sizes {
        let (dtype, size) = (T::DTYPE, size_of::<T>());
        ensure!(
            bytes % size == 0,
            "{bytes} bytes is no whole number of {size}-byte {dtype} elements"
        );
    }
    let mut config = match args.ranks {
        Some(ranks) => Config::new().ranks(ranks),
        None => Config::new().default_ranks(2),
    };
    if let Some(bind) = args.bind {
        config = config.bind(bind);
    }
    Ok(distworld::launch(config, |world| {
        run::<T>(&world, &args, &sizes).map_err(|error| format!("{error:#}"))
    }))
}

fn run<T: Number>(world: &Comm, args: &Args, sizes: &[usize]) -> Result<()> {
    let lacks_peer = args.collective == Collective::PingPong && world.size() < 2;
    ensure!(!lacks_peer, "ping_pong needs at least 2 ranks");
    let world = &world.with_order(match args.order {
        OrderFlag::Tree => Order::Tree,
        OrderFlag::Any => Order::Any,
    });
    let printer = (world.rank() == 0).then(|| Printer::start(world, args)).transpose()?;
    for &bytes in sizes {
        let measurement = measure::measure::<T>(world, args, bytes)?;
        if let Some(printer) = &printer {
            printer.row(bytes, &measurement)?;
        }
    }
    Ok(())
}

/// An option's value, as it is typed.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "64KiB", "64k", "64 KB", " 64kib ", "65_536 B", "0.0625M"] {
            assert_eq!(size(text).unwrap(), 65536, "{text:?}");
        }
        for text in ["", "0", "-8", "big", "8 parsecs", "99999999999 TiB"] {
            assert!(size(text).is_err(), "{text:?}");
        }
    }
}
