#include "runtime/emulator/hazards.h"

#include <algorithm>

namespace torch_ethosu::emulator {
namespace {

// How many of each can be unfinished at once: the figures by which Vela places its waits.
constexpr uint32_t kKernelQueueLength = 2;

uint32_t dma_queue_length(Product product) {
  return product == Product::kU55 ? 1 : product == Product::kU65 ? 2 : 4;
}

}  // namespace

void HazardChecker::reset(const NpuConfig& npu, Indices indices, const Region* regions,
                          size_t region_count) {
  product_ = npu.product;
  indices_ = indices;
  regions_ = regions;
  region_count_ = std::min(region_count, kMaxRegions);
  in_chain_ = false;
  size_ = 0;
}

bool HazardChecker::overlap(const MemoryUse& a, const MemoryUse& b) const {
  if (a.region == b.region) return intersect(a.bytes, b.bytes);
  if (static_cast<size_t>(std::max(a.region, b.region)) >= region_count_) return false;
  const Region &of_a = regions_[a.region], &of_b = regions_[b.region];
  const auto a_at = reinterpret_cast<uintptr_t>(of_a.data);
  const auto b_at = reinterpret_cast<uintptr_t>(of_b.data);
  if (a_at + of_a.size <= b_at || b_at + of_b.size <= a_at) return false;
  StridedBytes moved = b.bytes;
  moved.start += static_cast<intptr_t>(b_at - a_at);
  return intersect(a.bytes, moved);
}

void HazardChecker::leave_unfinished(Queue queue, uint32_t count) {
  const auto finished = [&](const Unfinished& each) {
    return each.queue == queue && started_[queue] - each.number >= count;
  };
  size_ = std::remove_if(unfinished_, unfinished_ + size_, finished) - unfinished_;
}

void HazardChecker::wait(const Command& command) {
  const bool is_u85 = product_ == Product::kU85;
  if (command.action() == Action::kKernelWait) {
    leave_unfinished(kKernels, bits(command.parameter, is_u85 ? 0 : 1, 0));
  } else if (command.action() == Action::kDmaWait) {
    leave_unfinished(kDmas, bits(command.parameter, is_u85 ? 1 : 0, 0));
  }
}

bool HazardChecker::check(Queue queue, const Footprint& footprint, Fault& fault) {
  for (const MemoryUse& now : footprint) {
    for (int i = 0; i < size_; ++i) {
      const Unfinished& earlier = unfinished_[i];
      const bool written = earlier.memory.use == Use::kWrite;
      const bool may_race = queue == kKernels && earlier.queue == kKernels
                                ? written && now.use == Use::kReadParameters
                                : written || now.use == Use::kWrite;
      if (!may_race || !overlap(now, earlier.memory)) continue;
      const bool of_kernel = earlier.queue == kKernels;
      missing_wait_ = of_kernel ? Action::kKernelWait : Action::kDmaWait;
      return fault.raise(Error::kHazard, "%s %s what the %s at byte %ld may still be %s: no %s",
                         now.what, now.use == Use::kWrite ? "overwrites" : "reads",
                         of_kernel ? "kernel" : "DMA", printable(earlier.offset),
                         written ? "writing" : "reading",
                         of_kernel ? "KERNEL_WAIT covers it" : "DMA_WAIT covers it");
    }
  }
  return true;
}

void HazardChecker::remember(Queue queue, size_t offset, const Footprint& footprint) {
  for (const MemoryUse& now : footprint) {
    if (size_ == kCapacity) {
      std::copy(unfinished_ + 1, unfinished_ + kCapacity, unfinished_);
      --size_;
    }
    unfinished_[size_++] = {now, queue, started_[queue], offset};
  }
}

bool HazardChecker::start(const Command& command, const Operation& op, Fault& fault) {
  if (!in_chain_) leave_unfinished(kKernels, kKernelQueueLength - 1);
  const Footprint footprint(op);
  // Weights and scales are fetched again for each block, while earlier blocks are being written.
  for (const MemoryUse& read : footprint) {
    if (read.use != Use::kReadParameters) continue;
    for (const MemoryUse& write : footprint) {
      if (write.use == Use::kWrite && overlap(write, read)) {
        missing_wait_ = Action::kStop;
        return fault.raise(Error::kHazard, "%s overwrites %s of its own kernel", write.what,
                           read.what);
      }
    }
  }
  if (!check(kKernels, footprint, fault)) return false;
  if (!in_chain_) ++started_[kKernels];
  in_chain_ = op.ofm.storage == Storage::kChained;
  remember(kKernels, command.offset, footprint);
  return true;
}

bool HazardChecker::start(const Command& command, const Dma& dma, Fault& fault) {
  leave_unfinished(kDmas, dma_queue_length(product_) - 1);
  const Footprint footprint(dma, indices_);
  if (!check(kDmas, footprint, fault)) return false;
  ++started_[kDmas];
  remember(kDmas, command.offset, footprint);
  return true;
}

}  // namespace torch_ethosu::emulator
