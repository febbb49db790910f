/* Times one MPI collective on f32, by the method of `distworld bench`.
   Arguments: the collective, the number of batches, then sizes in bytes.
   Prints "bytes,microseconds". */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PERIOD = 7 };
enum { ALL_REDUCE, BARRIER, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PING_PONG, KINDS };
static const char *const NAMES[KINDS] = {"all_reduce",     "barrier",    "broadcast", "all_gather",
                                         "reduce_scatter", "all_to_all", "ping_pong"};

static int batches, kind, rank, ranks, count, data_blocks, output_blocks;
static float *data, *output;

static void fail(const char *why) {
  fprintf(stderr, "rank %d: %s\n", rank, why);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static int base(int source, int block) { return (source + 11 * block) % 241; }

static void fill(void) {
  for (int block = 0; block < data_blocks; block++) {
    float *elements = data + (long)block * count;
    long filled = 0;
    for (; filled < PERIOD && filled < count; filled++) elements[filled] = base(rank, block) + filled;
    for (long more; filled < count; filled += more) {
      more = filled < count - filled ? filled : count - filled;
      memcpy(elements + filled, elements, more * sizeof *elements);
    }
  }
}

static void call(long calls) {
  MPI_Comm world = MPI_COMM_WORLD;
  for (long i = 0; i < calls; i++) switch (kind) {
      case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, world); break;
      case BARRIER: MPI_Barrier(world); break;
      case BROADCAST: MPI_Bcast(data, count, MPI_FLOAT, i % ranks, world); break;
      case ALL_GATHER: MPI_Allgather(data, count, MPI_FLOAT, output, count, MPI_FLOAT, world); break;
      case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(data, output, count, MPI_FLOAT, MPI_SUM, world);
        break;
      case ALL_TO_ALL: MPI_Alltoall(data, count, MPI_FLOAT, output, count, MPI_FLOAT, world); break;
      case PING_PONG:
        if (rank == 0) {
          MPI_Send(data, count, MPI_FLOAT, ranks - 1, 0, world);
          MPI_Recv(data, count, MPI_FLOAT, ranks - 1, 0, world, MPI_STATUS_IGNORE);
        } else if (rank == ranks - 1) {
          MPI_Recv(data, count, MPI_FLOAT, 0, 0, world, MPI_STATUS_IGNORE);
          MPI_Send(data, count, MPI_FLOAT, 0, 0, world);
        }
    }
}

static void check(void) {
  const float *result = output_blocks ? output : data;
  for (int block = 0; block < (output_blocks ? output_blocks : 1); block++) {
    /* The ranks whose inputs add up to this block, and which of their blocks. */
    int first = 0, sources = kind == ALL_REDUCE || kind == REDUCE_SCATTER ? ranks : 1;
    int theirs = kind == REDUCE_SCATTER || kind == ALL_TO_ALL ? rank : 0;
    if (kind == ALL_GATHER || kind == ALL_TO_ALL) first = block;
    if (kind == PING_PONG && rank < ranks - 1) first = rank;
    long bases = 0;
    for (int source = first; source < first + sources; source++) bases += base(source, theirs);
    for (long i = 0; i < count; i++)
      if (result[(long)block * count + i] != bases + sources * (i % PERIOD)) fail("wrong result");
  }
}

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

/* The seconds that the slowest rank takes. */
static double batch(long calls) {
  fill();
  MPI_Barrier(MPI_COMM_WORLD);
  double start = MPI_Wtime();
  call(calls);
  double seconds = MPI_Wtime() - start;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

static double measure(long bytes) {
  count = bytes / sizeof(float);
  data = malloc(bytes * data_blocks + 1);
  output = calloc(bytes * output_blocks + 1, 1);
  if (!data || !output || count * (long)sizeof(float) != bytes) fail("cannot hold that size");
  fill();
  call(1);
  check();

  long most = (32L << 20) / (bytes ? bytes : 1), calls = 2;
  if (most > 500) most = 500;
  while (calls < most && batch(calls) < 0.01) calls = 4 * calls < most ? 4 * calls : most;
  double times[batches];
  for (int i = 0; i < batches; i++) times[i] = batch(calls) / (kind == PING_PONG ? 2 * calls : calls);
  qsort(times, batches, sizeof *times, ascending);
  free(data);
  free(output);
  return times[batches / 2];
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  while (argc > 1 && kind < KINDS && strcmp(argv[1], NAMES[kind])) kind++;
  if (argc < 2 || kind == KINDS) fail("the first argument names no collective");
  if (argc < 3 || (batches = atoi(argv[2])) < 1) fail("the second argument is no number of batches");
  MPI_Barrier(MPI_COMM_WORLD);
  data_blocks = kind == REDUCE_SCATTER || kind == ALL_TO_ALL ? ranks : 1;
  output_blocks = kind == ALL_GATHER || kind == ALL_TO_ALL ? ranks : kind == REDUCE_SCATTER;
  for (int arg = 3; arg < argc; arg++) {
    long bytes = atol(argv[arg]);
    double seconds = measure(bytes);
    if (rank == 0) printf("%ld,%.3f\n", bytes, seconds * 1e6);
  }
  MPI_Finalize();
}
