//! An emulated guest with software RoCE devices, so that real verbs can be tested with no hardware
//! and no kernel module on the host.
//!
//! The guest boots Debian's kernel, and sees the host's files read-only. It needs x86-64 Debian.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::packages;
use crate::command::output;
use crate::peers;

/// What the guest uses of the host's files, and what building it takes.
const PACKAGES: &[&str] = &["iproute2", "ibverbs-providers", "xz-utils"];
const MODULES: &[&str] =
    &["virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "rdma_rxe"];
const INIT: &str = include_str!("soft_roce_init.sh");
const LIMIT: &str = "600s";

/// Runs a program in an emulated guest that has the software RoCE devices rxe0 and rxe1.
#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments. It can write only under /dev/shm.
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

/// The folder with the guest's kernel, modules and emulator.
pub struct Guest(PathBuf);

pub fn main(args: Args) -> Result<()> {
    Guest::install()?.run(&args.command)
}

impl Guest {
    pub fn install() -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the soft-RoCE guest needs an x86-64 host");
        packages::install(PACKAGES)?;
        let peers = peers::folder()?;
        let lock = File::create(peers.join(".soft-roce.lock"))?;
        lock.lock()?;
        let folder = peers.join("soft-roce");
        if !folder.exists() {
            let draft = tempfile::tempdir_in(&peers)?;
            assemble(draft.path()).context("building the soft-RoCE guest")?;
            fs::rename(draft.path().join("guest"), &folder)?;
        }
        Ok(Self(folder))
    }

    /// The argument of `cargo --config` that makes cargo run its tests in the guest.
    pub fn as_runner(&self) -> Result<String> {
        let xtask = std::env::current_exe()?;
        Ok(format!("target.'cfg(unix)'.runner = [{xtask:?}, 'soft-roce']"))
    }

    pub fn run(&self, command: &[OsString]) -> Result<()> {
        let job = tempfile::tempdir()?;
        fs::write(
            job.path().join("command"),
            words(command)?.join("\0".as_ref()).as_encoded_bytes(),
        )?;
        self.pack(job.path())?;

        let tools = self.0.join("tools");
        let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu", "usr/lib"];
        let unpacked = tools.join("usr/bin/qemu-system-x86_64");
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", "--kill-after=5", LIMIT])
            .arg(if unpacked.exists() { &unpacked } else { Path::new("qemu-system-x86_64") })
            .current_dir(job.path())
            .stdin(Stdio::null())
            .env("LD_LIBRARY_PATH", std::env::join_paths(libraries.map(|path| tools.join(path)))?)
            .env("QEMU_MODULE_DIR", tools.join(libraries[0]).join("qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(tools.join(firmware));
        }
        qemu.args(["-nodefaults", "-no-reboot", "-nic", "none", "-display", "none"])
            .args(["-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "1024"])
            .args(["-serial", "file:console", "-serial", "stdio", "-initrd", "initrd", "-kernel"])
            .arg(self.0.join("kernel"))
            .arg("-append")
            .arg("console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check")
            .arg("-virtfs")
            .arg("local,mount_tag=host,path=/,readonly=on,security_model=none,multidevs=remap")
            .args(["-virtfs", "local,mount_tag=job,path=.,security_model=none"]);
        // Through a pipe, since the emulator would leave our own output nonblocking.
        let mut qemu = qemu.stdout(Stdio::piped()).spawn().context("cannot start the emulator")?;
        let _ = std::io::copy(&mut qemu.stdout.take().context("piped")?, &mut std::io::stdout());
        let status = qemu.wait()?;

        let read = |name| fs::read(job.path().join(name)).unwrap_or_default();
        match String::from_utf8_lossy(&read("code")).trim() {
            "0" => Ok(()),
            "" => {
                let console = String::from_utf8_lossy(&read("console")).into_owned();
                bail!("the guest stopped early ({status}), or ran for over {LIMIT}:\n{console}")
            }
            code => bail!("{} ended with code {code} in the guest", command[0].display()),
        }
    }

    /// Writes the guest's first file system to `initrd` in `job`.
    fn pack(&self, job: &Path) -> Result<()> {
        let (initrd, busybox) =
            (File::create(job.join("initrd"))?, self.0.join("root/bin/busybox"));
        fs::write(job.join("init"), INIT)?;
        fs::set_permissions(job.join("init"), fs::Permissions::from_mode(0o755))?;
        let root = self.0.join("root");
        let installed = output(Command::new("find").arg(".").current_dir(&root))?;
        // The kernel unpacks one archive after another.
        for (folder, names) in [(&*root, &*installed), (job, "init\n")] {
            let mut cpio = Command::new(&busybox);
            cpio.args(["cpio", "-o", "-H", "newc"]).current_dir(folder);
            let mut cpio = cpio.stdin(Stdio::piped()).stdout(initrd.try_clone()?).spawn()?;
            cpio.stdin.take().context("piped")?.write_all(names.as_bytes())?;
            ensure!(cpio.wait()?.success(), "cpio failed");
        }
        Ok(())
    }
}

/// The command, with the folder and the variables that it gets in the guest.
fn words(command: &[OsString]) -> Result<Vec<OsString>> {
    let mut words: Vec<OsString> = vec!["/usr/bin/env".into(), "-C".into()];
    words.push(std::env::current_dir()?.into());
    words.extend(["SOFT_ROCE_GUEST=1", "TMPDIR=/dev/shm", "TERM=dumb"].map(OsString::from));
    for name in ["PATH", "LD_LIBRARY_PATH", "CI", "PEERS", "RUST_BACKTRACE"] {
        let setting = |value| [name.into(), value].join("=".as_ref());
        words.extend(std::env::var_os(name).map(setting));
    }
    words.extend_from_slice(command);
    Ok(words)
}

/// Makes `guest` in `work`. QEMU is unpacked, since installing it can displace other packages.
fn assemble(work: &Path) -> Result<()> {
    let dependencies = output(Command::new("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let mut names = dependencies.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let kernel = names.find(|name| name.starts_with("linux-image")).context("apt has no kernel")?;
    let mut plan = Command::new("apt-get");
    plan.args(["--simulate", "--no-install-recommends", "install", "qemu-system-x86"]);
    let plan = output(&mut plan)?;
    let emulator = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());

    let (debs, guest) = (work.join("debs"), work.join("guest"));
    let (tools, root) = (guest.join("tools"), guest.join("root"));
    for folder in [&debs, &tools, &root.join("bin"), &root.join("modules")] {
        fs::create_dir_all(folder)?;
    }
    let mut download = Command::new("apt-get");
    download.args(["download", kernel, "busybox-static"]).args(emulator);
    output(download.current_dir(&debs))?;
    let system = work.join("system");
    for deb in fs::read_dir(&debs)? {
        let deb = deb?;
        let is_kernel = deb.file_name().to_string_lossy().starts_with(kernel);
        let into = if is_kernel { &system } else { &tools };
        output(Command::new("dpkg-deb").arg("--extract").arg(deb.path()).arg(into))?;
    }

    fs::copy(find(&system, "*/boot/vmlinuz-*")?.context("no kernel")?, guest.join("kernel"))?;
    fs::copy(find(&tools, "*/bin/busybox")?.context("no busybox")?, root.join("bin/busybox"))?;
    let mut added = Vec::new();
    MODULES.iter().try_for_each(|name| add_module(name, &system, &root.join("modules"), &mut added))
}

/// Copies a module, unless it is built in, under a name that sorts after those that it needs.
fn add_module(name: &str, system: &Path, into: &Path, added: &mut Vec<PathBuf>) -> Result<()> {
    let pattern = format!("*/{}.ko*", name.replace(['-', '_'], "?"));
    let Some(file) = find(system, &pattern)?.filter(|file| !added.contains(file)) else {
        return Ok(());
    };
    let unpacked =
        Command::new("xz").args(["--decompress", "--stdout", "--force"]).arg(&file).output()?;
    ensure!(unpacked.status.success(), "cannot unpack {}", file.display());
    let mut fields = unpacked.stdout.split(|&byte| byte == 0);
    let needs = fields.find_map(|field| field.strip_prefix(b"depends=")).unwrap_or_default();
    for need in str::from_utf8(needs)?.split_terminator(',') {
        add_module(need, system, into, added)?;
    }
    added.push(file);
    Ok(fs::write(into.join(format!("{:02}-{name}.ko", added.len())), unpacked.stdout)?)
}

fn find(folder: &Path, pattern: &str) -> Result<Option<PathBuf>> {
    let found = output(Command::new("find").arg(folder).args(["-type", "f", "-path", pattern]))?;
    Ok(found.lines().next().map(PathBuf::from))
}
