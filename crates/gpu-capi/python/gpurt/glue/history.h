// One history of the heap's blocks and PyTorch's own, with the call stacks of the live ones.
#pragma once

#include <c10/util/ApproximateClock.h>

#include <deque>
#include <map>
#include <unordered_map>

#include "common.h"

namespace gpurt {

class History {
 public:
  // What torch.compile is compiling on this thread, innermost last.
  static inline thread_local std::vector<std::string> compile_contexts;

  History(CUDAAllocator* native, const std::atomic<int>& devices)
      : native_(native), devices_(devices) {}

  // While this is false, nothing else here need be called for an allocation or a free.
  bool is_watching() const { return watching_.load(std::memory_order_relaxed); }

  void configure(bool enabled, CreateContextFn recorder, size_t most, RecordContext when,
                 bool clear, const std::vector<std::string>& skipped) {
    if (enabled && native_->initialized()) {
      std::call_once(listening_, [this] {
        native_->attachAllocatorTraceTracker([this](const TraceEntry& entry) {
          Lock lock(mutex_);
          keep(entry);
        });
      });
    }
    Lock lock(mutex_);
    // What changed while nothing was recorded is no part of the history.
    for (int device = 0; enabled && device < devices_; device++) keep_segments(device);
    enabled_ = enabled;
    most_ = std::max<size_t>(most, 1);
    recorder_ = recorder;
    when_ = enabled ? when : RecordContext::NEVER;
    skipped_.clear();
#ifdef HAS_skip_actions
    for (const auto& name : skipped) {
      skipped_.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
#else
    (void)skipped;
#endif
    if (!enabled || clear) traces_.clear();
    update_watching();
  }

  void add_tracker(AllocatorTraceTracker tracker) {
    Lock lock(mutex_);
    trackers_.push_back(std::move(tracker));
    update_watching();
  }

  void note_allocation(void* pointer) {
    const auto block = gpurt_tensor_find(pointer);
    const auto context = gather(RecordContext::STATE);
    Lock lock(mutex_);
    if (context) contexts_[pointer] = context;
    if (enabled_) keep_segments(block.device, pointer, context);
    publish(entry(TraceEntry::ALLOC, (size_t)pointer, block, context));
  }

  // Call it before the free, since another thread may be given the address at once.
  void note_free(void* pointer, const GpurtTensor& block) {
    auto context = gather(RecordContext::ALL);
    Lock lock(mutex_);
    if (auto node = contexts_.extract(pointer); node && !context) context = node.mapped();
    publish(entry(TraceEntry::FREE_REQUESTED, (size_t)pointer, block, context));
    publish(entry(TraceEntry::FREE_COMPLETED, (size_t)pointer, block, context));
    update_watching();
  }

  void note_release(DeviceIndex device) {
    const auto context = gather(RecordContext::ALL);
    Lock lock(mutex_);
    if (enabled_) keep_segments(device, nullptr, context);
  }

  void note_out_of_memory(DeviceIndex device, size_t size, cudaStream_t stream, size_t free) {
    const auto context = gather(RecordContext::STATE);
    Lock lock(mutex_);
    publish(entry(TraceEntry::OOM, free, {size, size, stream, device}, context));
  }

#ifdef HAS_annotateMemory
  void note_annotation(const void* pointer, const GpurtTensor& block, const std::string& text) {
    auto annotation =
        entry(TraceEntry::ANNOTATE, (size_t)pointer, block, gather(RecordContext::ALLOC));
    annotation.user_metadata_ = text;
    Lock lock(mutex_);
    publish(annotation);
  }
#endif

  Context context_of(const void* pointer) {
    Lock lock(mutex_);
    const auto found = contexts_.find(pointer);
    return found == contexts_.end() ? nullptr : found->second;
  }

  // A device's entries, oldest first, with their times in microseconds.
  std::vector<TraceEntry> trace(DeviceIndex device) {
    const auto to_nanoseconds = clock_.makeConverter();
    Lock lock(mutex_);
    if (enabled_) keep_segments(device);
    std::vector<TraceEntry> entries(traces_[device].begin(), traces_[device].end());
    for (auto& each : entries) each.time_.t_ = to_nanoseconds(each.time_.approx_t_) / 1000;
    return entries;
  }

 private:
  // The recorder takes Python's lock, so the mutex must not be held.
  Context gather(RecordContext level) {
    const auto recorder = recorder_.load();
    return recorder && when_.load() >= level ? recorder() : nullptr;
  }

  TraceEntry entry(TraceEntry::Action action, size_t address, const GpurtTensor& block,
                   const Context& context) {
    return TraceEntry(
        action, block.device, address, block.requested, (cudaStream_t)block.stream, kDefaultPool,
        c10::getApproximateTime(), when_.load() >= RecordContext::ALLOC ? context : nullptr,
        compile_contexts.empty() ? "N/A" : compile_contexts.back(), native_->getUserMetadata());
  }

  void publish(const TraceEntry& entry) {
    for (const auto& tracker : trackers_) tracker(entry);
    keep(entry);
  }

  void keep(const TraceEntry& entry) {
    if (!enabled_ || std::count(skipped_.begin(), skipped_.end(), entry.action_)) return;
    auto& trace = traces_[entry.device_];
    trace.push_back(entry);
    while (trace.size() > most_) trace.pop_front();
  }

  // Trackers are not told, since they would register the memory with NCCL.
  void keep_segments(DeviceIndex device, void* block = nullptr, const Context& context = nullptr) {
    std::vector<GpurtSegmentChange> changes;
    // After a failure, the next call reports these changes too.
    if (gpurt_tensor_segment_changes(device, block, collect<GpurtSegmentChange>, &changes)) {
      gpurt_take_last_status();
    }
    for (const auto& change : changes) {
      keep(entry(change.gained ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP,
                 change.address, {change.size, change.size, change.stream, device}, context));
    }
  }

  void update_watching() { watching_ = enabled_ || !trackers_.empty() || !contexts_.empty(); }

  CUDAAllocator* const native_;
  const std::atomic<int>& devices_;
  std::atomic<bool> watching_{false};
  std::atomic<CreateContextFn> recorder_{nullptr};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::once_flag listening_;
  c10::ApproximateClockToUnixTimeConverter clock_;

  // For the fields below. PyTorch's allocator holds its own lock when it takes this one.
  std::mutex mutex_;
  bool enabled_ = false;
  size_t most_ = 1;
  std::vector<TraceEntry::Action> skipped_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::map<DeviceIndex, std::deque<TraceEntry>> traces_;
  std::unordered_map<const void*, Context> contexts_;
};

}  // namespace gpurt
