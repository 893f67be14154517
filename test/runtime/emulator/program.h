// Assembles small command streams by hand, and runs them.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "runtime/emulator/emulator.h"
#include "runtime/emulator/operation.h"
#include "runtime/emulator/registers.h"

namespace torch_ethosu::emulator::testing {

constexpr NpuConfig kU55{Product::kU55, 128};
constexpr NpuConfig kU85{Product::kU85, 256};

// Where the helpers put their tensors in region 1.
constexpr uint32_t kIfmAt = 0;
constexpr uint32_t kIfm2At = 256;
constexpr uint32_t kOfmAt = 512;

class BitWriter {
 public:
  BitWriter& put(uint32_t value, int width) {
    for (int i = 0; i < width; ++i, ++position_) {
      if (position_ % 8 == 0) bytes_.push_back(0);
      bytes_.back() |= (value >> i & 1) << position_ % 8;
    }
    return *this;
  }

  // Pads with ones, as a weight stream is.
  std::vector<uint8_t> finish() {
    do put(7, 3);
    while (position_ % 8 > 2);
    while (position_ % 128 != 0) put(1, 1);
    return bytes_;
  }

 private:
  std::vector<uint8_t> bytes_;
  size_t position_ = 0;
};

inline uint32_t fold(int weight) { return weight < 0 ? -2 * weight + 1 : 2 * weight; }

// The simplest standard stream: one slice of nine-bit codes, with no palette and no zero runs.
inline std::vector<uint8_t> raw_weight_stream(const std::vector<int>& weights) {
  BitWriter writer;
  writer.put(6, 3).put(weights.size() - 1, 15).put(7, 3).put(0, 1).put(1, 1);
  writer.put(0, 5).put(0, 5).put(9 - 2, 3);
  for (const int weight : weights) writer.put(fold(weight), 9);
  return writer.finish();
}

struct Program {
  explicit Program(NpuConfig npu) : npu(npu) {}

  NpuConfig npu;
  std::vector<uint32_t> words;
  std::vector<uint8_t> constants = std::vector<uint8_t>(1024);
  std::vector<uint8_t> scratch = std::vector<uint8_t>(1024);

  bool is_u85() const { return npu.product == Product::kU85; }
  uint32_t here() const { return words.size() * 4; }

  Program& set(Reg16 reg, uint32_t value) {
    words.push_back(value << 16 | static_cast<uint32_t>(reg));
    return *this;
  }
  Program& set(Reg48 reg, uint32_t payload, uint32_t parameter = 0) {
    words.insert(words.end(), {parameter << 16 | 0x4000 | static_cast<uint32_t>(reg), payload});
    return *this;
  }
  Program& act(Action action, uint32_t parameter = 0) {
    words.push_back(parameter << 16 | static_cast<uint32_t>(action));
    return *this;
  }
  Program& branch(uint32_t target, bool conditional = false) {
    return set(static_cast<Reg48>(kBranchOpcode), target, conditional);
  }

  // Dense signed tensors of one shape on all three ports, with unit scales and no clamp.
  Program& tensors(Shape shape, int input_bytes = 1, int output_bytes = 1) {
    port(Reg16::kIfmZeroPoint, Reg48::kIfmBase0, kIfmAt, shape, input_bytes);
    port(Reg16::kIfm2ZeroPoint, Reg48::kIfm2Base0, kIfm2At, shape, input_bytes);
    port(Reg16::kOfmZeroPoint, Reg48::kOfmBase0, kOfmAt, shape, output_bytes);
    set(Reg16::kIfmPrecision, 1 | input_bytes / 2 << 2);
    set(Reg16::kIfm2Precision, 1 | input_bytes / 2 << 2);
    set(Reg16::kOfmPrecision, 0x101 | output_bytes / 2 << 1);
    set(Reg16::kOfmHeight, shape.height - 1).set(Reg16::kOfmWidth, shape.width - 1);
    set(Reg16::kOfmDepth, shape.depth - 1).set(Reg16::kIfmDepth, shape.depth - 1);
    set(Reg48::kOfmScale, 1).set(Reg48::kOperandAScale, 1).set(Reg48::kOperandBScale, 1);
    const uint32_t largest = output_bytes == 1 ? INT8_MAX : INT16_MAX;
    set(Reg16::kActivationMin, ~largest).set(Reg16::kActivationMax, largest);
    return set(Reg16::kActivation, is_u85() && output_bytes == 4 ? 0x1000 : 0);
  }

  // A 1x1 pool that sums.
  Program& copy() { return act(Action::kPool, is_u85() ? 3 : 1); }
  Program& elementwise(ElementwiseMode mode) {
    return act(Action::kElementwise, static_cast<uint32_t>(mode));
  }
  Program& dma(uint32_t from_region, uint32_t from, uint32_t to_region, uint32_t to,
               uint32_t length) {
    set(Reg16::kDmaSourceRegion, from_region).set(Reg48::kDmaSource, from);
    set(Reg16::kDmaDestinationRegion, to_region).set(Reg48::kDmaDestination, to);
    return set(Reg48::kDmaLength, length).act(Action::kDmaStart);
  }

  template <typename T>
  void write(uint32_t offset, const std::vector<T>& values) {
    std::memcpy(scratch.data() + offset, values.data(), values.size() * sizeof(T));
  }
  template <typename T>
  bool output_is(const std::vector<T>& values) const {
    return std::memcmp(scratch.data() + kOfmAt, values.data(), values.size() * sizeof(T)) == 0;
  }

  // Adds the STOP.
  Status run(Emulator& emulator) {
    std::vector<uint32_t> stream = words;
    stream.push_back(0xffff0000);
    const Region regions[] = {{constants.data(), constants.size(), false},
                              {scratch.data(), scratch.size()}};
    return emulator.run(npu, stream.data(), stream.size() * 4, regions, 2);
  }
  Status run(const Limits& limits = {}) {
    HeapAllocator allocator;
    Emulator emulator(allocator, limits);
    return run(emulator);
  }
  bool fails(Error error, const char* text) {
    const Status status = run();
    return status.error == error && std::string(status.message).find(text) != std::string::npos;
  }

 private:
  // The ports' registers follow one pattern.
  void port(Reg16 zero_point, Reg48 base, uint32_t offset, Shape shape, int bytes) {
    const auto after = [](auto reg, int n) { return decltype(reg)(static_cast<int>(reg) + n); };
    const int to_region = zero_point == Reg16::kOfmZeroPoint ? 7 : 6;
    set(after(zero_point, to_region), 1);
    set(after(zero_point, to_region - 5), shape.width - 1);
    set(after(zero_point, to_region - 4), shape.height - 1);
    set(base, offset).set(after(base, 4), shape.depth * bytes);
    set(after(base, 5), shape.row_size() * bytes);
  }
};

// A U55 depthwise convolution that multiplies eight channels by `factor`.
inline Program scaling_program(int factor) {
  std::vector<int> weights(4 * 8);  // One tap, filled up to four.
  std::fill_n(weights.begin(), 8, factor);
  const std::vector<uint8_t> stream = raw_weight_stream(weights);
  Program program(kU55);
  std::copy(stream.begin(), stream.end(), program.constants.begin());
  program.write<int8_t>(kIfmAt, {1, 2, 3, 4, -1, -2, -3, -4});
  program.tensors({1, 1, 8}).set(Reg16::kOfmBlockDepth, 7);
  program.set(Reg48::kWeightLength, stream.size()).act(Action::kDepthwise);
  return program;
}

}  // namespace torch_ethosu::emulator::testing
