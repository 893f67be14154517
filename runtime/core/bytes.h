// Views of memory that someone else owns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_ethosu {

// The NPU needs this of the first command and of every base address.
constexpr size_t kNpuAlignment = 16;

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;

  // Little-endian, at any alignment. The caller has checked the bounds.
  uint32_t word_at(size_t offset) const {
    const uint8_t* at = data + offset;
    return at[0] | uint32_t{at[1]} << 8 | uint32_t{at[2]} << 16 | uint32_t{at[3]} << 24;
  }
};

struct MutableBytes {
  uint8_t* data = nullptr;
  size_t size = 0;
};

inline bool is_npu_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kNpuAlignment == 0;
}

}  // namespace torch_ethosu
