/* A CUDA driver of two devices whose memory is the host's and whose work runs at once.
 *
 * It is strict where the library under test could go wrong: it aborts at a handle that has been
 * destroyed or has outlived its context, and spoils a capture at the calls that CUDA forbids. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { INVALID = 1, NO_MEMORY = 2, NOT_STARTED = 3, NO_CONTEXT = 201, ENDED = 709, SPOILED = 901, RELAXED = 2 };
enum { HOST = 1, DEVICE = 2, CAPACITY = 1 << 30, MOST = 4096 };

typedef struct { int device, retains, active, age; } Context;
typedef struct { void (*destroy)(void *); void *data; int count; } Object;
typedef struct { char *to, *from; int value; size_t bytes; } Work;
typedef struct { uint64_t id; int mode, spoiled, count; Work work[64]; Object *object; Context *context; } Graph;
typedef struct { Context *context; uint64_t id; Graph *graph; uint64_t capture; int destroyed; } Stream;
typedef struct { Context *context; int age; uint64_t capture; } Event;
typedef struct { int file, device; size_t bytes; } Page;
typedef struct { char *start; size_t bytes; int kind, device, owned; } Range;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Context primaries[2] = {{.device = 0}, {.device = 1}};
static Range ranges[MOST];
/* The next capture gets the handle of the graph that was last destroyed. */
static Graph *captures[8], *spare;
static size_t used[2];
static uint64_t serial;
static uintptr_t pools[2] = {100, 101};
static int starter;
static __thread Context *stack[8];
static __thread int depth, mode;
static __thread Stream defaults[2][2];

static void leave(int *unused) { pthread_mutex_unlock(&mutex); }
#define ENTER \
  if (starter != getpid()) return NOT_STARTED; \
  __attribute__((cleanup(leave))) int entered = pthread_mutex_lock(&mutex)
#define CURRENT stack[depth]
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

static Stream *stream_of(Stream *handle) {
  if ((uintptr_t)handle > 2) return handle->destroyed ? abort(), NULL : handle;
  if (!CURRENT) return NULL;
  Stream *stream = &defaults[CURRENT->device][(uintptr_t)handle == 2];
  stream->context = CURRENT;
  if (!stream->id) stream->id = ++serial;
  return stream;
}
static Graph *open_graph(uint64_t capture) {
  for (int i = 0; i < 8; i++) if (captures[i] && captures[i]->id == capture) return captures[i];
  return NULL;
}
#define STREAM(handle) \
  ENTER; \
  Stream *stream = stream_of(handle); \
  if (!stream) return NO_CONTEXT; \
  stream->graph = open_graph(stream->capture)

/* A call that spoils captures in global mode, or all of them if it covers the device. */
static int forbidden(int always) {
  int status = 0;
  for (int i = 0; i < 8; i++)
    if (captures[i] && (always || (captures[i]->mode == 0 && mode != RELAXED))) captures[i]->spoiled = status = 900;
  return status;
}
static Range *range_of(char *address) {
  for (Range *range = ranges; range < ranges + MOST; range++)
    if (address >= range->start && address < range->start + range->bytes) return range;
  return NULL;
}
static void add_range(Range range) {
  Range *place = ranges;
  while (place->bytes) place++;
  *place = range;
}
static int take(int device, size_t bytes) {
  if (bytes > CAPACITY - used[device]) return NO_MEMORY;
  used[device] += bytes;
  return 0;
}
static int allocate(char **result, size_t bytes, int kind) {
  ENTER;
  if (!CURRENT) return NO_CONTEXT;
  if (!result) return INVALID;
  if (kind == DEVICE && take(CURRENT->device, bytes)) return NO_MEMORY;
  *result = bytes ? aligned_alloc(4096, bytes + 4095 - (bytes + 4095) % 4096) : NULL;
  add_range((Range){*result, bytes, kind, CURRENT->device, 1});
  return 0;
}
static int release(char *address) {
  ENTER;
  Range *range = range_of(address);
  if (!range || !range->owned || range->start != address) return address ? INVALID : 0;
  if (range->kind == DEVICE) used[range->device] -= range->bytes;
  free(address);
  *range = (Range){0};
  return 0;
}
static void run(Work work) { work.from ? memcpy(work.to, work.from, work.bytes) : memset(work.to, work.value, work.bytes); }
static int queue(Stream *handle, Work work) {
  STREAM(handle);
  if (!work.to || work.bytes > CAPACITY) return INVALID;
  if (stream->graph) stream->graph->work[stream->graph->count++] = work;
  else run(work);
  return 0;
}

