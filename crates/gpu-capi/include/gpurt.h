/* The gpurt heap. Generated from src/lib.rs by tests/header.rs. */

#ifndef GPURT_H
#define GPURT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * The call succeeded.
 */
#define GPURT_OK 0

/**
 * There was no room. The call may succeed after a free.
 */
#define GPURT_OUT_OF_MEMORY 1

/**
 * The pointer is not a live block of this device's heap. Nothing has changed.
 */
#define GPURT_UNKNOWN_POINTER 2

/**
 * Another argument, or an environment variable, is wrong.
 */
#define GPURT_INVALID_ARGUMENT 3

/**
 * The driver is missing or refused a call, or something else failed.
 */
#define GPURT_FAILED 4

/**
 * `gpurt_tensor_alloc` was called during a pause.
 */
#define GPURT_PAUSED 5

/**
 * A file of weights, the folder for one, or a name of shared tensors does not exist.
 */
#define GPURT_NO_SUCH_FILE 6

/**
 * The calling thread allocates from a region that is asleep.
 */
#define GPURT_ASLEEP 7

/**
 * A sleep copies the region's bytes to host memory, which the wake frees.
 */
#define GPURT_CONTENTS_KEEP 0

/**
 * A sleep drops the region's bytes, and its blocks wake as zeros.
 */
#define GPURT_CONTENTS_DISCARD 1

/**
 * As `GPURT_CONTENTS_KEEP`, and the host copy outlasts the wake. The next sleep of this kind copies
 * nothing unless a block has been allocated since, so it loses whatever has been written since.
 */
#define GPURT_CONTENTS_UNCHANGED 2

/**
 * The memory of one graph on one device.
 */
typedef struct GpurtCapture GpurtCapture;

/**
 * The tensors of another process, such as `gpurt hold`.
 */
typedef struct GpurtShared GpurtShared;

/**
 * An open safetensors file or sharded folder.
 */
typedef struct GpurtWeights GpurtWeights;

/**
 * What a device's heap holds, in bytes unless said otherwise. Fields are only ever added at the end.
 */
typedef struct GpurtStatistics {
  /**
   * Taken from the driver.
   */
  uint64_t held;
  /**
   * The most that `held` has been.
   */
  uint64_t peak_held;
  /**
   * Allocated and not yet freed, as requested.
   */
  uint64_t live;
  /**
   * Freed, and waiting for queued work before any stream may have it.
   */
  uint64_t pending;
  /**
   * The number of live blocks.
   */
  uint64_t blocks;
  /**
   * The number of frees that were refused.
   */
  uint64_t bad_frees;
  /**
   * How often a stream has been made to wait for another's memory.
   */
  uint64_t waits;
} GpurtStatistics;

/**
 * What a region holds on all devices, in bytes unless said otherwise. Fields are only ever added at
 * the end.
 */
typedef struct GpurtRegionStatistics {
  /**
   * Device memory taken from the driver.
   */
  uint64_t held;
  /**
   * Allocated and not yet freed, as requested, whether or not it is asleep.
   */
  uint64_t live;
  /**
   * The number of live blocks.
   */
  uint64_t blocks;
  /**
   * Host memory that holds its contents.
   */
  uint64_t host;
  /**
   * 1 if it is asleep on any device, and otherwise 0.
   */
  uint64_t asleep;
} GpurtRegionStatistics;

/**
 * A tensor of a safetensors file, and its memory. Fields are only ever added at the end.
 */
typedef struct GpurtWeight {
  /**
   * Its name, as `name_bytes` of UTF-8. It is not terminated, since it may hold any character.
   */
  const char *name;
  /**
   * The length of `name`.
   */
  size_t name_bytes;
  /**
   * The format's name for the type of its elements, such as `BF16`, as a terminated string.
   */
  const char *dtype;
  /**
   * Its length in each of `dimensions`. The last is contiguous.
   */
  const size_t *shape;
  /**
   * The length of `shape`.
   */
  size_t dimensions;
  /**
   * Its `bytes` of memory.
   */
  void *data;
  /**
   * Its size.
   */
  size_t bytes;
  /**
   * Nonzero if `data` is device memory, and 0 if the host can use it.
   */
  int on_device;
} GpurtWeight;

/**
 * A live block of `gpurt_tensor_alloc`.
 */
