/* Times patterns of MPI messages. This is the twin of xtask/patterns, which has functions of the
   same names and describes each pattern: change them together.
   Arguments: the groups to run, or none for all. Prints "name parameter microseconds". */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

enum { WINDOW = 64, QUEUE = 10000, BUFFER_BYTES = WINDOW * (256 << 10) };

static int rank, peer;
static bool is_sender;
static char *source, *destination;
static double numbers[8192];
static long words[QUEUE];
static MPI_Request requests[QUEUE];

static void fail(const char *why) {
  fprintf(stderr, "rank %d: %s\n", rank, why);
  MPI_Abort(WORLD, 1);
}

static void *filled(size_t bytes, int value) {
  void *memory = malloc(bytes);
  if (!memory) fail("out of memory");
  return memset(memory, value, bytes);
}

/* Timing. A batch starts after a barrier and lasts as long as its slowest rank. The fastest counts. */

/* The seconds for which a pattern's batches go on, once there have been two. */
static const double BUDGET = 0.05;

/* Reports the time of one operation, where each iteration of the last argument makes `operations` of
   them. `setup` runs before each batch, and is not timed. */
#define TIME_AFTER(setup, name, parameter, iterations, operations, ...)                  \
  do {                                                                                   \
    const int iterations_ = (iterations);                                                \
    double best = 1e9, spent = 0, first_start = MPI_Wtime();                             \
    for (int batches = 0; batches < 2 || spent < BUDGET; batches++) {                    \
      setup;                                                                             \
      MPI_Barrier(WORLD);                                                                \
      double start = MPI_Wtime();                                                        \
      for (int iteration = 0; iteration < iterations_; iteration++) __VA_ARGS__;         \
      double seconds[2] = {MPI_Wtime() - start, MPI_Wtime() - first_start};              \
      MPI_Allreduce(MPI_IN_PLACE, seconds, 2, MPI_DOUBLE, MPI_MAX, WORLD);               \
      if (seconds[0] < best) best = seconds[0];                                          \
      spent = seconds[1];                                                                \
    }                                                                                    \
    double microseconds = best * 1e6 / iterations_ / (operations);                       \
    if (rank == 0) printf("%s %d %.4f\n", name, (int)(parameter), microseconds);         \
  } while (0)
#define TIME(...) TIME_AFTER((void)0, __VA_ARGS__)

static void work(double microseconds) {
  double end = MPI_Wtime() + microseconds * 1e-6;
  while (MPI_Wtime() < end) continue;
}

static void send_bytes(int bytes, int tag) { MPI_Send(source, bytes, MPI_BYTE, peer, tag, WORLD); }

static void recv_bytes(int bytes, int from, int tag) {
  MPI_Recv(destination, bytes, MPI_BYTE, from, tag, WORLD, MPI_STATUS_IGNORE);
}

static void send_word(int tag) { MPI_Send(words, 1, MPI_LONG, peer, tag, WORLD); }

static void recv_word(int tag) { MPI_Recv(words, 1, MPI_LONG, peer, tag, WORLD, MPI_STATUS_IGNORE); }

/* Posts a receive into each of the first `count` words, with tags that rise from `first_tag`. */
static void post_words(int count, int from, int first_tag) {
  for (int i = 0; i < count; i++)
    MPI_Irecv(words + i, 1, MPI_LONG, from, first_tag + i, WORLD, requests + i);
}

static void wait_all(int count) { MPI_Waitall(count, requests, MPI_STATUSES_IGNORE); }

/* The basic patterns, with the rooted collectives and some controls. */

static void sendrecv(int bytes, int iterations) {
  TIME("sendrecv", bytes, iterations, 1,
       MPI_Sendrecv(source, bytes, MPI_BYTE, peer, 0, destination, bytes, MPI_BYTE, peer, 0, WORLD,
                    MPI_STATUS_IGNORE));
}

static void control(void) {
  TIME("allreduce", 8, 500, 1, MPI_Allreduce(MPI_IN_PLACE, numbers, 1, MPI_DOUBLE, MPI_SUM, WORLD));
  sendrecv(8, 500);
  TIME("stream_blocking", 8, 1000, 1, is_sender ? send_bytes(8, 0) : recv_bytes(8, peer, 0));
}

static void start_sends(int bytes, MPI_Request *sends) {
  for (int i = 0; i < WINDOW; i++)
    MPI_Isend(source + i * bytes, bytes, MPI_BYTE, peer, 0, WORLD, sends + i);
}