int cuInit(unsigned flags) { return getenv("STAND_IN_NO_DEVICE") ? 100 : (starter = starter ? starter : getpid(), 0); }
int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *count) { ENTER; return *count = 2, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int room, int device) { return *name = 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = CAPACITY, 0; }
/* It has virtual memory and pools, and no NUMA node. */
int cuDeviceGetAttribute(int *value, int which, int device) { return *value = which == 134 ? -1 : which == 102 || which == 115, 0; }
int cuDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 1, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { ENTER; return *active = primaries[device].active, 0; }
int cuDevicePrimaryCtxRetain(Context **context, int device) {
  ENTER;
  *context = &primaries[device];
  return (*context)->retains++, (*context)->active = 1, 0;
}
int cuDevicePrimaryCtxReset_v2(int device) {
  ENTER;
  for (int i = 0; i < 8; i++) if (captures[i] && captures[i]->context == &primaries[device]) captures[i] = NULL;
  return primaries[device].age++, primaries[device].active = 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER;
  if (!primaries[device].retains) abort();
  return --primaries[device].retains ? 0 : cuDevicePrimaryCtxReset_v2(device);
}
int cuCtxPushCurrent_v2(Context *context) { return stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(Context **context) { return *context = stack[depth--], 0; }
int cuCtxCreate_v2(Context **context, unsigned flags, int device) { return cuCtxPushCurrent_v2(*context = NEW(Context, .device = device, .active = 1)); }
int cuCtxDestroy_v2(Context *context) { return depth--, 0; }
int cuCtxSetCurrent(Context *context) { return CURRENT = context, 0; }
int cuCtxGetCurrent(Context **context) { return *context = CURRENT, 0; }
int cuCtxGetDevice(int *device) { ENTER; return CURRENT ? (*device = CURRENT->device, 0) : NO_CONTEXT; }
int cuCtxSynchronize(void) { ENTER; return forbidden(1); }

int cuStreamCreate(Stream **stream, unsigned flags) { ENTER; return *stream = NEW(Stream, .context = CURRENT, .id = ++serial), 0; }
int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) { return cuStreamCreate(stream, flags); }
int cuStreamDestroy_v2(Stream *handle) { STREAM(handle); return stream->destroyed = 1, 0; }
int cuStreamGetCtx(Stream *handle, Context **context) { STREAM(handle); return *context = stream->context, stream->graph && stream->graph->spoiled ? SPOILED : 0; }
int cuStreamGetId(Stream *handle, uint64_t *id) { STREAM(handle); return *id = stream->id, stream->graph ? forbidden(1) : 0; }
int cuStreamSynchronize(Stream *handle) { STREAM(handle); return forbidden(!!stream->graph); }
int cuStreamQuery(Stream *handle) { return cuStreamSynchronize(handle); }

static Event *checked(Event *event) { return event->age == event->context->age ? event : (abort(), NULL); }
int cuEventCreate(Event **event, unsigned flags) { ENTER; return CURRENT->active ? (*event = NEW(Event, CURRENT, CURRENT->age, 0), 0) : ENDED; }
int cuEventDestroy_v2(Event *event) { ENTER; return free(checked(event)), 0; }
int cuEventRecord(Event *event, Stream *handle) { STREAM(handle); return checked(event)->capture = stream->capture, 0; }
int cuCtxRecordEvent(Context *context, Event *event) { ENTER; return checked(event), forbidden(1); }
int cuEventQuery(Event *event) { ENTER; return checked(event), forbidden(0); }
int cuEventSynchronize(Event *event) { return cuEventQuery(event); }
int cuStreamWaitEvent(Stream *handle, Event *event, unsigned flags) {
  STREAM(handle);
  if (open_graph(checked(event)->capture)) stream->capture = event->capture;
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int *other) { int own = mode; return mode = *other, *other = own, 0; }
int cuStreamGetCaptureInfo_v2(Stream *handle, int *status, uint64_t *id, void *graph, void *nodes, void *count) {
  STREAM(handle);
  *status = stream->graph ? 1 + !!stream->graph->spoiled : 0;
  return *id = stream->graph ? stream->graph->id : 0, 0;
}
int cuStreamIsCapturing(Stream *handle, int *status) { return !CURRENT && starter == getpid() ? NO_CONTEXT : cuStreamGetCaptureInfo_v2(handle, status, &(uint64_t){0}, 0, 0, 0); }
int cuStreamBeginCapture_v2(Stream *handle, int how) {
  STREAM(handle);
  if (stream->graph) return 401;
  Graph **place = captures;
  while (*place) place++;
  *place = stream->graph = spare ? spare : malloc(sizeof(Graph));
  **place = (Graph){.id = stream->capture = ++serial, .mode = how, .context = stream->context};
  return spare = NULL, 0;
}
int cuStreamUpdateCaptureDependencies(Stream *handle, void *nodes, size_t count, unsigned flags) { STREAM(handle); return stream->graph ? 0 : 401; }
int cuStreamEndCapture(Stream *handle, Graph **graph) {
  STREAM(handle);
  if (!stream->graph) return 401;
  for (int i = 0; i < 8; i++) if (captures[i] == stream->graph) captures[i] = NULL;
  *graph = stream->graph->spoiled ? NULL : stream->graph;
  return *graph ? 0 : SPOILED;
}
int cuUserObjectCreate(Object **object, void *data, void (*destroy)(void *), unsigned count, unsigned flags) { return *object = NEW(Object, destroy, data, 1), 0; }
int cuGraphRetainUserObject(Graph *graph, Object *object, unsigned count, unsigned flags) { return graph->object = object, 0; }
int cuGraphInstantiateWithFlags(Graph **copy, Graph *graph, uint64_t flags) {
  *copy = memcpy(malloc(sizeof *graph), graph, sizeof *graph);
  return graph->object && !graph->object->count++;
}
int cuGraphLaunch(Graph *graph, Stream *stream) {
  for (int i = 0; i < graph->count; i++) run(graph->work[i]);
  return 0;
}
int cuGraphExecDestroy(Graph *graph) {
  if (graph->object && !--graph->object->count) graph->object->destroy(graph->object->data);
  return 0;
}
int cuGraphDestroy(Graph *graph) { ENTER; return cuGraphExecDestroy(spare = graph); }