typedef struct GpurtTensor {
  /**
   * Its length, or 0 if there is no such block.
   */
  size_t size;
  /**
   * The size that was asked for.
   */
  size_t requested;
  /**
   * The stream that it was allocated on.
   */
  void *stream;
  /**
   * The device that it is on.
   */
  int device;
} GpurtTensor;

/**
 * One quantity over time.
 */
typedef struct GpurtCounter {
  /**
   * Its value now.
   */
  int64_t current;
  /**
   * The most that it has been since the peaks were reset.
   */
  int64_t peak;
  /**
   * The sum of its rises since the totals were reset.
   */
  int64_t allocated;
  /**
   * The sum of its falls since then.
   */
  int64_t freed;
} GpurtCounter;

/**
 * Statistics of one device's tensors. Each array holds the whole, the small blocks and the large ones.
 * Fields are only ever added at the end.
 */
typedef struct GpurtTensorStatistics {
  /**
   * The number of live blocks.
   */
  struct GpurtCounter allocation[3];
  /**
   * Those, and the freed ones that wait for a recorded stream.
   */
  struct GpurtCounter active[3];
  /**
   * The bytes of the live blocks, after rounding.
   */
  struct GpurtCounter allocated_bytes[3];
  /**
   * The bytes of the active blocks.
   */
  struct GpurtCounter active_bytes[3];
  /**
   * The bytes of the live blocks, as requested.
   */
  struct GpurtCounter requested_bytes[3];
  /**
   * The bytes taken from the driver.
   */
  struct GpurtCounter reserved_bytes[3];
  /**
   * How often the heap has been seen to grow.
   */
  int64_t growths;
  /**
   * How often it has been seen to shrink.
   */
  int64_t releases;
  /**
   * The allocations that have found no room.
   */
  int64_t refusals;
} GpurtTensorStatistics;

/**
 * A block, or a run of free addresses.
 */
typedef struct GpurtSpan {
  /**
   * Where it starts.
   */
  size_t address;
  /**
   * Its length.
   */
  size_t size;
  /**
   * The size that was asked for, or 0 unless it is allocated.
   */
  size_t requested;
  /**
   * The stream that holds it. Null is the default stream, or none.
   */
  void *stream;
  /**
   * It is live.
   */
  bool allocated;
  /**
   * It is live, or waits for a recorded stream.
   */
  bool active;
  /**
   * It lies on the pages for small blocks.
   */
  bool small;
  /**
   * It does not continue the span before it, with the same stream and the same kind of pages.
   */
  bool starts_segment;
} GpurtSpan;

/**
 * Addresses that have joined or left the segments of a snapshot.
 */
typedef struct GpurtSegmentChange {
  /**
   * Where they start.
   */
  size_t address;
  /**
   * Their length.
   */
  size_t size;
  /**
   * The stream of their segment.
   */
  void *stream;
  /**
   * They have joined.
   */
  bool gained;
} GpurtSegmentChange;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Allocates `size` bytes on `device`, aligned to 512, for use in the order of `stream`. Returns null
 * on failure, and for a size of 0, which is no failure. A stream that is capturing a graph is
 * refused, and its capture spoiled, unless `gpurt_capture_begin` has announced that capture.
 *
 * # Safety
 *
 * `stream` must be a live stream of the device's primary context, or a default stream's handle.
 */
void *gpurt_alloc(size_t size,
                  int device,
                  void *stream);

/**
 * Frees a block after the work now queued on its own stream, on `stream`, and on those given to
 * `gpurt_record_stream`. Null is ignored, and so is `size`. A pointer that is not a live block
 * harms nothing: it sets the last error and is counted, and the first is printed to standard error.
 *
 * # Safety
 *
 * No other work may use the block.
 */
void gpurt_free(void *pointer, size_t size, int device, void *stream);

/**
 * Says that `stream`, of any device, uses the block at `pointer` too, so that after its free it is not
 * reused until the work queued by then has run. Null is ignored. Unless the stream is attached or a
 * default stream, it may have been destroyed by then, so the block waits for whole devices.
 */
int gpurt_record_stream(void *pointer,
                        int device,
                        void *stream);

/**
 * As `gpurt_record_stream`, and the block waits for `stream` alone.
 *
 * # Safety
 *
 * `stream` must be a stream of some device's primary context, and live until the block is freed.
 */
int gpurt_record_live_stream(void *pointer, int device, void *stream);

/**
 * Promises that `stream` stays alive until `gpurt_detach_stream`. Other streams can then have its
 * freed memory once its own work has run, and need not wait until the whole device has caught up.
 *
 * # Safety
 *
 * `stream` must be a stream of the device's primary context, and live until it is detached.
 */
