/* An ordinary CUDA program: client ROUTE SCENARIO...
 *
 * On a GPU each scenario holds with and without `gpurt run`, but for the parts under `is_served`. */
#include "client.h"

enum { MIB = 1 << 20, INVALID = 1, NO_MEMORY = 2, GLOBAL = 0 };
enum { THRESHOLD = 4, RESERVED, RESERVED_HIGH, USED, USED_HIGH };

static Handle context, pool, s;
static int is_served, is_per_thread;

static void start(int device) {
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxSetCurrent(context));
  OK(cuDeviceGetDefaultMemPool(&pool, device));
  OK(cuStreamCreate(&s, 1));
}
static uint64_t figure(int which) {
  uint64_t value;
  OK(cuMemPoolGetAttribute(pool, which, &value));
  return value;
}
static Address filled(size_t bytes, int value, Handle stream) {
  Address block;
  OK(cuMemAllocAsync(&block, bytes, stream));
  OK(cuMemsetD8Async(block, value, bytes, stream));
  return block;
}
static void expect(Address block, size_t bytes, int value, Handle stream) {
  unsigned char *host = malloc(bytes);
  OK(cuMemcpyDtoHAsync(host, block, bytes, stream));
  IS(host[0], value);
  TRUE(!memcmp(host, host + 1, bytes - 1));
  free(host);
}
static void order(Handle first, Handle second) {
  Handle event;
  OK(cuEventCreate(&event, 2));
  OK(cuEventRecord(event, first));
  OK(cuStreamWaitEvent(second, event, 0));
}
static size_t free_bytes(void) {
  size_t free, total;
  OK(cuMemGetInfo(&free, &total));
  return free;
}

static void memory(void) {
  Handle other;
  OK(cuStreamCreate(&other, 1));
  uint64_t before = figure(USED);
  Address a = filled(1000, 1, NULL), b = filled(3 * MIB + 1, 2, s), c = filled(77, 3, other), none = 1;
  TRUE(a % 512 == 0 && b % 512 == 0 && c % 512 == 0);
  expect(a, 1000, 1, NULL), expect(b, 3 * MIB + 1, 2, s), expect(c, 77, 3, other);
  IS(figure(USED) - before, 1000 + 3 * MIB + 1 + 77);
  OK(cuMemAllocAsync(&none, 0, s));
  IS(none, 0);
  IS(d.cuMemAllocAsync(NULL, 1, s), INVALID);
  IS(d.cuMemFreeAsync(b + 512, s), INVALID);
  OK(cuStreamDestroy(other));
  OK(cuMemFree(c));
  order(s, NULL);
  OK(cuMemFreeAsync(b, NULL));
  OK(cuMemFreeAsync(a, NULL));
  OK(cuMemAllocFromPoolAsync(&a, 100, pool, s));
  /* The driver goes on counting a block after a plain free. */
  if (is_served) IS(figure(USED) - before, 100);
  OK(cuMemFreeAsync(a, s));
  OK(cuCtxSynchronize());
  if (is_served) IS(figure(USED), before);
}

/* As cudarc's drop does, a thread with no context frees a block. */
static void *free_on_s(void *block) {
  OK(cuMemFreeAsync((Address)block, s));
  return NULL;
}
static void no_context(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, free_on_s, (void *)filled(MIB, 1, s));
  pthread_join(thread, NULL);
}

/* A second free goes to the driver, which must not take one of the heap's pages for a block of its own. */
static void second_free(void) {
  Address first = filled(2 * MIB, 1, s), second = filled(2 * MIB, 2, s);
  OK(cuMemFreeAsync(first, s));
  OK(cuStreamSynchronize(s));
  IS(d.cuMemFreeAsync(first, s), INVALID);
  IS(d.cuMemFree(first), INVALID);
  first = filled(2 * MIB, 3, s);
  expect(first, 2 * MIB, 3, s), expect(second, 2 * MIB, 2, s);
  OK(cuMemFree(first));
  OK(cuMemFree(second));
}