int cuMemGetInfo_v2(size_t *free, size_t *total) { ENTER; return *free = CAPACITY - used[CURRENT->device], *total = CAPACITY, 0; }
int cuMemAlloc_v2(char **result, size_t bytes) { return allocate(result, bytes, DEVICE); }
int cuMemAllocAsync(char **result, size_t bytes, Stream *handle) {
  STREAM(handle);
  return stream->graph && stream->graph->spoiled ? SPOILED : allocate(result, bytes, DEVICE);
}
int cuMemAllocFromPoolAsync(char **result, size_t bytes, uintptr_t pool, Stream *stream) { return cuMemAllocAsync(result, bytes, stream); }
int cuMemHostAlloc(char **result, size_t bytes, unsigned flags) { ENTER; return forbidden(0) ? 900 : allocate(result, bytes, HOST); }
int cuMemFree_v2(char *address) { return release(address); }
int cuMemFreeHost(char *address) { return release(address); }
int cuMemFreeAsync(char *address, Stream *handle) { STREAM(handle); return !stream->graph ? release(address) : stream->graph->spoiled ? SPOILED : 0; }

/* Pools are only numbers, and their figures are all 0. */
int cuDeviceGetDefaultMemPool(uintptr_t *pool, int device) { return *pool = 100 + device, 0; }
int cuDeviceGetMemPool(uintptr_t *pool, int device) { return *pool = pools[device], 0; }
int cuDeviceSetMemPool(int device, uintptr_t pool) { return pools[device] = pool, 0; }
int cuMemPoolCreate(uintptr_t *pool, void *properties) { return *pool = 200, 0; }
int cuMemPoolGetAttribute(uintptr_t pool, int which, uint64_t *value) { return *value = 0; }
int cuMemPoolSetAttribute(uintptr_t pool, int which, uint64_t *value) { return 0; }
int cuMemPoolTrimTo(uintptr_t pool, size_t keep) { return 0; }

