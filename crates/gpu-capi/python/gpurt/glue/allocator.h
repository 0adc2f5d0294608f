// PyTorch's CUDA allocator, with ordinary tensors on the heap.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include "caches.h"

namespace gpurt {

class Allocator final : public Caches {
 public:
  // Never destroyed: tensors are freed during exit, in an order that nobody controls.
  static inline Allocator* instance = nullptr;

  using Caches::Caches;
  using CUDAAllocator::recordStream;

  DataPtr allocate(size_t size) override {
    if (is_uncached()) return native_->allocate(size);
    const auto stream = c10::cuda::getCurrentCUDAStream();
    void* pointer = allocate_on(size, stream.device_index(), stream, is_pooled(stream));
    return {pointer, pointer, &release, stream.device()};
  }

  void* raw_alloc(size_t size) override {
    if (is_uncached()) return native_->raw_alloc(size);
    return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    if (is_uncached()) return native_->raw_alloc_with_stream(size, stream);
    const auto current = c10::cuda::getCurrentCUDAStream();
    const bool pooled = stream == current.stream() && is_pooled(current);
    return allocate_on(size, current.device_index(), stream, pooled);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void raw_delete(void* pointer) override {
    if (!pointer) return;
    const bool profiling = c10::memoryProfilingEnabled();
    const auto* tracer = c10::impl::GPUTrace::get_trace();
    const bool watched = profiling || tracer || history_.is_watching();
    const auto block = watched ? gpurt_tensor_find(pointer) : GpurtTensor{};
    if (block.size && tracer)
      (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, (uintptr_t)pointer);
    if (block.size && history_.is_watching()) history_.note_free(pointer, block);

    const int status = gpurt_tensor_free(pointer, &current_pooled_stream);
    if (status == GPURT_UNKNOWN_POINTER) {
      native_->raw_delete(pointer);
      report_native_devices();
    } else if (status != GPURT_OK) {
      // A destructor is calling, and must not throw.
      TORCH_WARN_ONCE("gpurt could not free a tensor's memory: ", Failure().message);
    } else if (profiling) {
      tell_profiler(pointer, -(int64_t)block.size, block.device);
    }
  }

  void recordStream(const DataPtr& data, CUDAStream stream) override {
    // Memory with another deleter is someone else's, such as another process's.
    if (!data.get() || data.get_deleter() != &release) return;
    if (gpurt_tensor_record_stream(data.get(), stream.device_index(), stream.stream()) == GPURT_OK)
      return;
    // PyTorch's allocator looks for its own deleter likewise. With no context, that is never
    // called.
    native_->recordStream(DataPtr(data.get(), nullptr, native_->raw_deleter(), data.device()),
                          stream);
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const auto block = gpurt_tensor_find(pointer);
    if (!block.size) return native_->getBaseAllocation(pointer, size);
    if (size) *size = block.size;
    return pointer;
  }

  // The heaps of two devices are opened to each other once both exist.
  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native_->enablePeerAccess(user, owner);
    GpurtStatistics unused;
    for (const int device : {user, owner}) check(gpurt_statistics(device, &unused, sizeof unused));
  }

  // Without peer access, only the second form copies between mapped pages.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t count,
                          cudaStream_t stream, bool has_peer_access) override {
    return has_peer_access || to_device == from_device
               ? cudaMemcpyAsync(to, from, count, cudaMemcpyDeviceToDevice, stream)
               : cudaMemcpyPeerAsync(to, to_device, from, from_device, count, stream);
  }

  ShareableHandle shareIpcHandle(void* pointer) override {
    TORCH_CHECK(!gpurt_tensor_find(pointer).size,
                "gpurt shares only a storage that owns its memory: clone this tensor first");
    return native_->shareIpcHandle(pointer);
  }

  // The heap's pages cannot be exported. So a storage moves before it is shared, as a CPU storage
  // does.
  void move_for_sharing(c10::StorageImpl& storage) {
    const auto& data = storage.mutable_data_ptr();
    const auto block = gpurt_tensor_find(data.get());
    if (!block.size || data.get_deleter() != &release) return;
    if (has_ever_opened_pool()) {
      TORCH_WARN_ONCE(
          "gpurt moves a tensor when it is first sent to another process. A CUDA graph "
          "that already uses this one must be captured again.");
    }
    const c10::cuda::CUDAGuard guard(block.device);
    void* pointer = allocate_natively(block.requested, block.device, (cudaStream_t)block.stream);
    DataPtr moved(pointer, pointer, &release, data.device());
    // Any stream may be writing to it, and any may read it next.
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    C10_CUDA_CHECK(cudaMemcpy(pointer, data.get(), block.requested, cudaMemcpyDeviceToDevice));
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    storage.set_data_ptr_noswap(std::move(moved));
  }

 private:
  static void release(void* pointer) { instance->raw_delete(pointer); }

  // The default stream stands in for an external one, and for that of a thread which is ending.
  static void* current_pooled_stream(int device) noexcept {
    static thread_local bool ending = false;
    if (ending) return nullptr;
    try {
      const auto stream = c10::cuda::getCurrentCUDAStream(device);
      // It is made after PyTorch's record of this thread's streams, and so is destroyed before
      // that.
      static thread_local const auto at_exit = c10::make_scope_exit([] { ending = true; });
      return is_pooled(stream) ? stream.stream() : nullptr;
    } catch (const c10::Error&) {
      return nullptr;
    }
  }

  // The user has asked for one cudaMalloc a tensor, to find a fault with a sanitizer.
  bool is_uncached() const {
    static const bool forced = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    return forced || !isEnabled();
  }

  void* allocate_on(size_t size, DeviceIndex device, cudaStream_t stream, bool pooled) {
    if (size == 0) return nullptr;
    // Another library may be capturing a stream of its own.
    if (has_open_pool() || (!pooled && is_capturing(stream))) {
      return allocate_natively(size, device, stream);
    }
    void* pointer = gpurt_tensor_alloc(size, device, stream, pooled);
    if (!pointer) {
      pointer = allocate_after_refusal(size, device, stream, pooled);
      if (!gpurt_tensor_find(pointer).size) return pointer;
    }
    if (history_.is_watching()) history_.note_allocation(pointer);
    if (c10::memoryProfilingEnabled())
      tell_profiler(pointer, gpurt_tensor_find(pointer).size, device);
    if (const auto* tracer = c10::impl::GPUTrace::get_trace()) {
      (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, (uintptr_t)pointer);
    }
    return pointer;
  }
};

}  // namespace gpurt