static void start_receives(int bytes, MPI_Request *receives) {
  for (int i = 0; i < WINDOW; i++)
    MPI_Irecv(destination + i * bytes, bytes, MPI_BYTE, peer, 0, WORLD, receives + i);
}

static void window(int bytes) {
  int iterations = bytes > 4096 ? 2 : 8;
  TIME("window", bytes, iterations, WINDOW, {
    is_sender ? start_sends(bytes, requests) : start_receives(bytes, requests);
    wait_all(WINDOW);
    is_sender ? recv_bytes(1, peer, 1) : send_bytes(1, 1);
  });
  TIME("window_both_ways", bytes, iterations, WINDOW, {
    start_receives(bytes, requests);
    start_sends(bytes, requests + WINDOW);
    wait_all(2 * WINDOW);
  });
}

static void windows(void) {
  window(8);
  window(1 << 10);
  window(64 << 10);
}

static void halo(double *cells, int side, double *columns, double overlap_microseconds) {
  int width = side + 2;
  double *left = columns, *right = columns + side;
  double *left_ghost = columns + 2 * side, *right_ghost = columns + 3 * side;
  for (int i = 0; i < side; i++) {
    left[i] = cells[(i + 1) * width + 1];
    right[i] = cells[(i + 1) * width + side];
  }
  MPI_Irecv(left_ghost, side, MPI_DOUBLE, peer, 0, WORLD, requests);
  MPI_Irecv(right_ghost, side, MPI_DOUBLE, peer, 1, WORLD, requests + 1);
  MPI_Isend(right, side, MPI_DOUBLE, peer, 0, WORLD, requests + 2);
  MPI_Isend(left, side, MPI_DOUBLE, peer, 1, WORLD, requests + 3);
  if (overlap_microseconds) work(overlap_microseconds);
  wait_all(4);
  for (int i = 0; i < side; i++) {
    cells[(i + 1) * width] = left_ghost[i];
    cells[(i + 1) * width + side + 1] = right_ghost[i];
  }
  MPI_Irecv(cells, width, MPI_DOUBLE, rank, 2, WORLD, requests);
  MPI_Irecv(cells + (side + 1) * width, width, MPI_DOUBLE, rank, 3, WORLD, requests + 1);
  MPI_Isend(cells + side * width, width, MPI_DOUBLE, rank, 2, WORLD, requests + 2);
  MPI_Isend(cells + width, width, MPI_DOUBLE, rank, 3, WORLD, requests + 3);
  wait_all(4);
}

static void halos(void) {
  for (int side = 16; side <= 256; side *= 16) {
    double *cells = calloc((side + 2) * (side + 2), sizeof *cells);
    double *columns = calloc(4 * side, sizeof *columns);
    if (!cells || !columns) fail("out of memory");
    TIME("halo", side, 50, 1, halo(cells, side, columns, 0));
    if (side == 256) {
      TIME("halo_work20us", side, 20, 1, halo(cells, side, columns, 20));
      TIME("halo_work500us", side, 3, 1, halo(cells, side, columns, 500));
    }
    free(cells);
    free(columns);
  }
}

static void iallreduce(void) {
  for (int count = 1; count <= 8192; count *= 8192)
    TIME("iallreduce", count * 8, 50, 1, {
      MPI_Iallreduce(MPI_IN_PLACE, numbers, count, MPI_DOUBLE, MPI_SUM, WORLD, requests);
      MPI_Wait(requests, MPI_STATUS_IGNORE);
    });
}

static void reduce(int count) {
  MPI_Reduce(rank == 0 ? MPI_IN_PLACE : numbers, numbers, count, MPI_DOUBLE, MPI_SUM, 0, WORLD);
}

static void rooted(void) {
  for (int count = 1; count <= 128; count *= 128) {
    TIME("bcast_loop", count * 8, 500, 1, MPI_Bcast(numbers, count, MPI_DOUBLE, 0, WORLD));
    TIME("reduce_loop", count * 8, 500, 1, reduce(count));
  }
  TIME("reduce_jitter20us", 8, 30, 1, {
    if (iteration % 2 == rank % 2) work(20);
    reduce(1);
  });
}

/* Returns once the receiver has a last message, which was sent after all those of the queue. */
static void fill_unexpected_queue(void) {
  if (is_sender) {
    for (int i = 0; i < QUEUE; i++) MPI_Isend(words + i, 1, MPI_LONG, peer, i, WORLD, requests + i);
    send_word(QUEUE);
  } else {
    recv_word(QUEUE);
  }
}