static void pointers(void) {
  Address blocks[] = {filled(700, 1, s), filled(900, 1, s)}, begin;
  uint64_t ids[2], bytes;
  for (int i = 0; i < 2; i++) {
    Handle owner;
    int kind;
    OK(cuMemGetAddressRange(&begin, &bytes, blocks[i] + 699));
    TRUE(begin == blocks[i] && bytes == 700u + 200 * i);
    OK(cuMemGetAddressRange(NULL, &bytes, blocks[i]));
    void *values[] = {&kind, &ids[i], &begin, &bytes, &owner};
    OK(cuPointerGetAttributes(5, (int[]){2, 7, 11, 12, 17}, values, blocks[i] + 1));
    TRUE(kind == 2 && begin == blocks[i] && bytes == 700u + 200 * i && owner == pool);
    OK(cuPointerGetAttribute(&bytes, 12, blocks[i]));
    IS(bytes, 700 + 200 * i);
  }
  TRUE(ids[0] != ids[1]);
  for (int i = 0; i < 2; i++) OK(cuMemFreeAsync(blocks[i], s));
}

static void pass_through(size_t bytes) {
  Address block;
  OK(cuMemAllocAsync(&block, bytes, s));
  OK(cuMemFreeAsync(block, s));
  OK(cuStreamSynchronize(s));
}
static uint64_t held_after_trim(size_t keep) {
  OK(cuMemPoolTrimTo(pool, keep));
  return figure(RESERVED);
}
static void pools(void) {
  size_t before = free_bytes();
  pass_through(256 * MIB);
  SOON(free_bytes() + 64 * MIB > before && figure(RESERVED) == 0);
  TRUE(figure(USED_HIGH) >= 256 * MIB && figure(RESERVED_HIGH) >= 256 * MIB);
  OK(cuMemPoolSetAttribute(pool, USED_HIGH, &(uint64_t){0}));
  OK(cuMemPoolSetAttribute(pool, RESERVED_HIGH, &(uint64_t){0}));
  TRUE(figure(USED_HIGH) < MIB && figure(RESERVED_HIGH) < 256 * MIB);

  /* What the heap has cached must not stand in the way of a plain allocation. */
  Address plain;
  pass_through(before / 5 * 3);
  OK(cuMemAlloc(&plain, before / 5 * 3));
  OK(cuMemFree(plain));

  OK(cuMemPoolSetAttribute(pool, THRESHOLD, &(uint64_t){UINT64_MAX}));
  before = free_bytes();
  pass_through(256 * MIB);
  TRUE(free_bytes() + 200 * MIB < before && figure(RESERVED) >= 256 * MIB);
  SOON(held_after_trim(128 * MIB) < 256 * MIB);
  SOON(held_after_trim(0) == 0);
  OK(cuMemPoolSetAttribute(pool, THRESHOLD, &(uint64_t){0}));
  pass_through(256 * MIB);
  SOON(figure(RESERVED) == 0);

  Handle own;
  OK(cuMemPoolCreate(&own, (int[22]){1, 0, 1, 0}));
  OK(cuDeviceSetMemPool(0, own));
  Address block = filled(MIB, 1, s);
  IS(figure(USED), 0);
  OK(cuMemFreeAsync(block, s));
  OK(cuDeviceSetMemPool(0, pool));
}

