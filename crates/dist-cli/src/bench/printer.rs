//! Prints measurements as they are made, as a table or as CSV.

use std::io::{Result, Write, stdout};

use distworld::Comm;

use super::measure::Measurement;
use super::{Args, name};

const CSV_HEADER: &str =
    "collective,dtype,order,ranks,transport,bytes,microseconds,bus_gb_per_s,extra_memory_bytes";

pub struct Printer {
    /// The columns that every row repeats, if the output is CSV.
    csv_prefix: Option<String>,
    bus_factor: f64,
}

impl Printer {
    /// Prints the heading.
    pub fn start(world: &Comm, args: &Args) -> Result<Printer> {
        let (collective, dtype, order) =
            (name(args.collective), name(args.dtype), name(args.order));
        let (ranks, transport, vectors) =
            (world.size(), world.transport(), dist_comm::vector_level());
        if cfg!(debug_assertions) {
            eprintln!("distworld: this is a debug build; measure with a release build");
        }
        let mut out = stdout();
        if args.csv {
            writeln!(out, "{CSV_HEADER}")?;
        } else {
            write!(out, "{collective}, {dtype}, {order} order, {ranks} rank(s), ")?;
            writeln!(out, "transport {transport}, {vectors} kernels")?;
            writeln!(
                out,
                "{:>10} {:>14} {:>10} {:>18}",
                "size", "time (us)", "bus GB/s", "extra memory (MiB)"
            )?;
        }
        Ok(Printer {
            csv_prefix: args
                .csv
                .then(|| format!("{collective},{dtype},{order},{ranks},{transport}")),
            bus_factor: args.collective.bus_factor(ranks),
        })
    }

    pub fn row(&self, bytes: usize, measurement: &Measurement) -> Result<()> {
        let Measurement { seconds, extra_bytes } = *measurement;
        let micros = seconds * 1e6;
        let bus = if seconds > 0.0 { self.bus_factor * bytes as f64 / seconds / 1e9 } else { 0.0 };
        match &self.csv_prefix {
            Some(prefix) => {
                writeln!(stdout(), "{prefix},{bytes},{micros:.3},{bus:.3},{extra_bytes}")
            }
            None => {
                let (size, extra) = (exact_size(bytes), extra_bytes as f64 / f64::from(1 << 20));
                writeln!(stdout(), "{size:>10} {micros:>14.3} {bus:>10.3} {extra:>18.1}")
            }
        }
    }
}

/// In the largest unit that divides it.
fn exact_size(bytes: usize) -> String {
    let unit = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}