int gpurt_attach_stream(int device, void *stream);

/**
 * Takes back the promise of `gpurt_attach_stream`, so that the stream can be destroyed.
 *
 * # Safety
 *
 * `stream` must be a live stream of the device's primary context.
 */
int gpurt_detach_stream(int device, void *stream);

/**
 * Returns every wholly free page of the device's heap and regions to the driver. It blocks until the
 * work on them has run.
 */
int gpurt_trim(int device);

/**
 * Fills in `statistics`, whose `size` is `sizeof(GpurtStatistics)` as the caller was compiled.
 * Fields that this library does not know are set to 0.
 *
 * # Safety
 *
 * `statistics` must be null or point to `size` writable bytes.
 */
int gpurt_statistics(int device, struct GpurtStatistics *statistics, size_t size);

/**
 * Writes the heap's blocks to the file `path`, as a pickle that PyTorch's memory viewer opens.
 *
 * # Safety
 *
 * `path` must be null or a terminated string.
 */
int gpurt_save_snapshot(int device, const char *path);

/**
 * The message of this thread's last failure, or null if it has had none since
 * `gpurt_take_last_status`. It stays valid until this thread's next failure or call of that.
 */
const char *gpurt_last_error(void);

/**
 * The status of this thread's last failure, or `GPURT_OK`. The failure is then forgotten.
 */
int gpurt_take_last_status(void);

/**
 * Makes the heap serve a graph capture on `stream`, until `gpurt_capture_end`. Call it just before
 * `cuStreamBeginCapture`. Returns null on failure.
 *
 * On a stream of the capture, `gpurt_alloc` gives memory that belongs to the graph, and no block
 * given to `gpurt_free` is reused outside the capture before `gpurt_capture_release`.
 *
 * # Safety
 *
 * `stream` must be a live stream of the device's primary context, or a default stream's handle. Any
 * other capture under way on the device must have been announced in the same way.
 */
struct GpurtCapture *gpurt_capture_begin(int device, void *stream);

/**
 * Adds a stream that joins the capture, before anything is allocated or freed on it there.
 *
 * # Safety
 *
 * `capture` must be null, or from `gpurt_capture_begin` and not yet released.
 */
int gpurt_capture_add_stream(const struct GpurtCapture *capture, void *stream);

/**
 * Keeps a live block that the graph uses from being reused before `gpurt_capture_release`, even if
 * it is freed after the capture.
 *
 * # Safety
 *
 * As for `gpurt_capture_add_stream`.
 */
int gpurt_capture_keep(const struct GpurtCapture *capture, void *pointer);

/**
 * Says that the capture has ended, whether it gave a graph or not. The memory stays the graph's.
 *
 * # Safety
 *
 * As for `gpurt_capture_add_stream`.
 */
int gpurt_capture_end(const struct GpurtCapture *capture);

/**
 * Gives up the graph's memory, which is reused once all work queued so far has run. Blocks that were
 * allocated in the capture stay valid until they are freed. Null is ignored.
 *
 * # Safety
 *
 * As for `gpurt_capture_add_stream`. Neither `capture` nor its graph may be used again.
 */
void gpurt_capture_release(struct GpurtCapture *capture);

/**
 * Makes the calling thread's `gpurt_alloc` and `gpurt_tensor_alloc` take memory from the region `name`,
 * which is made if it is new. Null goes back to the device's heap. Any thread frees the blocks as usual.
 * While the region is asleep, an allocation from it gives `GPURT_ASLEEP`.
 *
 * # Safety
 *
 * `name` must be null or a terminated string.
 */
int gpurt_region_use(const char *name);

/**
 * Blocks until every device in use is idle, and gives the region's pages back to the driver. Its blocks
 * keep their addresses, and may be freed meanwhile. `contents` is a `GPURT_CONTENTS_` value. It does
 * nothing to a region that is asleep.
 *
 * # Safety
 *
 * `name` must be null or a terminated string. No work on the region's blocks may be queued from this
 * call until `gpurt_region_wake` has succeeded, and no graph may be being captured.
 */
int gpurt_region_sleep(const char *name,
                       int contents);

/**
 * Maps new pages at the region's addresses, and blocks until its contents are back. After a failure, such
 * as `GPURT_OUT_OF_MEMORY`, nothing is lost and the call can be made again.
 *
 * # Safety
 *
 * `name` must be null or a terminated string.
 */