/* Six large copies of pageable memory, and some that are the driver's. */
static void copies(void) {
  size_t bytes = 9 * MIB + 13;
  unsigned char *from = malloc(bytes + 1), *to = malloc(bytes), *pinned;
  Address block = filled(bytes + 3, 0, s), plain;
  OK(cuMemAlloc(&plain, bytes));
  OK(cuStreamSynchronize(s));
  for (int form = 0; form < 3; form++) {
    Address device = form == 1 ? plain : block + 3;
    for (size_t i = 0; i < bytes; i++) from[i + 1] = i * 7 + i / 4099 + form;
    if (form == 0) OK(cuMemcpyHtoDAsync(device, from + 1, bytes, s));
    if (form == 1) OK(cuMemcpyHtoD(device, from + 1, bytes));
    if (form == 2) OK(cuMemcpyAsync(device, (Address)(from + 1), bytes, NULL));
    /* The source has been read when the call returns, and a download has arrived. */
    memset(from, 0, bytes + 1);
    if (form == 0) OK(cuMemcpyDtoHAsync(to, device, bytes, s));
    if (form == 1) OK(cuMemcpyDtoH(to, device, bytes));
    if (form == 2) OK(cuMemcpy((Address)to, device, bytes));
    for (size_t i = 0; i < bytes; i++) IS(to[i], (unsigned char)(i * 7 + i / 4099 + form));
  }
  OK(cuMemHostAlloc((void **)&pinned, bytes, 0));
  OK(cuMemcpyDtoH(pinned, block + 3, bytes));
  OK(cuMemcpy((Address)from, (Address)to, bytes));
  TRUE(!memcmp(pinned, to, bytes) && !memcmp(from, to, bytes));
  IS(d.cuMemcpyHtoD(plain, NULL, bytes), INVALID);
  IS(d.cuMemcpyHtoD(plain, from, SIZE_MAX), INVALID);
  OK(cuMemFreeAsync(block, s));
}

/* Two branches with temporaries put `value` and `value + 1` in the halves of the result. */
static Handle capture(Handle stream, Handle branch, int value, Address *result) {
  Handle graph, executable;
  OK(cuStreamBeginCapture(stream, GLOBAL));
  OK(cuMemAllocAsync(result, 2 * MIB, stream));
  order(stream, branch);
  for (int i = 0; i < 6; i++) {
    Handle on = i % 2 ? branch : stream;
    Address temporary = filled(MIB, i < 4 ? 99 : value + i % 2, on);
    OK(cuMemcpyAsync(*result + i % 2 * MIB, temporary, MIB, on));
    OK(cuMemFreeAsync(temporary, on));
  }
  order(branch, stream);
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuGraphInstantiateWithFlags(&executable, graph, 1));
  OK(cuGraphDestroy(graph));
  return executable;
}
static void graphs(void) {
  Handle branch, graph, stream = is_per_thread ? NULL : s;
  OK(cuStreamCreate(&branch, 1));
  for (int round = 0; round < 3; round++) {
    Address result, others[8];
    graph = capture(stream, branch, 10 + round, &result);
    for (int i = 0; i < 8; i++) others[i] = filled(MIB, i, stream);
    for (int i = 0; i < 2; i++) OK(cuGraphLaunch(graph, stream));
    OK(cuGraphExecDestroy(graph));
    for (int i = 0; i < 8; i++) expect(others[i], MIB, i, stream);
    for (int i = 0; i < 8; i++) OK(cuMemFreeAsync(others[i], stream));
    expect(result, MIB, 10 + round, stream), expect(result + MIB, MIB, 11 + round, stream);
    OK(cuMemFreeAsync(result, stream));
  }
  /* A capture that fails keeps nothing, and the next call works. */
  Address lost;
  OK(cuStreamBeginCapture(stream, GLOBAL));
  TRUE(d.cuStreamBeginCapture(stream, GLOBAL));
  OK(cuMemFreeAsync(filled(MIB, 1, stream), stream));
  lost = filled(MIB, 1, stream);
  TRUE(d.cuCtxSynchronize());
  TRUE(d.cuMemFreeAsync(lost, stream) == 901 || !is_served);
  IS(d.cuMemAllocAsync(&lost, MIB, stream), 901);
  IS(d.cuStreamEndCapture(stream, &graph), 901);
  SOON(held_after_trim(0) == 0);
}

