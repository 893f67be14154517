// The memory that one kernel or DMA reads and writes, worked out from its registers alone.
#pragma once

#include "runtime/emulator/emulator.h"
#include "runtime/emulator/operation.h"

namespace torch_ethosu::emulator {

// Stands for the table memory among the region numbers.
constexpr int kTableRegion = kMaxRegions;

// `length` bytes at `start`, repeated along up to three axes. No stride is negative.
struct StridedBytes {
  static constexpr int kAxes = 3;

  int64_t start = 0;
  int64_t length = 0;
  int64_t strides[kAxes] = {};
  int32_t counts[kAxes] = {1, 1, 1};

  // Adds an axis. Repeats that touch each other only add to the length.
  void repeat(int64_t count, int64_t stride);
  int64_t end() const;
};

// Whether the two have a byte in common. Two that interleave in millions of places count as such.
bool intersect(const StridedBytes& a, const StridedBytes& b);

enum class Use : uint8_t {
  kRead,
  kWrite,
  kReadParameters,  // Weights and scales, which block dependencies do not cover.
};

struct MemoryUse {
  const char* what = "";
  Use use = Use::kRead;
  int region = 0;
  StridedBytes bytes;
};

// How much of a gather's or scatter's indices counts. Vela 5.2.0 places its waits as if each took
// one byte and not four, so its streams can race on the rest. Our compiler adds those waits.
enum class Indices : uint8_t { kWhole, kAsVelaCounts };

class Footprint {
 public:
  explicit Footprint(const Operation& op);
  explicit Footprint(const Dma& dma, Indices indices = Indices::kWhole);

  const MemoryUse* begin() const { return uses_; }
  const MemoryUse* end() const { return uses_ + size_; }

  // Three feature maps of two tiles, each with a partial brick; weights, scales and a table.
  static constexpr int kCapacity = 3 * 2 * 2 + kMaxWeightStreams + 2 + 1;

 private:
  void add(const char* what, Use use, int region, const StridedBytes& bytes);
  void add(const char* what, Use use, const ByteRange& range);
  void add(const FeatureMap& map, Use use, const Shape& shape);
  void add_tile(const FeatureMap& map, Use use, int64_t base, const Shape& shape);
  void add_inputs(const Operation& op);
  void add_side(const char* what, Use use, const Dma& dma, const DmaSide& side);

  MemoryUse uses_[kCapacity];
  int size_ = 0;
};

}  // namespace torch_ethosu::emulator