static void unexpected(const char *name, bool is_reversed) {
  TIME_AFTER(fill_unexpected_queue(), name, QUEUE, 1, QUEUE, {
    if (is_sender) wait_all(QUEUE);
    else for (int i = 0; i < QUEUE; i++) recv_word(is_reversed ? QUEUE - 1 - i : i);
  });
}

static void posted(void) {
  TIME_AFTER(if (!is_sender) post_words(QUEUE, peer, 0), "posted_in_order", QUEUE, 1, QUEUE, {
    if (is_sender) for (int i = 0; i < QUEUE; i++) send_word(i);
    else wait_all(QUEUE);
  });
}

static void queues(void) {
  unexpected("unexpected_in_order", false);
  posted();
  unexpected("unexpected_reversed", true);
}

static void communicators(void) {
  MPI_Comm comm;
  TIME("dup_free", 0, 10, 1, {
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_free(&comm);
  });
  TIME("split_free", 0, 10, 1, {
    MPI_Comm_split(WORLD, 0, peer, &comm);
    MPI_Comm_free(&comm);
  });
  TIME("dup_allreduce_free", 0, 10, 1, {
    MPI_Comm_dup(WORLD, &comm);
    MPI_Allreduce(MPI_IN_PLACE, numbers, 1, MPI_DOUBLE, MPI_SUM, comm);
    MPI_Comm_free(&comm);
  });
}

/* The further patterns. */

static const int SIZES[] = {64, 4 << 10, 32 << 10, 1 << 20};

static int iterations(int bytes) {
  int enough = (2 << 20) / bytes;
  return enough < 2 ? 2 : enough > 100 ? 100 : enough;
}

static void faces(void) {
  for (int bytes = 64 << 10; bytes <= 4 << 20; bytes *= 8)
    TIME("halo_faces", bytes, iterations(2 * bytes), 1, {
      MPI_Irecv(destination, bytes, MPI_BYTE, peer, 0, WORLD, requests);
      MPI_Irecv(destination + bytes, bytes, MPI_BYTE, peer, 1, WORLD, requests + 1);
      MPI_Isend(source + bytes, bytes, MPI_BYTE, peer, 0, WORLD, requests + 2);
      MPI_Isend(source, bytes, MPI_BYTE, peer, 1, WORLD, requests + 3);
      wait_all(4);
    });
}

static void round_trip(int bytes, int from, bool probes) {
  if (is_sender) send_bytes(bytes, 0);
  for (int has_come = !probes; !has_come;) MPI_Iprobe(from, 0, WORLD, &has_come, MPI_STATUS_IGNORE);
  recv_bytes(bytes, from, 0);
  if (!is_sender) send_bytes(bytes, 0);
}

static void ping_pongs(void) {
  for (int i = 0; i < LENGTH(SIZES); i++)
    TIME("ping_pong", SIZES[i], iterations(SIZES[i]), 2, round_trip(SIZES[i], peer, false));
}

static void sendrecvs(void) {
  for (int i = 0; i < LENGTH(SIZES); i++) sendrecv(SIZES[i], iterations(SIZES[i]));
}

static void window_sizes(void) {
  window(64);
  window(8 << 10);
  window(256 << 10);
}

static void test_until_over(MPI_Request *request) {
  for (int is_over = 0; !is_over;) MPI_Test(request, &is_over, MPI_STATUS_IGNORE);
}

static void polling(void) {
  static const int sizes[] = {8, 32 << 10};
  for (int i = 0; i < LENGTH(sizes); i++) {
    int bytes = sizes[i];
    TIME("poll_test", bytes, 50, 1, {
      MPI_Irecv(destination, bytes, MPI_BYTE, peer, 0, WORLD, requests);
      MPI_Isend(source, bytes, MPI_BYTE, peer, 0, WORLD, requests + 1);
      test_until_over(requests);
      test_until_over(requests + 1);
    });
    TIME("poll_probe", bytes, 25, 2, round_trip(bytes, peer, true));
  }
}

enum wait { WAIT_ALL, WAIT_ANY };
enum order { IN_ORDER, REVERSED, SCATTERED };

/* The tag of message `i` of `count`. */
static int tag_of(enum order order, int i, int count) {
  enum { STRIDE = 37 };
  return order == IN_ORDER ? i : order == REVERSED ? count - 1 - i : i * STRIDE % count;
}

