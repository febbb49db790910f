//! Reads the process table from `/proc` without allocating, so that the watchdog can.

use std::ffi::CStr;
use std::io::Write;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::str::FromStr;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::process::Pid;

const READ: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC);

pub struct Process {
    pub parent: Pid,
    pub group: Pid,
    pub zombie: bool,
}

/// Visits every process. Returns false if `/proc` is missing, or belongs to another
/// namespace, where its ids would name the wrong processes.
pub fn for_each_process(mut visit: impl FnMut(Process)) -> bool {
    let mut link = [0; 16];
    let length = rustix::fs::readlinkat_raw(rustix::fs::CWD, c"/proc/self", &mut link[..]);
    if number(&link[..length.unwrap_or(0)]) != Some(std::process::id()) {
        return false;
    }
    let Ok(directory) = rustix::fs::open(c"/proc", READ, Mode::empty()) else { return false };
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        number(entry.file_name().to_bytes()).and_then(read_process).map(&mut visit);
    }
    true
}

fn read_process(pid: u32) -> Option<Process> {
    parse_process(stat_fields(read_stat(pid, &mut [0; 2048])?)?)
}

fn parse_process<'a>(mut fields: impl Iterator<Item = &'a [u8]>) -> Option<Process> {
    let state = fields.next()?;
    let mut id = || Pid::from_raw(number::<i32>(fields.next()?)?.max(0));
    let (parent, group) = (id()?, id()?);
    // A process whose main thread has ended shows as a zombie while its other threads run.
    let threads: u32 = number(fields.nth(14)?)?;
    Some(Process { parent, group, zombie: matches!(state, b"Z" | b"X") && threads <= 1 })
}

/// Replaces this process's command line, as far as `text` fits.
pub fn overwrite_arguments(text: &[u8]) -> Option<()> {
    let mut buffer = [0; 2048];
    let mut fields = stat_fields(read_stat(std::process::id(), &mut buffer)?)?;
    let (start, end): (u64, u64) = (number(fields.nth(45)?)?, number(fields.next()?)?);
    let memory = rustix::fs::open(c"/proc/self/mem", OFlags::WRONLY, Mode::empty()).ok()?;
    let room = end.checked_sub(start + 1).filter(|_| start != 0)? as usize;
    let mut at = 0;
    while at < room {
        let piece = text.get(at..).filter(|rest| !rest.is_empty()).unwrap_or(&[0; 1024]);
        let written =
            rustix::io::pwrite(&memory, &piece[..piece.len().min(room - at)], start + at as u64);
        at += written.ok().filter(|&count| count > 0)?;
    }
    Some(())
}

/// Visits this process's private, writable mappings that belong to no file.
pub fn for_each_heap(mut visit: impl FnMut(Range<usize>)) -> Option<()> {
    let maps = rustix::fs::open(c"/proc/self/maps", READ, Mode::empty()).ok()?;
    // A line is far shorter than this, and the kernel gives whole ones.
    let mut buffer = [0; 16 << 10];
    loop {
        let length = rustix::io::read(&maps, &mut buffer).ok().filter(|&length| length > 0)?;
        let lines = buffer[..length].split_inclusive(|&byte| byte == b'\n');
        lines.filter_map(|line| parse_heap(line.strip_suffix(b"\n")?)).for_each(&mut visit);
    }
}

fn parse_heap(line: &[u8]) -> Option<Range<usize>> {
    let mut fields = std::str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let is_heap = fields.next() == Some("rw-p") && matches!(fields.nth(3), None | Some("[heap]"));
    let address = |text| usize::from_str_radix(text, 16).ok();
    is_heap.then_some(address(start)?..address(end)?)
}

fn read_stat(pid: u32, buffer: &mut [u8]) -> Option<&[u8]> {
    let mut path = [0; 32];
    write!(&mut path[..], "/proc/{pid}/stat").ok()?;
    let file = rustix::fs::open(CStr::from_bytes_until_nul(&path).ok()?, READ, Mode::empty());
    let length = rustix::io::read(file.ok()?, &mut *buffer).ok()?;
    buffer.get(..length)
}

/// The fields of `/proc/PID/stat` from the third on. The second, a name, may hold any byte.
fn stat_fields(line: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    let rest = line.get(line.iter().rposition(|&byte| byte == b')')? + 2..)?;
    Some(rest.split(u8::is_ascii_whitespace))
}

fn number<T: FromStr>(text: &[u8]) -> Option<T> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let _ = (stat_fields(bytes).and_then(parse_process), parse_heap(bytes));
    let line = [b"7 (", bytes, b") S 5 6 0 0 0 0 0 0 0 0 0 0 0 0 0 0 1 0"].concat();
    let process = stat_fields(&line).and_then(parse_process).expect("any name is allowed");
    let ids = [process.parent, process.group].map(|id| id.as_raw_nonzero().get());
    assert!(ids == [5, 6] && !process.zombie, "a name passed for other fields");
}
