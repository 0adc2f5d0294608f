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

  CHECK(!gpurt_alloc((size_t)1 << 42, 0, NULL) && strstr(gpurt_last_error(), "4.00 TiB requested"));
  CHECK(gpurt_take_last_status() == GPURT_OUT_OF_MEMORY);
  gpurt_free(ballast, BALLAST, 0, NULL);
  CHECK(gpurt_take_last_status() == GPURT_UNKNOWN_POINTER && statistics().bad_frees == 1);
  CHECK(gpurt_trim(0) == GPURT_OK && statistics().held == 0);
  return 0;
}
