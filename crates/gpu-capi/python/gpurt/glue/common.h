// The names that all of the glue uses. _glue.py defines HAS_name for each name that only some
// versions of PyTorch's allocator interface have.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include <mutex>
#include <vector>

#include "gpurt.h"

namespace gpurt {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using Context = std::shared_ptr<c10::GatheredContext>;
using Lock = std::lock_guard<std::mutex>;

// The pool of every block outside a graph's pool or a MemPool.
inline const MempoolId_t kDefaultPool{0, 0};

// This thread's last failure in the library, which is then forgotten.
struct Failure {
  std::string message = gpurt_last_error() ? gpurt_last_error() : "gpurt gave no reason";
  int status = gpurt_take_last_status();
};

inline void check(int status) { TORCH_CHECK(status == GPURT_OK, Failure().message); }

// A visitor for the library's listings, whose context is a vector.
template <class Item>
void collect(void* list, const Item* item) {
  static_cast<std::vector<Item>*>(list)->push_back(*item);
}

// PyTorch never destroys the default stream, whose id is 0, or those of its pool, whose ids are
// odd. An external stream's id is its address.
inline bool is_pooled(CUDAStream stream) { return stream.id() == 0 || stream.id() % 2 != 0; }

inline bool is_capturing(cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) {
    return status != cudaStreamCaptureStatusNone;
  }
  // The default stream gives an error while a stream that it waits for is capturing.
  (void)cudaGetLastError();
  return true;
}

}  // namespace gpurt
