// The library as a C program sees it, on a real GPU: streams that are destroyed with work queued,
// and blocks that cross streams, with every byte checked.
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpurt.h"

#define CHECK(condition)                                                            \
  if (!(condition)) {                                                               \
    const char* error = gpurt_last_error();                                         \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, error ? error : ""); \
    exit(1);                                                                        \
  }

enum { SIZE = 1 << 20, ROUNDS = 300, BALLAST = 1 << 28 };

static GpurtStatistics statistics(void) {
  GpurtStatistics out;
  CHECK(gpurt_statistics(0, &out, sizeof out) == GPURT_OK);
  return out;
}

int main(void) {
  unsigned char *host, *ballast;
  CHECK(!cudaMallocHost((void**)&host, (size_t)SIZE * ROUNDS));
  CHECK(!cudaMalloc((void**)&ballast, BALLAST));

  // Each round's copy is still queued when its block is freed and its stream destroyed. The next
  // stream often gets the same handle, and must not get the same memory yet.
  for (int round = 0; round < ROUNDS; round++) {
    cudaStream_t stream, reader;
    cudaEvent_t filled;
    CHECK(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(!cudaStreamCreateWithFlags(&reader, cudaStreamNonBlocking));
    CHECK(!cudaEventCreate(&filled));
    if (round % 3 == 0) CHECK(gpurt_attach_stream(0, stream) == GPURT_OK);
    void* block = gpurt_alloc(SIZE, 0, stream);
    CHECK(block && !cudaMemsetAsync(block, round, SIZE, stream));
    cudaStream_t last = round % 2 ? stream : reader;
    CHECK(!cudaEventRecord(filled, stream) && !cudaStreamWaitEvent(last, filled, 0));
    CHECK(gpurt_record_stream(block, 0, last) == GPURT_OK);
    CHECK(!cudaMemsetAsync(ballast, 0, BALLAST, last));
    CHECK(!cudaMemcpyAsync(host + (size_t)round * SIZE, block, SIZE, cudaMemcpyDefault, last));
    gpurt_free(block, SIZE, 0, stream);
    if (round % 3 == 0) CHECK(gpurt_detach_stream(0, stream) == GPURT_OK);
    CHECK(!cudaEventDestroy(filled) && !cudaStreamDestroy(reader) && !cudaStreamDestroy(stream));
  }
  CHECK(!cudaDeviceSynchronize());
  for (size_t at = 0; at < (size_t)SIZE * ROUNDS; at++) CHECK(host[at] == (unsigned char)(at / SIZE));
  CHECK(gpurt_take_last_status() == GPURT_OK);

  // During a capture a free works, and an allocation is refused though a block is ready for it.
  cudaStream_t capturing;
  cudaGraph_t graph;
  CHECK(!cudaStreamCreateWithFlags(&capturing, cudaStreamNonBlocking));
  for (int mode = cudaStreamCaptureModeGlobal; mode <= cudaStreamCaptureModeRelaxed; mode++) {
    void* earlier = gpurt_alloc(SIZE, 0, capturing);
    CHECK(earlier && !cudaStreamBeginCapture(capturing, mode));
    gpurt_free(earlier, SIZE, 0, capturing);
    CHECK(!cudaStreamEndCapture(capturing, &graph) && !cudaGraphDestroy(graph));
    CHECK(gpurt_take_last_status() == GPURT_OK && statistics().live == 0);
    CHECK(!cudaStreamBeginCapture(capturing, mode));
    for (int again = 0; again < 2; again++) {
      CHECK(!gpurt_alloc(SIZE, 0, capturing) && strstr(gpurt_last_error(), "graph capture"));
      CHECK(gpurt_take_last_status() == GPURT_INVALID_ARGUMENT);
    }
    CHECK(cudaStreamEndCapture(capturing, &graph) == cudaErrorStreamCaptureInvalidated);
  }

  // A graph replays on a region's block after a sleep, which has waited for the block's last write.
  cudaGraphExec_t replay;
  GpurtRegionStatistics asleep;
  (void)cudaGetLastError();
  CHECK(gpurt_region_use("weights") == GPURT_OK);
  void* weights = gpurt_alloc(SIZE, 0, capturing);
  CHECK(weights && !cudaStreamBeginCapture(capturing, cudaStreamCaptureModeGlobal));
  CHECK(!cudaMemcpyAsync(host, weights, SIZE, cudaMemcpyDefault, capturing));
  CHECK(!cudaStreamEndCapture(capturing, &graph) && !cudaGraphInstantiate(&replay, graph, 0));
  CHECK(!cudaMemsetAsync(ballast, 0, BALLAST, capturing) && !cudaMemsetAsync(weights, 9, SIZE, capturing));
  CHECK(gpurt_region_sleep("weights", GPURT_CONTENTS_KEEP) == GPURT_OK);
  CHECK(gpurt_region_statistics("weights", &asleep, sizeof asleep) == GPURT_OK);
  CHECK(asleep.held == 0 && asleep.host == SIZE);
  CHECK(!gpurt_alloc(SIZE, 0, capturing) && gpurt_take_last_status() == GPURT_ASLEEP);
  CHECK(gpurt_region_use(NULL) == GPURT_OK && gpurt_region_wake("weights") == GPURT_OK);
  CHECK(!cudaGraphLaunch(replay, capturing) && !cudaStreamSynchronize(capturing));
  for (size_t at = 0; at < SIZE; at++) CHECK(host[at] == 9);
  gpurt_free(weights, SIZE, 0, capturing);
  CHECK(gpurt_take_last_status() == GPURT_OK);

  // An announced capture has a temporary and frees its input, and no other block meets either.
  for (int mode = cudaStreamCaptureModeGlobal; mode <= cudaStreamCaptureModeRelaxed; mode++) {
    cudaGraphExec_t executable;
    void* input = gpurt_alloc(SIZE, 0, capturing);
    CHECK(input && !cudaMemsetAsync(input, 40 + mode, SIZE, capturing));
    GpurtCapture* memory = gpurt_capture_begin(0, capturing);
    CHECK(memory && !cudaStreamBeginCapture(capturing, mode));
    void* temporary = gpurt_alloc(SIZE, 0, capturing);
    CHECK(temporary && !cudaMemcpyAsync(temporary, input, SIZE, cudaMemcpyDefault, capturing));
    CHECK(!cudaMemcpyAsync(host, temporary, SIZE, cudaMemcpyDefault, capturing));
    gpurt_free(temporary, SIZE, 0, capturing);
    gpurt_free(input, SIZE, 0, capturing);
    CHECK(!cudaStreamEndCapture(capturing, &graph) && gpurt_capture_end(memory) == GPURT_OK);
    void* other = gpurt_alloc(SIZE, 0, capturing);
    CHECK(other && other != temporary && !cudaMemsetAsync(other, 0, SIZE, capturing));
    CHECK(!cudaGraphInstantiateWithFlags(&executable, graph, 0) && !cudaGraphLaunch(executable, capturing));
    gpurt_capture_release(memory);
    gpurt_free(other, SIZE, 0, capturing);
    CHECK(!cudaStreamSynchronize(capturing) && host[0] == 40 + mode && host[SIZE - 1] == 40 + mode);
    CHECK(!cudaGraphExecDestroy(executable) && !cudaGraphDestroy(graph) && statistics().live == 0);
  }

  CHECK(!gpurt_alloc((size_t)1 << 42, 0, NULL) && strstr(gpurt_last_error(), "4.00 TiB requested"));
  CHECK(gpurt_take_last_status() == GPURT_OUT_OF_MEMORY);
  gpurt_free(ballast, BALLAST, 0, NULL);
  CHECK(gpurt_take_last_status() == GPURT_UNKNOWN_POINTER && statistics().bad_frees == 1);
  CHECK(gpurt_trim(0) == GPURT_OK && statistics().held == 0);
  return 0;
}