int cuMemGetAllocationGranularity(size_t *bytes, void *properties, int flags) { return *bytes = 2 << 20, 0; }
int cuMemAddressReserve(char **start, size_t bytes, size_t alignment, char *hint, uint64_t flags) {
  char *found = mmap(NULL, bytes + (2 << 20), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *start = found + -(uintptr_t)found % (2 << 20), found == MAP_FAILED ? NO_MEMORY : 0;
}
int cuMemAddressFree(char *start, size_t bytes) { return munmap(start, bytes); }
int cuMemCreate(Page **page, size_t bytes, int *properties, uint64_t flags) {
  ENTER;
  if (forbidden(0)) return 900;
  if (getenv("STAND_IN_NO_PAGES") || take(properties[3], bytes)) return NO_MEMORY;
  *page = NEW(Page, memfd_create("page", MFD_CLOEXEC), properties[3], bytes);
  return ftruncate((*page)->file, bytes);
}
int cuMemRelease(Page *page) { ENTER; return used[page->device] -= page->bytes, close(page->file); }
int cuMemMap(char *start, size_t bytes, size_t offset, Page *page, uint64_t flags) {
  ENTER;
  add_range((Range){start, bytes, DEVICE, page->device, 0});
  return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, page->file, 0) != start;
}
int cuMemSetAccess(char *start, size_t bytes, void *list, size_t count) { return 0; }
int cuMemUnmap(char *start, size_t bytes) {
  ENTER;
  for (Range *range = ranges; range < ranges + MOST; range++)
    if (range->start >= start && range->start < start + bytes) *range = (Range){0};
  return mmap(start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != start;
}

int cuPointerGetAttributes(unsigned count, int *which, void **values, char *address) {
  ENTER;
  Range *found = range_of(address), range = found ? *found : (Range){0};
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == 2 || which[i] == 8 || which[i] == 9) *(int *)values[i] = which[i] == 2 ? range.kind : which[i] == 9 ? range.device : 0;
    else *(uint64_t *)values[i] = which[i] == 11 ? (uintptr_t)range.start : which[i] == 12 ? range.bytes : 0;
  }
  return 0;
}
int cuPointerGetAttribute(void *value, int which, char *address) { ENTER; return range_of(address) ? cuPointerGetAttributes(1, &which, &value, address) : INVALID; }
int cuMemGetAddressRange_v2(char **start, size_t *bytes, char *address) {
  return (start && cuPointerGetAttribute(start, 11, address)) || (bytes && cuPointerGetAttribute(bytes, 12, address));
}

int cuMemsetD8Async(char *to, unsigned char value, size_t bytes, Stream *stream) { return queue(stream, (Work){to, NULL, value, bytes}); }
int cuMemcpyAsync(char *to, char *from, size_t bytes, Stream *stream) { return from ? queue(stream, (Work){to, from, 0, bytes}) : INVALID; }
int cuMemcpy(char *to, char *from, size_t bytes) { return cuMemcpyAsync(to, from, bytes, NULL); }

#define SAME(name, as) __typeof__(as) name __attribute__((alias(#as)))
SAME(cuMemcpyHtoD_v2, cuMemcpy);
SAME(cuMemcpyDtoH_v2, cuMemcpy);
SAME(cuMemcpyHtoDAsync_v2, cuMemcpyAsync);
SAME(cuMemcpyDtoHAsync_v2, cuMemcpyAsync);

static int needs_room(void) { ENTER; return used[CURRENT->device] > CAPACITY / 8 ? NO_MEMORY : 0; }
SAME(cuMipmappedArrayCreate, needs_room);
SAME(cuModuleLoad, needs_room);
SAME(cuModuleLoadDataEx, needs_room);
SAME(cuModuleLoadFatBinary, needs_room);
SAME(cuLaunchKernelEx, needs_room);
SAME(cuLaunchCooperativeKernel, needs_room);

#define OWN(stream) (stream ? stream : (Stream *)2)
int cuMemAllocAsync_ptsz(char **result, size_t bytes, Stream *stream) { return cuMemAllocAsync(result, bytes, OWN(stream)); }
int cuMemFreeAsync_ptsz(char *address, Stream *stream) { return cuMemFreeAsync(address, OWN(stream)); }
int cuMemsetD8Async_ptsz(char *to, unsigned char value, size_t bytes, Stream *stream) { return cuMemsetD8Async(to, value, bytes, OWN(stream)); }
int cuMemcpyAsync_ptsz(char *to, char *from, size_t bytes, Stream *stream) { return cuMemcpyAsync(to, from, bytes, OWN(stream)); }
int cuStreamBeginCapture_v2_ptsz(Stream *stream, int how) { return cuStreamBeginCapture_v2(OWN(stream), how); }
int cuStreamEndCapture_ptsz(Stream *stream, Graph **graph) { return cuStreamEndCapture(OWN(stream), graph); }

/* A version from the far future has a function of its own for every name. */
int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *outcome) {
  Dl_info self;
  dladdr(primaries, &self);
  const char *forms[] = {"%s_v2_ptsz", "%s_ptsz", "%s_v2", "%s"};
  *found = version > 90000 ? (void *)abort : NULL;
  for (int i = flags == 2 ? 0 : 2; i < 4 && !*found; i++) {
    char symbol[96];
    snprintf(symbol, sizeof symbol, forms[i], name);
    *found = dlsym(dlopen(self.dli_fname, RTLD_LAZY), symbol);
  }
  return 0;
}
