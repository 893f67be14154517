#include <cstring>

#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"

namespace torch_ethosu::emulator {
namespace {

int64_t offset_of(const DmaSide& side, int32_t outer, int32_t inner, uint32_t index) {
  // An index of 31 bits times a stride of 40 can overflow. No region reaches this far.
  constexpr int64_t kFar = int64_t{1} << 60;
  int64_t step;
  if (__builtin_mul_overflow(side.indexed ? int64_t{index} : inner, side.inner_stride, &step)) {
    return kFar;
  }
  return side.offset + outer * side.outer_stride + std::clamp(step, -kFar, kFar);
}

bool copy(Machine& machine, const Dma& dma, int32_t outer, int32_t inner, uint32_t index) {
  const int64_t from = offset_of(dma.source, outer, inner, index);
  const int64_t to = offset_of(dma.destination, outer, inner, index);
  const uint8_t* source =
      machine.resolve("the source", {dma.source.region, from, dma.length}, Access::kRead);
  if (source == nullptr) return false;
  uint8_t* destination =
      dma.destination.table_memory
          ? machine.table_for_writing(to, dma.length)
          : machine.resolve("the destination", {dma.destination.region, to, dma.length},
                            Access::kWrite);
  if (destination == nullptr) return false;
  std::memmove(destination, source, dma.length);
  return true;
}

}  // namespace

bool execute(Machine& machine, const Dma& dma) {
  if (dma.source.table_memory) return machine.fault.not_modelled("a DMA from internal memory");
  if (dma.length == 0 || dma.inner_count == 0 || dma.outer_count == 0) {
    return machine.fault.not_modelled("a DMA of no bytes");
  }
  if (!machine.spend(saturating_product({dma.length, dma.inner_count, dma.outer_count}))) {
    return false;
  }
  ByteRange next_index{dma.index_region, dma.index_offset, sizeof(uint32_t)};
  for (int32_t outer = 0; outer < dma.outer_count; ++outer) {
    for (int32_t inner = 0; inner < dma.inner_count; ++inner) {
      uint32_t index = 0;
      if (dma.source.indexed || dma.destination.indexed) {
        const uint8_t* address = machine.resolve("the index", next_index, Access::kRead);
        if (address == nullptr) return false;
        index = load<uint32_t>(address);
        next_index.offset += next_index.length;
        if (index > dma.index_max) continue;  // The NPU skips such a copy.
      }
      if (!copy(machine, dma, outer, inner, index)) return false;
    }
    next_index.offset += dma.index_skip;
  }
  return true;
}

}  // namespace torch_ethosu::emulator
