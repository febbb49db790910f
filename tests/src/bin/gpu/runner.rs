//! Runs every check, whatever became of the last, so that one run on a borrowed GPU tells all.

use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use dist_tests::gpu::Job;
use distworld::{Backend, check_backend, device};

/// The longest that one job may take, so that a few hangs leave time for the other checks.
const JOB_LIMIT: Duration = Duration::from_secs(90);
/// How much of a failed check's output is kept.
const MAX_OUTPUT: usize = 32 << 10;

#[derive(clap::Args)]
pub struct Options {
    /// Use small buffers and fewer cases. The times then mean nothing.
    #[arg(long)]
    quick: bool,
    /// Write all that is printed to this file too.
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// After this long, end the check that is running and start no other.
    #[arg(long, default_value_t = 570)]
    seconds: u32,
    /// Run only the checks whose names contain one of these.
    filters: Vec<String>,
    /// A command that starts a rank for each GPU of several hosts, such as `srun -N 2 --ntasks-per-node 8`.
    /// This program must have the same path on all.
    #[arg(last = true)]
    launcher: Vec<String>,
}

/// It fails by a panic. Otherwise it gives its tables, or why it could not run.
pub type Check = fn(&Machine) -> Verdict;
pub type Verdict = Result<String, &'static str>;

pub struct Machine<'a> {
    /// How many this process sees.
    pub gpus: usize,
    /// `quick` or `full`, for the scenarios that have a size.
    pub effort: &'static str,
    launcher: &'a [String],
    end: Instant,
}

impl Machine<'_> {
    /// A job of exactly `size` ranks on this host.
    pub fn job(&self, size: usize, scenario: &[&str]) -> Result<Job, &'static str> {
        self.job_of(&this_program(), size, scenario)
    }

    pub fn job_of(
        &self,
        program: &Path,
        size: usize,
        scenario: &[&str],
    ) -> Result<Job, &'static str> {
        if self.has_launcher() {
            return Err("it starts its own ranks, so run it without a launcher");
        }
        let mut job = Job::new(program, self.gpus, size, scenario);
        for name in ["DIST_NCCL_LIB", "CUDA_VISIBLE_DEVICES"] {
            if let Some(value) = std::env::var_os(name) {
                job = job.var(name, value);
            }
        }
        Ok(self.limit(job))
    }

    /// A job on every GPU: the launcher's, or else this host's with at least `least` ranks.
    pub fn job_on_all(&self, least: usize, scenario: &[&str]) -> Result<Job, &'static str> {
        if !self.has_launcher() {
            return self.job(self.gpus.max(least), scenario);
        }
        // The bundle's script finds each host's NCCL.
        let script = Some(this_program().with_file_name("run")).filter(|script| script.exists());
        Ok(self.limit(Job::launched(self.launcher, &script.unwrap_or_else(this_program), scenario)))
    }

    pub fn has_launcher(&self) -> bool {
        !self.launcher.is_empty()
    }

    fn limit(&self, job: Job) -> Job {
        job.deadline(self.end.saturating_duration_since(Instant::now()).min(JOB_LIMIT))
    }
}

pub fn this_program() -> PathBuf {
    std::env::current_exe().expect("this program has a path")
}

/// Each line is saved at once, so a run that is cut short still leaves its report.
struct Report(Option<File>);

impl Report {
    fn add(&mut self, text: impl std::fmt::Display) {
        println!("{text}");
        if let Some(Err(error)) = self.0.as_mut().map(|file| writeln!(file, "{text}")) {
            println!("the report could not be written: {error}");
            self.0 = None;
        }
    }
}

pub fn main(options: &Options, checks: &[(&str, Check)]) -> ExitCode {
    run(options, checks).unwrap_or_else(|why| {
        println!("no check ran: {why}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options, checks: &[(&str, Check)]) -> Result<ExitCode, String> {
    let Options { quick, report, seconds, filters, launcher } = options;
    let end = Instant::now() + Duration::from_secs((*seconds).into());
    let is_chosen = |name: &str| filters.is_empty() || filters.iter().any(|f| name.contains(f));
    let chosen: Vec<_> = checks.iter().filter(|(name, _)| is_chosen(name)).collect();
    if chosen.is_empty() {
        return Err(format!("none has any of {filters:?} in its name"));
    }
    // The host from which a launcher is run need have no GPU.
    let gpus =
        if launcher.is_empty() { device::count_gpus().map_err(|it| it.to_string())? } else { 0 };
    let create = |path| File::create(path).map_err(|why| format!("cannot write {path:?}: {why}"));
    let mut report = Report(report.as_ref().map(create).transpose()?);
    if launcher.is_empty() {
        report.add(format_args!(
            "{gpus} GPU(s). Where a check has more ranks, they share the first over TCP."
        ));
        if let Err(error) = check_backend(Backend::Nccl) {
            report.add(format_args!("Only the fold's checks can pass: {error}"));
        }
    } else {
        report.add(format_args!("Under {}", launcher.join(" ")));
    }
    std::env::var("GPU_TEST_MACHINE").into_iter().for_each(|text| report.add(text));

    let machine = Machine { gpus, effort: if *quick { "quick" } else { "full" }, launcher, end };
    let [mut passed, mut failed, mut skipped] = [0; 3];
    // The report has each panic's text.
    std::panic::set_hook(Box::new(|_| {}));
    for (name, check) in chosen {
        let start = Instant::now();
        let check =
            || if start < end { check(&machine) } else { panic!("no time was left for it") };
        let (count, word, details) = match catch_unwind(AssertUnwindSafe(check)) {
            Ok(Ok(tables)) => (&mut passed, "ok     ", tables),
            Ok(Err(why)) => (&mut skipped, "skipped", format!("        {why}\n")),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                (
                    &mut failed,
                    "FAILED ",
                    format!("{}\n", &text[..text.floor_char_boundary(MAX_OUTPUT)]),
                )
            }
        };
        *count += 1;
        report.add(format!("{word} {name} ({:.1?})\n{details}", start.elapsed()).trim_end());
    }
    report.add(format_args!("{passed} passed, {failed} failed, {skipped} skipped"));
    Ok(ExitCode::from(u8::from(failed > 0)))
}
