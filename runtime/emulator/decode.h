// From registers to operations. Every function returns false after raising a fault.
#pragma once

#include "runtime/emulator/fault.h"
#include "runtime/emulator/operation.h"
#include "runtime/emulator/registers.h"

namespace torch_ethosu::emulator {

struct DecodeContext {
  const NpuConfig& npu;
  const Registers& regs;
  Fault& fault;
};

// The U55's also serve the U65. `action` is one of the kernels.
bool decode_u55_operation(const DecodeContext& context, Action action, uint32_t parameter,
                          Operation& op);
bool decode_u85_operation(const DecodeContext& context, Action action, uint32_t parameter,
                          Operation& op);
bool decode_u55_dma(const DecodeContext& context, Dma& dma);
bool decode_u85_dma(const DecodeContext& context, Dma& dma);

// The rest are the fields that all three NPUs keep in the same places.

enum class Port : uint8_t { kIfm, kIfm2, kOfm };

// Leaves the storage at memory: only the U85 has a field for it.
bool decode_feature_map(const DecodeContext& context, Port port, FeatureMap& map);
Shape decode_ofm_shape(const Registers& regs);
bool decode_window(const DecodeContext& context, Window& window);
// Fills in what follows from `op`'s kernel, shape, depth and window.
void decode_weight_shape(const Registers& regs, const Operation& op, WeightOrder& order);
ByteRange decode_range(const Registers& regs, Reg16 region, Reg48 base, Reg48 length);
DmaSide decode_dma_side(const Registers& regs, Reg16 region, Reg48 address);

// Zero points, limits and scalars are 16 bits, signed if their tensor is.
inline int32_t decode_value(const Registers& regs, Reg16 reg, bool is_signed) {
  return is_signed ? sign_extend(regs[reg], 16) : regs[reg];
}

}  // namespace torch_ethosu::emulator
