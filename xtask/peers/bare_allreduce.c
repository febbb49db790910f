/* The least that an in-place f32 sum can cost between two pinned processes in shared memory: no
   library, and no checks in the loop. It is timed by the method of `distworld bench`. Linux only.
   Arguments: the loop, the number of batches, then sizes in bytes. Prints "bytes,microseconds".

   oneshot  Both ranks stage all their data, and both add.
   twoshot  Each rank adds one half, and shares the result. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* In elements: what is staged at a time, what fits in a flag's cache line, and the inputs' period. */
enum { CHUNK = 65536 / sizeof(float), INLINE = 14, PERIOD = 7 };

/* The last barrier that a rank has reached, and data that travels in the same cache line. */
struct flag {
  _Alignas(128) _Atomic long barrier;
  float data[INLINE];
};

/* Each rank has two flags and two staging buffers. Barriers use them in turn, so a rank can write the
   next while its peer still reads the last. */
static struct shared {
  struct flag flags[2][2];
  _Alignas(128) double seconds[2];
  _Alignas(4096) float staging[4][CHUNK];
} *shared;

static int rank, peer, batches;
static long barriers;
static void (*all_reduce)(float *data, long count);

/* The other rank would spin for ever, so a failure ends it too. */
static void fail(const char *why) {
  fprintf(stderr, "rank %d: %s\n", rank, why);
  if (rank == 1) kill(getppid(), SIGTERM);
  exit(1);
}

static void barrier(void) {
  int turn = ++barriers & 1;
  atomic_store_explicit(&shared->flags[rank][turn].barrier, barriers, memory_order_release);
  while (atomic_load_explicit(&shared->flags[peer][turn].barrier, memory_order_acquire) < barriers)
    continue;
}

static void add(float *restrict sum, const float *restrict term, long count) {
  for (long i = 0; i < count; i++) sum[i] += term[i];
}

static void add_into_both(float *restrict a, float *restrict b, long count) {
  for (long i = 0; i < count; i++) a[i] = b[i] = a[i] + b[i];
}

static void oneshot(float *data, long count) {
  if (count <= INLINE) {
    int turn = (barriers + 1) & 1;
    memcpy(shared->flags[rank][turn].data, data, count * sizeof *data);
    barrier();
    add(data, shared->flags[peer][turn].data, count);
    return;
  }
  for (long done = 0; done < count; done += CHUNK) {
    long length = count - done < CHUNK ? count - done : CHUNK;
    int turn = (barriers + 1) & 1;
    memcpy(shared->staging[2 * rank + turn], data + done, length * sizeof *data);
    barrier();
    add(data + done, shared->staging[2 * peer + turn], length);
  }
}

static void twoshot(float *data, long count) {
  for (long done = 0; done < count; done += 2 * CHUNK) {
    long half = (count - done < 2 * CHUNK ? count - done : 2 * CHUNK) / 2;
    float *ours = data + done + rank * half, *theirs = data + done + peer * half;
    memcpy(shared->staging[rank], theirs, half * sizeof *data);
    barrier();
    add_into_both(ours, shared->staging[peer], half);
    barrier();
    memcpy(theirs, shared->staging[rank], half * sizeof *data);
  }
}

static void fill(float *data, long count) {
  long filled = 0;
  for (; filled < PERIOD && filled < count; filled++) data[filled] = rank + filled;
  for (long more; filled < count; filled += more) {
    more = filled < count - filled ? filled : count - filled;
    memcpy(data + filled, data, more * sizeof *data);
  }
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The seconds that the slower rank takes. */
static double batch(float *data, long count, long calls) {
  fill(data, count);
  barrier();
  double start = now();
  for (long i = 0; i < calls; i++) all_reduce(data, count);
  shared->seconds[rank] = now() - start;
  barrier();
  return shared->seconds[0] > shared->seconds[1] ? shared->seconds[0] : shared->seconds[1];
}

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static double measure(long bytes) {
  if (bytes <= 0 || bytes % (2 * sizeof(float))) fail("a size is a positive multiple of 8 bytes");
  long count = bytes / sizeof(float);
  float *data = malloc(bytes);
  if (!data) fail("cannot hold that size");
  batch(data, count, 1);
  for (long i = 0; i < count; i++)
    if (data[i] != 1 + 2 * (i % PERIOD)) fail("wrong result");

  long most = (32L << 20) / bytes, calls = 2;
  if (most > 500) most = 500;
  while (calls < most && batch(data, count, calls) < 0.01) calls = 4 * calls < most ? 4 * calls : most;
  double times[batches];
  for (int i = 0; i < batches; i++) times[i] = batch(data, count, calls) / calls;
  qsort(times, batches, sizeof *times, ascending);
  free(data);
  return times[batches / 2];
}

/* Binds rank 0 to the first CPU that it may use, and rank 1 to the second. */
static void pin(void) {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) || CPU_COUNT(&cpus) < 2) fail("two CPUs are needed");
  for (int cpu = 0, index = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &cpus) && index++ != rank) CPU_CLR(cpu, &cpus);
  if (sched_setaffinity(0, sizeof cpus, &cpus)) fail("cannot bind to a CPU");
}

int main(int argc, char **argv) {
  if (argc > 1 && !strcmp(argv[1], "oneshot")) all_reduce = oneshot;
  if (argc > 1 && !strcmp(argv[1], "twoshot")) all_reduce = twoshot;
  if (!all_reduce) fail("the first argument names no loop");
  if (argc < 3 || (batches = atoi(argv[2])) < 1) fail("the second argument is no number of batches");
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) fail("cannot map shared memory");

  pid_t parent = getpid(), child = fork();
  if (child < 0) fail("cannot start rank 1");
  rank = child == 0;
  peer = 1 - rank;
  /* Rank 1 ends with rank 0, even if that has ended already. */
  if (rank == 1 && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)) return 1;
  pin();
  for (int arg = 3; arg < argc; arg++) {
    long bytes = atol(argv[arg]);
    double seconds = measure(bytes);
    if (rank == 0) printf("%ld,%.3f\n", bytes, seconds * 1e6);
  }
  if (rank == 0) wait(NULL);
}