/* Each launch allocates the result anew, and the last one's outlives the graph. */
static void relaunch(void) {
  Handle branch;
  Address result, others[4];
  OK(cuStreamCreate(&branch, 1));
  Handle graph = capture(s, branch, 20, &result);
  for (int i = 0; i < 3; i++) {
    OK(cuGraphLaunch(graph, s));
    OK(cuMemFreeAsync(result, s));
  }
  OK(cuGraphLaunch(graph, s));
  OK(cuGraphExecDestroy(graph));
  for (int i = 0; i < 4; i++) {
    OK(cuCtxSynchronize());
    OK(cuMemPoolTrimTo(pool, 0));
    others[i] = filled(2 * MIB, 0, s);
  }
  expect(result, MIB, 20, s);
  OK(cuMemFreeAsync(result, s));
  for (int i = 0; i < 4; i++) OK(cuMemFreeAsync(others[i], s));

  /* A result that is freed before its graph goes with it, whatever else is launched meanwhile. */
  graph = capture(s, branch, 30, &result);
  Handle second = capture(s, branch, 40, &others[0]);
  OK(cuGraphLaunch(graph, s));
  OK(cuMemFreeAsync(result, s));
  OK(cuGraphLaunch(second, s));
  OK(cuMemFreeAsync(others[0], s));
  OK(cuGraphExecDestroy(graph));
  OK(cuGraphExecDestroy(second));
  SOON(held_after_trim(0) == 0);
}

/* CUDA refuses this free. The heap lets the graph keep the block. */
static void free_in_capture(void) {
  Handle graph, executable;
  Address input = filled(MIB, 5, s), output = filled(MIB, 0, s);
  OK(cuStreamBeginCapture(s, GLOBAL));
  OK(cuMemcpyAsync(output, input, MIB, s));
  IS(d.cuMemFreeAsync(input, s), is_served ? 0 : INVALID);
  if (d.cuStreamEndCapture(s, &graph) && !is_served) return;
  OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  for (int i = 0; i < 4; i++) filled(MIB, 6, s);
  OK(cuGraphLaunch(executable, s));
  expect(output, MIB, 5, s);
}

/* Each thread frees what another has allocated, on streams that come and go. */
static _Atomic Address mailbox;
static void *churn(void *rounds) {
  OK(cuCtxSetCurrent(context));
  for (long i = 0; i != (long)rounds; i++) {
    Handle stream = (Handle)2;
    if (i % 2) OK(cuStreamCreate(&stream, 1));
    size_t bytes = i % 16 ? 1000 + i % 97 * 3000 : 3 * MIB / 2;
    Address block = filled(bytes, i % 251, stream);
    expect(block, bytes, i % 251, stream);
    block = __atomic_exchange_n(&mailbox, block, __ATOMIC_SEQ_CST);
    if (block) OK(cuMemFreeAsync(block, stream));
    if (i % 2) OK(cuStreamDestroy(stream));
  }
  return NULL;
}
static void threads(void) {
  pthread_t all[6];
  for (int i = 0; i < 6; i++) pthread_create(&all[i], NULL, churn, (void *)100);
  for (int i = 0; i < 6; i++) pthread_join(all[i], NULL);
  OK(cuMemFree(mailbox));
  mailbox = 0;
  if (is_served) IS(figure(USED), 0);
}

/* The heap grows and looks for free memory on one thread, while another captures in global mode. */
static void *grow(void *unused) {
  OK(cuCtxSetCurrent(context));
  Handle streams[2];
  for (int i = 0; i < 2; i++) OK(cuStreamCreate(&streams[i], 1));
  for (int i = 1; i < 40; i++) {
    Address block;
    OK(cuMemAllocAsync(&block, i * MIB, streams[i % 2]));
    OK(cuMemFreeAsync(block, streams[i % 2]));
    free_bytes();
  }
  return unused;
}
static void beside_capture(void) {
  pthread_t thread;
  Handle graph;
  if (!is_served) return;
  OK(cuStreamBeginCapture(s, GLOBAL));
  pthread_create(&thread, NULL, grow, NULL);
  pthread_join(thread, NULL);
  OK(cuStreamEndCapture(s, &graph));
  pthread_create(&thread, NULL, grow, NULL);
  while (pthread_tryjoin_np(thread, NULL)) {
    OK(cuStreamBeginCapture(s, GLOBAL));
    OK(cuStreamEndCapture(s, &graph));
    usleep(100);
  }
}