int gpurt_region_wake(const char *name);

/**
 * Puts the region `sleeping` to sleep while `waking` wakes, which takes its memory as that becomes free.
 * After a failure, either may have succeeded.
 *
 * # Safety
 *
 * As for `gpurt_region_sleep` and `gpurt_region_wake`.
 */
int gpurt_region_swap(const char *sleeping,
                      int contents,
                      const char *waking);

/**
 * Fills in `statistics` as `gpurt_statistics` does.
 *
 * # Safety
 *
 * `name` must be null or a terminated string, and `statistics` null or point to `size` writable bytes.
 */
int gpurt_region_statistics(const char *name,
                            struct GpurtRegionStatistics *statistics,
                            size_t size);

/**
 * Maps the tensors that are published under `name`, read-only. Their owner must run as the user `owner`,
 * or for -1 as this process's, and answer within `timeout_ms`. Sets `*shared` to the result, `*count` to its
 * number of tensors, and `*device` to this process's number for the GPU that holds them. They stay valid
 * if the owner ends. A name that nobody has gives `GPURT_NO_SUCH_FILE`.
 *
 * # Safety
 *
 * `name` must be null or a terminated string, and the other pointers null or writable. No process may
 * write the tensors.
 */
int gpurt_shared_attach(const char *name,
                        int64_t owner,
                        uint64_t timeout_ms,
                        struct GpurtShared **shared,
                        size_t *count,
                        int *device);

/**
 * Describes the shared tensor at `index`. `size` is `sizeof(GpurtWeight)` as the caller was compiled. Its
 * `data` can be read on any stream at once, and all pointers are good until `shared` is detached. Only
 * `bytes` is known to lie in the memory: `dtype` and `shape` are the owner's word.
 *
 * # Safety
 *
 * `shared` must be null or attached, and `tensor` must be null or point to `size` writable bytes.
 */
int gpurt_shared_describe(const struct GpurtShared *shared,
                          size_t index,
                          struct GpurtWeight *tensor,
                          size_t size);

/**
 * Blocks until the device is idle, and lets go of the tensors. Null is ignored. After a failure, as during
 * a graph capture, `shared` is still attached.
 *
 * # Safety
 *
 * `shared` must be null or attached, and no later work or graph may use its tensors.
 */
int gpurt_shared_detach(struct GpurtShared *shared);

/**
 * As `gpurt_alloc`, for a block that `gpurt_tensor_free` frees. A `pooled` stream is never waited for
 * unless memory would otherwise run out, and its memory passes to others once its own work has run.
 *
 * # Safety
 *
 * As for `gpurt_alloc`, and a `pooled` stream must never be destroyed.
 */
void *gpurt_tensor_alloc(size_t size,
                         int device,
                         void *stream,
                         bool pooled);

/**
 * Frees a block of `gpurt_tensor_alloc`. Any other pointer gives `GPURT_UNKNOWN_POINTER`, and leaves
 * the last error alone. `current_stream`, unless null, names a pooled stream of the block's device that
 * may still be reading it: no stream but the block's own gets the memory before that work has run.
 *
 * # Safety
 *
 * Only those two streams and the recorded ones may use the block. `current_stream` must not call this
 * library.
 */
int gpurt_tensor_free(void *pointer,
                      void *(*current_stream)(int device));

/**
 * As `gpurt_record_live_stream`, for a block of `gpurt_tensor_alloc`, where `device` is the stream's.
 * Any other pointer gives `GPURT_UNKNOWN_POINTER`, and leaves the last error alone.
 *
 * # Safety
 *
 * `stream` must live until the block is freed, and until any pause at that time has ended.
 */
int gpurt_tensor_record_stream(void *pointer,
                               int device,
                               void *stream);

/**
 * Describes the block that starts at `pointer`.
 */
struct GpurtTensor gpurt_tensor_find(void *pointer);

/**
 * Call this before a graph capture. Until as many calls of `gpurt_tensor_resume`, allocations on every
 * device give `GPURT_PAUSED`, and frees and statistics call no driver function.
 */
void gpurt_tensor_pause(void);

/**
 * Ends one pause. After the last, the frees that need an event are carried out.
 */
int gpurt_tensor_resume(void);

/**
 * As `gpurt_trim`, but it makes no heap for a device that has none, and no pause begins meanwhile.
 */
int gpurt_tensor_empty_cache(int device);

