//! The table of every `DIST_*` variable, and a constant for each name.

/// One row of the table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// The name in the environment.
    pub name: &'static str,
    /// What holds when it is not set.
    pub default: &'static str,
    /// What it means, in Markdown.
    pub meaning: &'static str,
}

macro_rules! variables {
    ($($(#[$attribute:meta])* $name:ident, $default:literal, $meaning:literal;)*) => {
        $(
            #[doc = $meaning]
            $(#[$attribute])*
            pub const $name: &str = concat!("DIST_", stringify!($name));
        )*

        /// Every variable that distworld reads or sets.
        pub const ALL: &[Variable] =
            &[$(Variable { name: $name, default: $default, meaning: $meaning }),*];
    };
}

variables! {
    BACKEND, "`any`", "The transport: `any`, `shm`, `tcp` (also `ring`), `mlx-ring`, `rdma` (also `jaccl`) or `nccl`.";
    INIT_TIMEOUT, "120 s; 600 s for pods, cloud nodes, processes started by hand, and jobs that grow", "The deadline for joining as a whole.";
    PEER_TIMEOUT, "30 s", "How long a peer may stay silent before it counts as lost.";
    OP_TIMEOUT, "`none`", "The deadline for one operation.";
    KEY, "none", "A secret that every rank must prove that it knows.";
    ENCRYPT, "`off`", "`on` encrypts and authenticates the TCP traffic between processes. It needs `DIST_KEY`, or our supervisor on one host or over ssh.";
    LISTEN, "none", "`[ADDRESS:]PORT`: where the job takes requests to join. One rank on each host binds it. It needs `DIST_KEY`.";
    JOIN, "none", "`HOST:PORT`, or several with commas between: `init` joins the running job that listens there, through the first that answers.";
    IFACE, "every one; peers first try the one that reached the store, and then faster ones", "The network interfaces on which ranks listen, best first, with commas between: names, or beginnings of names such as `ib`. On one host they use only loopback, unless `DIST_LISTEN` is open to others.";
    RDMA_DEVICES, "the fastest active ports", "The RDMA ports to use on a switched fabric, with commas between: `DEVICE`, `DEVICE:PORT` or `DEVICE:PORT:GID_INDEX`.";
    RDMA_TRAFFIC_CLASS, "0", "The traffic class of RDMA packets, 0 to 255. On RoCE v2 it is four times their DSCP.";
    RDMA_SERVICE_LEVEL, "0", "The service level of RDMA packets, 0 to 15.";
    RDMA_PARTITION_KEY, "each port's first", "The InfiniBand partition of RDMA links: its key, such as `0x8001`, and not an index.";
    NCCL_LIB, "the system loader's", "NCCL's `libnccl.so.2`, or its folder.";
    LAUNCHER, "detected", "Whose variables to believe: a launcher's name, such as `torchrun` or `slurm`, or `none` for no launcher.";
    RENDEZVOUS, "the launcher's way", "Where ranks meet: `tcp://HOST:PORT`, `store://HOST:PORT` or `file:///FOLDER`.";
    PMI, "`on`", "`off` leaves PMI and PMIx untouched, for a program that also calls `MPI_Init`.";
    LOG, "`off`", "How much to log on stderr: `error`, `warn`, `info`, `debug` or `trace`. A program's own `tracing` subscriber takes the place of this.";
    JOB_ID, "the launcher's", "The job's name, which keeps jobs apart where they could meet by accident.";
    SEED, "none", "A 64-bit seed for the program to read.";
    RANK, "none", "This process's rank. The supervisor sets it.";
    WORLD, "none", "The number of ranks. The supervisor sets it.";
    LOCAL_RANK, "none", "This rank's index on its host. The supervisor sets it.";
    LOCAL_WORLD, "none", "The number of ranks on this host. The supervisor sets it.";
    NODE, "none", "This host's index in the job. The supervisor sets it.";
    DEVICE, "follows the local rank", "This rank's index among the visible devices.";
    #[doc(hidden)]
    SUPERVISOR_FD, "none", "The pipe on which a rank tells the supervisor which peer it blames. The supervisor sets it. Internal; its form may change.";
    #[doc(hidden)]
    SPAWNED, "none", "Marks a child of `spawn`, which has parents to meet. Its root sets it. Internal; its form may change.";
    #[doc(hidden)]
    TEST_CASE, "none", "The test that this process is a rank of. `distworld::testing` sets it. Internal; its form may change.";
}
