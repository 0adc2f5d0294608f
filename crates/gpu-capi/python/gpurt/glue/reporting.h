// Statistics, snapshots and history, for the heap and PyTorch's own allocator together.
#pragma once

#include "forwarding.h"
#include "history.h"

namespace gpurt {

class Reporting : public Forwarding {
 public:
  explicit Reporting(CUDAAllocator* native) : Forwarding(native), history_(native, device_count_) {}

  DeviceStats getDeviceStats(DeviceIndex device) override {
    auto stats = report_native(device);
    auto total = statistics(device);
    each_pair(stats, total, [](auto& to, const GpurtCounter& from) {
      to = {from.current, from.peak, from.allocated, from.freed};
    });
    stats.num_device_alloc += total.growths;
    stats.num_device_free += total.releases;
    // A request that one allocator refuses may yet be served, so PyTorch's own count is too high.
    stats.num_alloc_retries += total.refusals;
    Lock lock(mutex_);
    stats.num_ooms = failures_[device];
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    native_->resetAccumulatedStats(device);
    check(gpurt_tensor_reset_totals(device));
    Lock lock(mutex_);
    failures_[device] = 0;
  }

  void resetPeakStats(DeviceIndex device) override {
    native_->resetPeakStats(device);
    report_native(device);
    check(gpurt_tensor_reset_peaks(device));
  }

#ifdef HAS_include_traces
  SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    return with_heap([&] { return native_->snapshot(pool, include_traces); }, pool, include_traces);
  }
#else
  SnapshotInfo snapshot(MempoolId_t pool) override {
    return with_heap([&] { return native_->snapshot(pool); }, pool, true);
  }
#endif

#ifdef HAS_skip_actions
  void recordHistory(bool enabled, CreateContextFn recorder, size_t most, RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    native_->recordHistory(enabled, recorder, most, when, clear, skipped);
    history_.configure(enabled, recorder, most, when, clear, skipped);
  }
#else
  void recordHistory(bool enabled, CreateContextFn recorder, size_t most, RecordContext when,
                     bool clear) override {
    native_->recordHistory(enabled, recorder, most, when, clear);
    history_.configure(enabled, recorder, most, when, clear, {});
  }
#endif

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    native_->attachAllocatorTraceTracker(tracker);
    history_.add_tracker(std::move(tracker));
  }

  // PyTorch's allocator is not given them, since its failure need not be the last word.
  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    Lock lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void pushCompileContext(std::string& context) override {
    native_->pushCompileContext(context);
    History::compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    native_->popCompileContext();
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

#ifdef HAS_getContextForPointer
  Context getContextForPointer(const void* pointer) override {
    const auto context = history_.context_of(pointer);
    return context ? context : native_->getContextForPointer(pointer);
  }
#endif

#ifdef HAS_annotateMemory
  void annotateMemory(const void* pointer, const std::string& text) override {
    const auto block = gpurt_tensor_find(const_cast<void*>(pointer));
    block.size ? history_.note_annotation(pointer, block, text)
               : native_->annotateMemory(pointer, text);
  }
#endif

 protected:
  static GpurtTensorStatistics statistics(DeviceIndex device) {
    GpurtTensorStatistics figures{};
    check(gpurt_tensor_statistics(device, &figures, sizeof figures));
    return figures;
  }

  // Tells the library what PyTorch's allocator has now, so that each peak is that of the sum.
  DeviceStats report_native(DeviceIndex device) {
    auto stats = native_->getDeviceStats(device);
    GpurtTensorStatistics beside{};
    each_pair(stats, beside, [](const auto& from, GpurtCounter& to) {
      to = {from.current, from.peak, from.allocated, from.freed};
    });
    check(gpurt_tensor_report_beside(device, &beside, sizeof beside));
    return stats;
  }

  // `change` is negative for a free.
  static void tell_profiler(void* pointer, int64_t change, DeviceIndex device) {
    const auto figures = statistics(device);
    c10::reportMemoryUsageToProfiler(pointer, change, figures.allocated_bytes[0].current,
                                     figures.reserved_bytes[0].current, {c10::kCUDA, device});
  }

  // Counts a failure for good, and calls the observers, which may take a snapshot.
  void tell_observers(DeviceIndex device, size_t size, size_t total, size_t free) {
    std::unique_lock lock(mutex_);
    failures_[device]++;
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) observer(device, size, total, free);
  }

  std::atomic<int> device_count_{0};
  History history_;

 private:
  template <class Visit>
  static void each_pair(DeviceStats& theirs, GpurtTensorStatistics& ours, Visit visit) {
    for (size_t kind = 0; kind < 3; kind++) {
      visit(theirs.allocation[kind], ours.allocation[kind]);
      visit(theirs.active[kind], ours.active[kind]);
      visit(theirs.allocated_bytes[kind], ours.allocated_bytes[kind]);
      visit(theirs.active_bytes[kind], ours.active_bytes[kind]);
      visit(theirs.requested_bytes[kind], ours.requested_bytes[kind]);
      visit(theirs.reserved_bytes[kind], ours.reserved_bytes[kind]);
    }
  }

  template <class Take>
  SnapshotInfo with_heap(Take native_snapshot, MempoolId_t pool, bool include_traces) {
    // These come first, as in PyTorch: a snapshot's own entry shows only in later ones.
    std::vector<std::vector<TraceEntry>> traces;
    for (int device = 0; include_traces && device < device_count_; device++) {
      traces.push_back(history_.trace(device));
    }
    SnapshotInfo info = native_snapshot();
    if (include_traces) info.device_traces = std::move(traces);
    for (int device = 0; pool == kDefaultPool && device < device_count_; device++) {
      std::vector<GpurtSpan> spans;
      check(gpurt_tensor_spans(device, collect<GpurtSpan>, &spans));
      for (const auto& span : spans) add_span(info.segments, device, span);
    }
    std::sort(info.segments.begin(), info.segments.end(), [](const auto& left, const auto& right) {
      return std::pair(left.device, left.address) < std::pair(right.device, right.address);
    });
    return info;
  }

  void add_span(std::vector<SegmentInfo>& segments, DeviceIndex device, const GpurtSpan& span) {
    if (span.starts_segment) {
      auto& segment = segments.emplace_back();
      segment.device = device;
      segment.address = span.address;
      segment.stream = (cudaStream_t)span.stream;
      segment.is_large = !span.small;
      segment.is_expandable = true;
    }
    auto& segment = segments.back();
    segment.total_size += span.size;
    segment.requested_size += span.requested;
    segment.allocated_size += span.allocated ? span.size : 0;
    segment.active_size += span.active ? span.size : 0;
    auto& block = segment.blocks.emplace_back();
    block.size = span.size;
    block.requested_size = span.requested;
    block.allocated = span.allocated;
    block.active = span.active;
    block.context_when_allocated = history_.context_of((void*)span.address);
  }

  std::mutex mutex_;
  std::vector<OutOfMemoryObserver> observers_;
  std::map<DeviceIndex, int64_t> failures_;
};

}  // namespace gpurt
