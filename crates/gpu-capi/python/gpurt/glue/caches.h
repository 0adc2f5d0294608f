// Two caches in one device's memory: the memory fraction, and what happens when either runs out.
#pragma once

#include "pools.h"

namespace gpurt {

class Caches : public Pools {
 public:
  using Pools::Pools;

  void init(int device_count) override {
    native_->init(device_count);
    for (int device = device_count_.exchange(device_count); device < device_count; device++) {
      // PYTORCH_ALLOC_CONF may have set one.
      const double fraction = native_->getMemoryFraction(device);
      if (fraction < 1) setMemoryFraction(fraction, device);
    }
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native_->setMemoryFraction(fraction, device);
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    const Limit limit{fraction, properties.totalGlobalMem};
    check(gpurt_tensor_set_limit(device, fraction < 1 ? limit.bytes() : SIZE_MAX));
    Lock lock(mutex_);
    limits_[device] = limit;
  }

  double getMemoryFraction(DeviceIndex device) override {
    const auto limit = limit_of(device);
    return limit ? limit->fraction : native_->getMemoryFraction(device);
  }

  void emptyCache(MempoolId_t pool) override {
    native_->emptyCache(pool);
    const auto stream = has_open_pool() ? c10::cuda::getCurrentCUDAStream().stream() : nullptr;
    for (int device = 0; device < device_count_; device++) {
      report_native(device);
      if (pool == kDefaultPool) release_heap(device, stream);
    }
  }

  // The heap can join its free pages, so all of them count as one block.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    if (has_open_pool()) return native_->cacheInfo(device, largest);
    const auto stats = getDeviceStats(device);
    const size_t active = stats.active_bytes[0].current;
    size_t room = getMemoryInfo(device).first + stats.reserved_bytes[0].current;
    if (const auto limit = limit_of(device)) room = std::min(room, limit->bytes());
    const auto native = native_->getDeviceStats(device);
    const size_t native_cache = native.reserved_bytes[0].current - native.active_bytes[0].current;
    *largest = std::max(*largest, room - std::min(room, active + native_cache));
  }

 protected:
  // Allocates from PyTorch's allocator. If that runs out, it is given the heap's free memory.
  void* allocate_natively(size_t size, DeviceIndex device, cudaStream_t stream) {
    for (bool may_retry = true;; may_retry = false) {
      try {
        return try_native(size, device, stream);
      } catch (const c10::OutOfMemoryError&) {
        if (!may_retry || !release_heap(device, stream)) {
          const auto [free, total] = getMemoryInfo(device);
          tell_observers(device, size, allowed(device, total), free);
          throw;
        }
      }
    }
  }

  // Goes on after the heap has refused a request: gives both caches back to the driver, and tries
  // again.
  void* allocate_after_refusal(size_t size, DeviceIndex device, cudaStream_t stream, bool pooled) {
    Failure failure;
    if (failure.status == GPURT_PAUSED) return allocate_natively(size, device, stream);
    if (size > kMostBytes) throw_out_of_memory(size, device, stream, "No device has so much.");
    TORCH_CHECK(failure.status == GPURT_OUT_OF_MEMORY, failure.message);

    // These free the tensors that other processes have finished with.
    for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    if (native_->getDeviceStats(device).reserved_bytes[0].current > 0) native_->emptyCache();
    report_native(device);
    release_heap(device, stream);
    if (void* pointer = gpurt_tensor_alloc(size, device, stream, pooled)) return pointer;
    failure = Failure();
    if (failure.status == GPURT_PAUSED || has_spare_pool()) {
      return allocate_natively(size, device, stream);
    }
    TORCH_CHECK(failure.status == GPURT_OUT_OF_MEMORY, failure.message);
    throw_out_of_memory(size, device, stream, "gpurt is " + failure.message + ".");
  }

  // Brings the library's figures up to date after a free by PyTorch's allocator, which names no
  // device.
  void report_native_devices() {
    for (int device = 0; device < device_count_; device++) report_native(device);
  }

 private:
  // PyTorch calls a larger request a lack of memory rather than a wrong size.
  static constexpr size_t kMostBytes = size_t{1} << 60;

  struct Limit {
    double fraction;
    size_t total;
    size_t bytes() const { return fraction * total; }
  };

  // Gives the heap's free memory to the driver, unless that could spoil a capture. Says whether it
  // did.
  bool release_heap(DeviceIndex device, cudaStream_t stream) {
    if (may_be_capturing(stream) || (stream && is_capturing(stream))) return false;
    check(gpurt_tensor_empty_cache(device));
    if (history_.is_watching()) history_.note_release(device);
    return true;
  }

  std::optional<Limit> limit_of(DeviceIndex device) {
    Lock lock(mutex_);
    const auto found = limits_.find(device);
    const bool limited = found != limits_.end() && found->second.fraction < 1;
    return limited ? std::optional(found->second) : std::nullopt;
  }

  size_t allowed(DeviceIndex device, size_t total) {
    const auto limit = limit_of(device);
    return limit ? limit->bytes() : total;
  }

  void* try_native(size_t size, DeviceIndex device, cudaStream_t stream) {
    if (const auto limit = limit_of(device)) {
      const int64_t native = report_native(device).reserved_bytes[0].current;
      const double heap = statistics(device).reserved_bytes[0].current - native;
      native_->setMemoryFraction(std::clamp(limit->fraction - heap / limit->total, 0.0, 1.0),
                                 device);
    }
    void* pointer = native_->raw_alloc_with_stream(size, stream);
    report_native(device);
    return pointer;
  }

  // Trainer, accelerate and Lightning know this error by the first words of its message.
  [[noreturn]] void throw_out_of_memory(size_t size, DeviceIndex device, cudaStream_t stream,
                                        const std::string& why) {
    const auto [free, total] = getMemoryInfo(device);
    const auto figures = statistics(device);
    history_.note_out_of_memory(device, size, stream, free);
    c10::reportOutOfMemoryToProfiler(size, figures.allocated_bytes[0].current,
                                     figures.reserved_bytes[0].current, {c10::kCUDA, device});
    tell_observers(device, size, allowed(device, total), free);
    using c10::CachingAllocator::format_size;
    const auto amount = size > kMostBytes ? "more than 1EB memory" : format_size(size);
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", amount, ". GPU ", int{device},
                             " has a total capacity of ", format_size(total), " of which ",
                             format_size(free), " is free. ", why));
  }

  std::mutex mutex_;
  std::map<DeviceIndex, Limit> limits_;
};

}  // namespace gpurt