static void burst(const char *name, int count, int from, enum wait wait, enum order order) {
  TIME(name, count, count < 512 ? 512 / count : 1, count, {
    if (is_sender) {
      recv_bytes(1, peer, 0);
      for (int i = 0; i < count; i++) send_word(tag_of(order, i, count));
    } else {
      post_words(count, from, 0);
      send_bytes(1, 0);
      if (wait == WAIT_ALL) wait_all(count);
      else for (int i = 0, index; i < count; i++) MPI_Waitany(count, requests, &index, MPI_STATUS_IGNORE);
    }
  });
}

static void wait_any(void) {
  burst("wait_any", WINDOW, peer, WAIT_ANY, SCATTERED);
  burst("wait_any", 1000, peer, WAIT_ANY, SCATTERED);
}

static void reversed(void) {
  burst("posted_reversed", WINDOW, peer, WAIT_ALL, REVERSED);
  burst("posted_reversed", QUEUE, peer, WAIT_ALL, REVERSED);
}

static void any_source(void) {
  TIME("ping_pong_any_source", 8, 100, 2, round_trip(8, MPI_ANY_SOURCE, false));
  burst("posted_any_source", WINDOW, MPI_ANY_SOURCE, WAIT_ALL, IN_ORDER);
}

static void idle(void) {
  post_words(QUEUE, peer, 1);
  TIME("ping_pong_beside_idle", QUEUE, 25, 2, round_trip(8, peer, false));
  long word = 0;
  for (int tag = 1; tag <= QUEUE; tag++) MPI_Send(&word, 1, MPI_LONG, peer, tag, WORLD);
  wait_all(QUEUE);
}

/* MPI has no owned buffers, so these are ordinary messages, each with an allocation of its own. */
static void owned_exchange(const char *name, int bytes, int count, int iterations) {
  char *outgoing[WINDOW], *incoming[WINDOW];
  for (int i = 0; i < count; i++) outgoing[i] = filled(bytes, 1);
  for (int i = 0; i < count; i++) incoming[i] = filled(bytes, 2);
  TIME(name, bytes, iterations, count, {
    for (int i = 0; i < count; i++)
      MPI_Irecv(incoming[i], bytes, MPI_BYTE, peer, 0, WORLD, requests + i);
    for (int i = 0; i < count; i++)
      MPI_Isend(outgoing[i], bytes, MPI_BYTE, peer, 0, WORLD, requests + count + i);
    for (int i = 0; i < 2 * count; i++) MPI_Wait(requests + i, MPI_STATUS_IGNORE);
  });
  for (int i = 0; i < count; i++) {
    free(outgoing[i]);
    free(incoming[i]);
  }
}

static void owned(void) {
  owned_exchange("owned_exchange", 8, 1, 100);
  owned_exchange("owned_exchange", 64 << 10, 1, 32);
  owned_exchange("owned_window", 1 << 10, WINDOW, 8);
}

static const struct {
  const char *name;
  void (*run)(void);
} GROUPS[] = {
    {"control", control},
    {"window", windows},
    {"halo", halos},
    {"iallreduce", iallreduce},
    {"rooted", rooted},
    {"queues", queues},
    {"comm", communicators},
    {"faces", faces},
    {"ping_pong", ping_pongs},
    {"sendrecv", sendrecvs},
    {"window_sizes", window_sizes},
    {"polling", polling},
    {"wait_any", wait_any},
    {"reversed", reversed},
    {"any_source", any_source},
    {"idle", idle},
    {"owned", owned},
};

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  MPI_Init(&argc, &argv);
  int ranks;
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &ranks);
  if (ranks % 2) fail("start an even number of ranks");
  peer = rank ^ 1;
  is_sender = rank % 2 == 0;

  bool is_chosen[LENGTH(GROUPS)] = {false};
  for (int arg = 1; arg < argc; arg++) {
    int group = 0;
    while (group < LENGTH(GROUPS) && strcmp(argv[arg], GROUPS[group].name)) group++;
    if (group == LENGTH(GROUPS)) fail("an argument names no group");
    is_chosen[group] = true;
  }
  source = filled(BUFFER_BYTES, 1);
  destination = filled(BUFFER_BYTES, 2);
  for (int group = 0; group < LENGTH(GROUPS); group++)
    if (argc == 1 || is_chosen[group]) GROUPS[group].run();
  MPI_Finalize();
}
