// The opcodes of the three NPUs, and the registers that their SET commands fill.
#pragma once

#include <cstdint>

#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/emulator.h"

namespace torch_ethosu::emulator {

// One-word commands that act.
enum class Action : uint16_t {
  kStop = 0x00,
  kIrq = 0x01,
  kConv = 0x02,
  kDepthwise = 0x03,
  kPool = 0x05,
  kElementwise = 0x06,
  kResize = 0x07,  // U85
  kDmaStart = 0x10,
  kDmaWait = 0x11,
  kKernelWait = 0x12,
  kPmuMask = 0x13,
};

// Set in the first word of a two-word command, beside its opcode.
constexpr uint32_t kTwoWords = 0x4000;

// The U85's only two-word command that acts.
constexpr uint32_t kBranchOpcode = 0x100;

// Registers set by one-word commands. Sizes are stored minus one.
enum class Reg16 : uint16_t {
  kPadTop = 0x100,
  kPadLeft = 0x101,
  kPadRight = 0x102,
  kPadBottom = 0x103,
  kIfmDepth = 0x104,
  kIfmPrecision = 0x105,
  kIfmUpscale = 0x107,
  kIfmBroadcast = 0x108,  // U85
  kIfmZeroPoint = 0x109,
  kIfmWidth0 = 0x10a,
  kIfmHeight0 = 0x10b,
  kIfmHeight1 = 0x10c,
  kIfmBufferEnd = 0x10d,  // U55, U65
  kIfmRegion = 0x10f,
  kOfmWidth = 0x111,
  kOfmHeight = 0x112,
  kOfmDepth = 0x113,
  kOfmPrecision = 0x114,
  kOfmBlockWidth = 0x115,
  kOfmBlockHeight = 0x116,
  kOfmBlockDepth = 0x117,
  kOfmZeroPoint = 0x118,
  kOfmWidth0 = 0x11a,
  kOfmHeight0 = 0x11b,
  kOfmRegion = 0x11f,
  kKernelWidth = 0x120,
  kKernelHeight = 0x121,
  kKernelStride = 0x122,
  kParallelMode = 0x123,  // U65
  kAccFormat = 0x124,
  kActivation = 0x125,
  kActivationMin = 0x126,
  kActivationMax = 0x127,
  kWeightRegion = 0x128,
  kScaleRegion = 0x129,
  kResizeScaleX = 0x12a,  // U85, as are the next four
  kResizeScaleY = 0x12b,
  kResizeOffsetX = 0x12c,
  kResizeOffsetY = 0x12d,
  kWeightFormat = 0x12e,
  kAccumulatorStart = 0x12d,  // U55, U65
  kBlockDependency = 0x12f,
  kDmaSourceRegion = 0x130,
  kDmaDestinationRegion = 0x131,
  kDmaSize0 = 0x132,
  kDmaSize1 = 0x133,
  kDmaIndexRegion = 0x134,  // U85
  kIfm2Broadcast = 0x180,
  kIfm2Scalar = 0x181,  // U55, U65
  kIfm2Precision = 0x185,
  kIfm2ZeroPoint = 0x189,
  kIfm2Width0 = 0x18a,
  kIfm2Height0 = 0x18b,
  kIfm2Region = 0x18f,
};

// Registers set by two-word commands: a 16-bit parameter and a 32-bit payload.
enum class Reg48 : uint16_t {
  kIfmBase0 = 0x00,
  kIfmBase2 = 0x02,
  kIfmStrideX = 0x04,
  kIfmStrideY = 0x05,
  kIfmStrideC = 0x06,
  kOfmBase0 = 0x10,
  kOfmBase2 = 0x12,
  kOfmStrideX = 0x14,
  kOfmStrideY = 0x15,
  kOfmStrideC = 0x16,
  kWeightBase = 0x20,
  kWeightLength = 0x21,
  kScaleBase = 0x22,
  kScaleLength = 0x23,
  kOfmScale = 0x24,
  kOperandAScale = 0x25,  // IFM_SCALE on the U85
  kOperandBScale = 0x26,  // IFM2_SCALE on the U85
  kScalar = 0x27,         // U85
  kDmaSource = 0x30,
  kDmaDestination = 0x31,
  kDmaLength = 0x32,
  kDmaSourceStride0 = 0x33,  // U85, as are the next six
  kDmaSourceStride1 = 0x34,
  kDmaDestinationStride0 = 0x35,
  kDmaDestinationStride1 = 0x36,
  kDmaIndex = 0x37,
  kDmaIndexMax = 0x38,
  kDmaIndexSkip = 0x39,
  kIfm2Base0 = 0x80,
  kIfm2Base2 = 0x82,
  kIfm2StrideX = 0x84,
  kIfm2StrideY = 0x85,
  kIfm2StrideC = 0x86,
  kWeight1Base = 0x90,
  kWeight1Length = 0x91,
  kScale1Base = 0x92,  // U65
  kScale1Length = 0x93,
  kWeight2Base = 0x92,  // U85, as are the rest
  kWeight2Length = 0x93,
  kWeight3Base = 0x94,
  kWeight3Length = 0x95,
  kResizeStepX = 0x96,
  kResizeStepY = 0x97,
};

// Registers keep their values, and a stream leaves out writes that change nothing. So those that
// an operation does not use hold leftovers, and a decoder must not look at them.
class Registers {
 public:
  explicit Registers(Product product) : product_(product) {}

  // Both return false if this NPU has no such register.
  bool set(uint32_t opcode, uint16_t value);
  bool set(uint32_t opcode, uint16_t parameter, uint32_t payload);

  uint32_t operator[](Reg16 reg) const { return short_[static_cast<int>(reg) - kFirstReg16]; }
  int32_t size(Reg16 reg) const { return static_cast<int32_t>((*this)[reg]) + 1; }
  int region(Reg16 reg) const { return bits((*this)[reg], 2, 0); }

  uint32_t parameter(Reg48 reg) const { return parameter_[static_cast<int>(reg)]; }
  uint32_t payload(Reg48 reg) const { return payload_[static_cast<int>(reg)]; }
  int64_t address(Reg48 reg) const {
    const int64_t high = address_bits() > 32 ? bits(parameter(reg), 7, 0) : 0;
    return high << 32 | payload(reg);
  }
  int64_t stride(Reg48 reg) const { return sign_extend(address(reg), address_bits()); }

 private:
  static constexpr int kFirstReg16 = 0x100;
  static constexpr int kCount = 0x98;

  int address_bits() const { return product_ == Product::kU55 ? 32 : 40; }

  Product product_;
  uint16_t short_[kCount] = {};
  uint16_t parameter_[kCount] = {};
  uint32_t payload_[kCount] = {};
};

}  // namespace torch_ethosu::emulator
