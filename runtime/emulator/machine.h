// The state that commands act on, and the checks that stand between them and memory.
#pragma once

#include <cstring>

#include "runtime/emulator/buffer.h"
#include "runtime/emulator/emulator.h"
#include "runtime/emulator/fault.h"
#include "runtime/emulator/hazards.h"
#include "runtime/emulator/operation.h"
#include "runtime/emulator/weight_cache.h"

namespace torch_ethosu::emulator {

constexpr int kChainBuffers = 3;

// The memory that outlives a run. Only the cache carries meaning from one to the next.
class Workspace {
 public:
  Workspace(Allocator& allocator, size_t max_cache_bytes)
      : allocator(allocator), weights(allocator, max_cache_bytes) {}

  Allocator& allocator;
  WeightCache weights;
  Buffer operands[2];     // A kernel's widened inputs.
  Buffer kernel_scratch;  // Patches, tap offsets, or a weight stream being decoded.
  Buffer row;             // One row of accumulators.
  Buffer kept;            // All accumulators, from one operation to the next.
  Buffer channel_scales;
  Buffer result;  // Dense, until the operation is done reading: outputs often overwrite inputs.
  Buffer chain[kChainBuffers];
  HazardChecker hazards;
  uint8_t tables[kTableMemoryBytes];
};

enum class Access : uint8_t { kRead, kWrite };

// One run. Every method that returns false or null has raised a fault.
class Machine {
 public:
  struct ChainedTensor {
    Shape shape;
    int element_bytes = 0;
  };

  Machine(Workspace& workspace, Fault& fault, const Region* regions, size_t region_count,
          uint64_t max_work)
      : workspace(workspace),
        fault(fault),
        regions_(regions),
        region_count_(region_count),
        work_left_(max_work) {
    std::memset(workspace.tables, 0, sizeof workspace.tables);
  }

  // The address of a range of at least one byte, if all of it is inside its region.
  uint8_t* resolve(const char* what, const ByteRange& range, Access access);

  // Counts work against Limits::max_work, before it is done.
  bool spend(uint64_t work);

  template <typename T>
  T* reserve(Buffer& buffer, uint64_t count) {
    const uint64_t bytes = count > UINT64_MAX / sizeof(T) ? UINT64_MAX : count * sizeof(T);
    void* memory = buffer.reserve(workspace.allocator, bytes);
    if (memory == nullptr) fault.out_of_memory(bytes);
    return static_cast<T*>(memory);
  }

  uint8_t* table_for_writing(int64_t offset, int64_t length);
  // Fails for a table that this run has not loaded.
  const uint8_t* table_for_reading(int64_t offset, int64_t length);

  Workspace& workspace;
  Fault& fault;
  ChainedTensor chained[kChainBuffers];
  Shape kept_shape;  // Of the accumulators in `workspace.kept`; empty if there are none.
  bool result_flag = false;

 private:
  bool check_table_range(int64_t offset, int64_t length);

  const Region* regions_;
  size_t region_count_;
  uint64_t work_left_;
  uint32_t loaded_table_slots_ = 0;
};

}  // namespace torch_ethosu::emulator
