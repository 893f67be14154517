// Finds commands that would race on an NPU, where kernels and DMAs run in queues of their own.
#pragma once

#include "runtime/emulator/command_reader.h"
#include "runtime/emulator/footprint.h"

namespace torch_ethosu::emulator {

// Remembers the memory of each kernel and DMA until a wait, or the length of its queue, proves
// that it has finished. The feature maps of two kernels are not compared: BLOCKDEP orders those.
class HazardChecker {
 public:
  // Starts a run. Regions that share memory are compared as such; without `regions`, none do.
  void reset(const NpuConfig& npu, Indices indices, const Region* regions = nullptr,
             size_t region_count = 0);

  // Both return false after raising Error::kHazard, and the command has then not started.
  bool start(const Command& command, const Operation& op, Fault& fault);
  bool start(const Command& command, const Dma& dma, Fault& fault);
  // Takes note of a KERNEL_WAIT or DMA_WAIT, and ignores any other action.
  void wait(const Command& command);
  // After a hazard: the wait that would remove it, or kStop if none would.
  Action missing_wait() const { return missing_wait_; }

 private:
  enum Queue : uint8_t { kKernels, kDmas };

  struct Unfinished {
    MemoryUse memory;
    Queue queue;
    uint32_t number;  // Its place among all that its queue has started. A chain shares one.
    size_t offset;    // Of its command.
  };

  // Enough for two chains of four kernels and for four DMAs. Beyond that the oldest are forgotten.
  static constexpr int kCapacity = 64;

  bool check(Queue queue, const Footprint& footprint, Fault& fault);
  void remember(Queue queue, size_t offset, const Footprint& footprint);
  void leave_unfinished(Queue queue, uint32_t count);
  bool overlap(const MemoryUse& a, const MemoryUse& b) const;

  Product product_ = Product::kU55;
  Indices indices_ = Indices::kWhole;
  Action missing_wait_ = Action::kStop;
  const Region* regions_ = nullptr;
  size_t region_count_ = 0;
  uint32_t started_[2] = {};
  bool in_chain_ = false;
  int size_ = 0;
  Unfinished unfinished_[kCapacity];
};

}  // namespace torch_ethosu::emulator
