#include "runtime/emulator/decode.h"

namespace torch_ethosu::emulator {
namespace {

struct PortRegisters {
  const char* name;
  int size_bit;  // The low bit of the element size, in the precision register.
  Reg16 precision, zero_point, region, width0, height0;
  Reg48 base0, base2, stride_x, stride_y, stride_c;
};

constexpr PortRegisters kPorts[] = {
    {"IFM", 2, Reg16::kIfmPrecision, Reg16::kIfmZeroPoint, Reg16::kIfmRegion, Reg16::kIfmWidth0,
     Reg16::kIfmHeight0, Reg48::kIfmBase0, Reg48::kIfmBase2, Reg48::kIfmStrideX, Reg48::kIfmStrideY,
     Reg48::kIfmStrideC},
    {"IFM2", 2, Reg16::kIfm2Precision, Reg16::kIfm2ZeroPoint, Reg16::kIfm2Region,
     Reg16::kIfm2Width0, Reg16::kIfm2Height0, Reg48::kIfm2Base0, Reg48::kIfm2Base2,
     Reg48::kIfm2StrideX, Reg48::kIfm2StrideY, Reg48::kIfm2StrideC},
    {"OFM", 1, Reg16::kOfmPrecision, Reg16::kOfmZeroPoint, Reg16::kOfmRegion, Reg16::kOfmWidth0,
     Reg16::kOfmHeight0, Reg48::kOfmBase0, Reg48::kOfmBase2, Reg48::kOfmStrideX, Reg48::kOfmStrideY,
     Reg48::kOfmStrideC},
};

// The size register counts the gaps of a dilated kernel too.
bool set_taps(Fault& fault, int32_t dilated_size, WindowAxis& axis) {
  axis.taps = (dilated_size - 1) / axis.dilation + 1;
  return (dilated_size - 1) % axis.dilation == 0 ||
         fault.raise(Error::kInvalidOperand, "a dilated kernel has an even size");
}

}  // namespace

bool decode_feature_map(const DecodeContext& context, Port port, FeatureMap& map) {
  const Registers& regs = context.regs;
  const PortRegisters& names = kPorts[static_cast<int>(port)];
  const uint32_t precision = regs[names.precision];
  const uint32_t layout = bits(precision, 7, 6);
  if (layout > 1) return context.fault.reserved("feature map layout", layout);
  map.name = names.name;
  map.type = {1 << bits(precision, names.size_bit + 1, names.size_bit), bit(precision, 0)};
  map.zero_point = decode_value(regs, names.zero_point, map.type.is_signed);
  map.region = regs.region(names.region);
  map.bricks = layout == 1;
  map.stride_y = regs.stride(names.stride_y);
  map.stride_x = regs.stride(names.stride_x);
  map.stride_c = regs.stride(names.stride_c);
  map.upper_base = regs.address(names.base0);
  map.lower_base = regs.address(names.base2);
  map.upper_height = regs.size(names.height0);
  map.tile_width = regs.size(names.width0);
  return true;
}

Shape decode_ofm_shape(const Registers& regs) {
  return {regs.size(Reg16::kOfmHeight), regs.size(Reg16::kOfmWidth), regs.size(Reg16::kOfmDepth)};
}

bool decode_window(const DecodeContext& context, Window& window) {
  const Registers& regs = context.regs;
  const uint32_t stride = regs[Reg16::kKernelStride];
  if (bit(stride, 5)) return context.fault.not_modelled("4x4 kernel decomposition");
  const uint32_t upscale = bits(regs[Reg16::kIfmUpscale], 1, 0);
  if (upscale == 3) return context.fault.reserved("upscale mode", upscale);
  window.upscale = static_cast<Upscale>(upscale);
  window.x.stride = 1 + bit(stride, 0) + 2 * bit(stride, 6);
  window.y.stride = 1 + bit(stride, 1) + 2 * bit(stride, 9);
  window.x.dilation = 1 + bit(stride, 3);
  window.y.dilation = 1 + bit(stride, 4);
  window.y.pad_before = bits(regs[Reg16::kPadTop], 6, 0);
  window.x.pad_before = bits(regs[Reg16::kPadLeft], 6, 0);
  window.y.pad_after = bits(regs[Reg16::kPadBottom], 7, 0);
  window.x.pad_after = bits(regs[Reg16::kPadRight], 7, 0);
  return set_taps(context.fault, regs.size(Reg16::kKernelHeight), window.y) &&
         set_taps(context.fault, regs.size(Reg16::kKernelWidth), window.x);
}

void decode_weight_shape(const Registers& regs, const Operation& op, WeightOrder& order) {
  constexpr int32_t kSubKernelSpan = 8;
  const bool depthwise = op.kernel == Kernel::kDepthwise;
  order.traversal = depthwise                            ? Traversal::kDepthwise
                    : bit(regs[Reg16::kKernelStride], 2) ? Traversal::kPartKernel
                                                         : Traversal::kDepthFirst;
  order.outputs = op.shape.depth;
  order.inputs = depthwise ? 1 : op.ifm_depth;
  order.height = op.window.y.taps;
  order.width = op.window.x.taps;
  order.sub_height = kSubKernelSpan / op.window.y.dilation;
  order.sub_width = kSubKernelSpan / op.window.x.dilation;
  order.output_block = regs.size(Reg16::kOfmBlockDepth);
}

ByteRange decode_range(const Registers& regs, Reg16 region, Reg48 base, Reg48 length) {
  return {regs.region(region), regs.address(base), regs.payload(length)};
}

DmaSide decode_dma_side(const Registers& regs, Reg16 region, Reg48 address) {
  return {bit(regs[region], 8), regs.region(region), regs.address(address)};
}

}  // namespace torch_ethosu::emulator