static void too_much(void) {
  Address none;
  IS(d.cuMemAllocAsync(&none, (size_t)1 << 50, s), NO_MEMORY);
  pass_through(MIB);
}

static void limit(void) {
  size_t free, total;
  Address kept = filled(40 * MIB, 1, s), refused;
  OK(cuMemGetInfo(&free, &total));
  TRUE(total == 64 * MIB && free <= 24 * MIB && free >= 16 * MIB);
  for (int i = 0; i < 2; i++) IS(d.cuMemAllocAsync(&refused, 40 * MIB, s), NO_MEMORY);
  OK(cuMemFreeAsync(kept, s));
  pass_through(60 * MIB);
}

static void expect_child(void) {
  int status;
  wait(&status);
  IS(status, 7 << 8);
}
static void forks(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, churn, (void *)60);
  for (int i = 0; i < 4; i++) fork() ? expect_child() : _exit(7);
  pthread_join(thread, NULL);
  Address block = filled(MIB, 1, s);
  fork() ? expect_child() : (alarm(5), exit(7));
  expect(block, MIB, 1, s);
  OK(cuMemFreeAsync(block, s));
}

/* This handler runs after the library's and before the driver's. A forked child ends in it: the
 * driver's handlers would work there on files, locks and threads that are the parent's. */
static Address left;
static pid_t parent;
static void (*last_words)(void);
static void leave(int status, void *unused) {
  (void)unused;
  if (getpid() != parent) _exit(status);
  if (left) OK(cuMemFreeAsync(left, s));
  if (last_words) last_words();
}
static void at_exit(void) { left = filled(12345, 1, s); }

static void contexts(void) {
  int active;
  Handle own;
  OK(cuCtxCreate(&own, 0, 0));
  Address block = filled(MIB, 1, NULL);
  expect(block, MIB, 1, NULL);
  OK(cuMemFree(block));
  OK(cuCtxDestroy(own));
  OK(cuCtxSetCurrent(context));

  copies();
  OK(cuDevicePrimaryCtxRelease(0));
  OK(cuDevicePrimaryCtxGetState(0, &(unsigned){0}, &active));
  IS(active, 0);
  for (int live = 0; live < 2; live++) {
    start(0);
    copies();
    block = live ? filled(MIB, 2, s) : 0;
    OK(cuCtxSynchronize());
    OK(cuDevicePrimaryCtxReset(0));
  }
  start(0);
  expect(block, MIB, 2, s);
  OK(cuMemFreeAsync(block, s));
  memory();
}

#include "stand_in_only.h"

int main(int count, char **arguments) {
#define S(name) {#name, name}
  struct { const char *name; void (*run)(void); } all[] = {
      S(memory), S(no_context), S(second_free), S(pointers), S(pools), S(copies), S(graphs), S(relaunch),
      S(free_in_capture), S(threads), S(beside_capture), S(too_much), S(limit), S(forks), S(at_exit),
      S(contexts), STAND_IN_ONLY};
  is_served = getenv("GPURT_RUN_FOLDER") != NULL;
  is_per_thread = !strncmp(arguments[1], "ptsz-", 5);
  signal(SIGALRM, give_up);
  load(arguments[1]);
  int status = d.cuInit(0);
  if (status) return printf("no CUDA: %d and %d\n", status, d.cuMemAllocAsync(&left, 1, NULL)), 3;
  start(0);
  parent = getpid();
  on_exit(leave, NULL);
  for (int i = 2; i < count; i++) {
    size_t known = 0;
    while (strcmp(all[known].name, arguments[i])) TRUE(++known < sizeof all / sizeof *all);
    enter(all[known].name);
    all[known].run();
  }
  enter("the exit");
  return 0;
}
