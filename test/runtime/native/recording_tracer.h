// An event tracer that writes down where each delegate event begins and ends.
#pragma once

#include <executorch/runtime/core/event_tracer.h>

#include <string>

namespace executorch::runtime {

struct RecordingTracer final : EventTracer {
  std::string events;  // "(name)" for each.

  EventTracerEntry start_profiling_delegate(const char* name, DelegateDebugIntId) override {
    events.append("(").append(name);
    return {};
  }
  void end_profiling_delegate(EventTracerEntry, const void*, size_t) override { events += ")"; }

  // The delegate calls none of the rest.
  using Id = DelegateDebugIntId;
  using Tensor = aten::Tensor;
  void create_event_block(const char*) override {}
  EventTracerEntry start_profiling(const char*, ChainID, DebugHandle) override { return {}; }
  void end_profiling(EventTracerEntry) override {}
  void log_profiling_delegate(const char*, Id, et_timestamp_t, et_timestamp_t, const void*,
                              size_t) override {}
  void track_allocation(AllocatorID, size_t) override {}
  AllocatorID track_allocator(const char*) override { return 0; }
  void set_delegation_intermediate_output_filter(EventTracerFilterBase*) override {}
  Result<bool> log_evalue(const EValue&, LoggedEValueType) override { return false; }
#define IGNORE_OUTPUT(Type) \
  Result<bool> log_intermediate_output_delegate(const char*, Id, Type) override { return false; }
  IGNORE_OUTPUT(const Tensor&)
  IGNORE_OUTPUT(ArrayRef<Tensor>)
  IGNORE_OUTPUT(const int&)
  IGNORE_OUTPUT(const bool&)
  IGNORE_OUTPUT(const double&)
#undef IGNORE_OUTPUT
};

}  // namespace executorch::runtime
