/* The ways in which a program reaches the driver, and the checks of the scenarios in client.c. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef uint64_t Address;
typedef void *Handle;

/* Each function's name, the suffix of its export, the version to ask for, and its parameters. */
#define FUNCTIONS(F) \
  F(cuInit, , 12000, unsigned) \
  F(cuDevicePrimaryCtxRetain, , 12000, Handle *, int) \
  F(cuDevicePrimaryCtxRelease, _v2, 12000, int) \
  F(cuDevicePrimaryCtxReset, _v2, 12000, int) \
  F(cuDevicePrimaryCtxGetState, , 12000, int, unsigned *, int *) \
  F(cuCtxCreate, _v2, 3020, Handle *, unsigned, int) \
  F(cuCtxDestroy, _v2, 12000, Handle) \
  F(cuCtxSetCurrent, , 12000, Handle) \
  F(cuCtxSynchronize, , 12000, void) \
  F(cuStreamCreate, , 12000, Handle *, unsigned) \
  F(cuStreamDestroy, _v2, 12000, Handle) \
  F(cuStreamSynchronize, , 12000, Handle) \
  F(cuStreamWaitEvent, , 12000, Handle, Handle, unsigned) \
  F(cuEventCreate, , 12000, Handle *, unsigned) \
  F(cuEventRecord, , 12000, Handle, Handle) \
  F(cuStreamBeginCapture, _v2, 12000, Handle, int) \
  F(cuStreamEndCapture, , 12000, Handle, Handle *) \
  F(cuGraphInstantiateWithFlags, , 12000, Handle *, Handle, uint64_t) \
  F(cuGraphLaunch, , 12000, Handle, Handle) \
  F(cuGraphDestroy, , 12000, Handle) \
  F(cuGraphExecDestroy, , 12000, Handle) \
  F(cuStreamUpdateCaptureDependencies, , 12000, Handle, Handle *, size_t, unsigned) \
  F(cuMemGetInfo, _v2, 12000, size_t *, size_t *) \
  F(cuMemAlloc, _v2, 12000, Address *, size_t) \
  F(cuMemHostAlloc, , 12000, void **, size_t, unsigned) \
  F(cuMemFree, _v2, 12000, Address) \
  F(cuMemAllocAsync, , 12000, Address *, size_t, Handle) \
  F(cuMemAllocFromPoolAsync, , 12000, Address *, size_t, Handle, Handle) \
  F(cuMemFreeAsync, , 12000, Address, Handle) \
  F(cuDeviceGetDefaultMemPool, , 12000, Handle *, int) \
  F(cuDeviceSetMemPool, , 12000, int, Handle) \
  F(cuMemPoolCreate, , 12000, Handle *, void *) \
  F(cuMemPoolGetAttribute, , 12000, Handle, int, uint64_t *) \
  F(cuMemPoolSetAttribute, , 12000, Handle, int, uint64_t *) \
  F(cuMemPoolTrimTo, , 12000, Handle, size_t) \
  F(cuMemGetAddressRange, _v2, 12000, Address *, size_t *, Address) \
  F(cuPointerGetAttribute, , 12000, void *, int, Address) \
  F(cuPointerGetAttributes, , 12000, unsigned, int *, void **, Address) \
  F(cuMemsetD8Async, , 12000, Address, unsigned char, size_t, Handle) \
  F(cuMemcpy, , 12000, Address, Address, size_t) \
  F(cuMemcpyAsync, , 12000, Address, Address, size_t, Handle) \
  F(cuMemcpyHtoD, _v2, 12000, Address, const void *, size_t) \
  F(cuMemcpyDtoH, _v2, 12000, void *, Address, size_t) \
  F(cuMemcpyHtoDAsync, _v2, 12000, Address, const void *, size_t, Handle) \
  F(cuMemcpyDtoHAsync, _v2, 12000, void *, Address, size_t, Handle)

#define FIELD(name, suffix, version, ...) int (*name)(__VA_ARGS__);
static struct { FUNCTIONS(FIELD) } d;

#ifdef LINKED
#define DECLARE(name, suffix, version, ...) int name##suffix(__VA_ARGS__);
FUNCTIONS(DECLARE)
#endif

static const char *scenario = "the start";

static void enter(const char *step) {
  dprintf(STDOUT_FILENO, "step: %s\n", scenario = step);
  alarm(60);
}

static void fail(int line, const char *what, long found) {
  fprintf(stderr, "%s, line %d: %s: found %ld\n", scenario, line, what, found);
  _exit(1);
}
static void give_up(int number) { fail(__LINE__, "it does not end", number); }
#define IS(value, wanted) \
  do { \
    long found_ = (long)(value); \
    if (found_ != (long)(wanted)) fail(__LINE__, #value " is not " #wanted, found_); \
  } while (0)
#define OK(call) IS(d.call, 0)
#define TRUE(condition) IS(!!(condition), 1)
/* Memory goes back once the heap has seen an event complete, which takes a while on a GPU that is
 * shared, and once CUDA has said on a thread of its own that a graph has gone. */
#define SOON(condition) \
  for (int tries_ = 0; !(condition); usleep(5000)) { \
    if (++tries_ == 400) fail(__LINE__, #condition " stays false", 0); \
    OK(cuCtxSynchronize()); \
  }

typedef int (*Lookup)(const char *, void **, int, uint64_t, int *);
static Lookup look_up;

/* `route` is `linked`, the name of a library to open, or `proc`. After `ptsz-` the default stream
 * is the per-thread one. */
static void *find(const char *route, const char *name, const char *export, int version) {
  int per_thread = !strncmp(route, "ptsz-", 5);
  route += 5 * per_thread;
  void *library = dlopen(strcmp(route, "proc") ? route : "libcuda.so.1", RTLD_NOW), *found = NULL;
  TRUE(library);
  if (!strcmp(route, "proc")) {
    /* As the CUDA runtime does, it asks the lookup for the lookup. */
    IS(((Lookup)dlsym(library, "cuGetProcAddress_v2"))("cuGetProcAddress", (void **)&look_up, 12000, 0, NULL), 0);
    IS(look_up(name, &found, version, per_thread ? 2 : 0, NULL), 0);
  }
  for (int i = per_thread ? 0 : 2; i < 3 && !found; i++) {
    char symbol[96];
    snprintf(symbol, sizeof symbol, "%s%s", export, (const char *[]){"_ptsz", "_ptds", ""}[i]);
    found = dlsym(library, symbol);
  }
  return found;
}

static void load(const char *route) {
#ifdef LINKED
#define LINK(name, suffix, ...) d.name = name##suffix;
  if (!strcmp(route, "linked")) {
    FUNCTIONS(LINK)
    return;
  }
#endif
#define FIND(name, suffix, version, ...) *(void **)&d.name = find(route, #name, #name #suffix, version);
  FUNCTIONS(FIND)
}