/**
 * Keeps the heap from growing for a tensor once it and the allocator beside it hold `bytes` together.
 * `SIZE_MAX` is no limit.
 */
int gpurt_tensor_set_limit(int device,
                           size_t bytes);

/**
 * Fills in `statistics` as `gpurt_statistics` does, with the sums of the heap's tensors and the last
 * report of `gpurt_tensor_report_beside`. A peak is the peak of the sum.
 *
 * # Safety
 *
 * `statistics` must be null or point to `size` writable bytes.
 */
int gpurt_tensor_statistics(int device,
                            struct GpurtTensorStatistics *statistics,
                            size_t size);

/**
 * Reports the figures of the framework's own allocator. Call it whenever they change.
 *
 * # Safety
 *
 * `statistics` must be null or point to `size` readable bytes.
 */
int gpurt_tensor_report_beside(int device,
                               const struct GpurtTensorStatistics *statistics,
                               size_t size);

/**
 * Starts every peak again from its present value.
 */
int gpurt_tensor_reset_peaks(int device);

/**
 * Sets the heap's sums of rises and falls, and its counts of events, to 0.
 */
int gpurt_tensor_reset_totals(int device);

/**
 * Calls `visit` with `context` and each span of the heap, in address order. No lock is held meanwhile.
 */
int gpurt_tensor_spans(int device,
                       void (*visit)(void *context, const struct GpurtSpan *span),
                       void *context);

/**
 * Calls `visit` with `context` and each change to the segments of `gpurt_tensor_spans` since the last call,
 * the losses first. That takes a walk over the heap. So pass a new block as `block`, or else null: nothing is
 * reported while that block lies in a segment that has been reported for its stream. Make one call at a time.
 */
int gpurt_tensor_segment_changes(int device,
                                 void *block,
                                 void (*visit)(void *context,
                                               const struct GpurtSegmentChange *change),
                                 void *context);

/**
 * Opens a safetensors file, an index or a folder, and checks every header. It does not start CUDA.
 * Sets `*weights` to the result, and `*count` to its number of tensors.
 *
 * # Safety
 *
 * `path` must be null or a terminated string. The others must be null or writable.
 */
int gpurt_weights_open(const char *path, struct GpurtWeights **weights, size_t *count);

/**
 * Describes the tensor at `index`, in the order of the files, with null for its `data`. `size` is
 * `sizeof(GpurtWeight)` as the caller was compiled. The pointers are good until `weights` is closed.
 *
 * # Safety
 *
 * `weights` must be null or open, and `tensor` must be null or point to `size` writable bytes.
 */
int gpurt_weights_describe(const struct GpurtWeights *weights,
                           size_t index,
                           struct GpurtWeight *tensor,
                           size_t size);

/**
 * Fills the `data` of `count` tensors, each `size` bytes after the last, from those of their names.
 * Their `dtype` and `shape` are not read. Memory of `device` is written in the order of `stream`. If all
 * are on the host, those two are ignored and CUDA is not started. The call blocks until the bytes have
 * arrived, and after a failure too no work on them is left queued.
 *
 * # Safety
 *
 * `weights` must be null or open. Each tensor must be as `GpurtWeight` says, and its `data` writable,
 * apart from the others', and in no use that is not ordered before the end of `stream`. `stream` must be
 * a live stream of the device's primary context, or a default stream's handle.
 */
int gpurt_weights_load(const struct GpurtWeights *weights,
                       const struct GpurtWeight *tensors,
                       size_t count,
                       size_t size,
                       int device,
                       void *stream);

/**
 * Saves `count` tensors, each `size` bytes after the last, as the safetensors file `path`. It appears
 * whole or not at all, and is on the disk when the call returns. `metadata` is null, or a JSON object of
 * strings. `device` and `stream` are as for `gpurt_weights_load`.
 *
 * # Safety
 *
 * `path` and `metadata` must be null or terminated strings. Each tensor must be as `GpurtWeight` says,
 * and every write to its `data` ordered before the end of `stream`, which is as for
 * `gpurt_weights_load`.
 */
int gpurt_weights_save(const char *path,
                       const char *metadata,
                       const struct GpurtWeight *tensors,
                       size_t count,
                       size_t size,
                       int device,
                       void *stream);

/**
 * Closes the files. Null is ignored.
 *
 * # Safety
 *
 * `weights` must be null or open, and may not be used again.
 */
void gpurt_weights_close(struct GpurtWeights *weights);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GPURT_H */
