// What the registers of the U55 and U65 mean.
#include <algorithm>

#include "runtime/emulator/decode.h"
#include "runtime/emulator/machine.h"

namespace torch_ethosu::emulator {
namespace {

constexpr ScaleRecordFormat kScaleRecord{5, 4, UINT32_MAX};

int32_t shared_ram_bytes_per_core(const NpuConfig& npu) {
  return 1024 * (npu.macs >= 256 ? 48 : npu.macs == 128 ? 24 : 16);
}

class U55Decoder {
 public:
  U55Decoder(const DecodeContext& context, Operation& op)
      : context_(context), regs_(context.regs), fault_(context.fault), op_(op) {}

  bool decode(Action action, uint32_t parameter) {
    op_.shape = decode_ofm_shape(regs_);
    if (!feature_map(Port::kOfm, op_.ofm) || !activation()) return false;
    if (action == Action::kElementwise) return elementwise(bits(parameter, 5, 0));
    if (!feature_map(Port::kIfm, op_.ifm) || !decode_window(context_, op_.window)) return false;
    return action == Action::kPool ? pool(bits(parameter, 2, 0))
                                   : convolution(action == Action::kDepthwise);
  }

 private:
  int cores() const {
    return context_.npu.macs == 512 && bit(regs_[Reg16::kParallelMode], 0) ? 2 : 1;
  }
  bool has_global_scale() const { return bit(regs_[Reg16::kOfmPrecision], 8); }

  bool feature_map(Port port, FeatureMap& map) {
    if (!decode_feature_map(context_, port, map)) return false;
    if (map.type.bytes == 8) return fault_.reserved("element size", 8);
    if (port != Port::kOfm && map.type.bytes == 4 && map.zero_point != 0) {
      return fault_.not_modelled("a zero point on a 32-bit input");
    }
    return true;
  }

  bool rounding(Reg16 precision, Rounding& rounding) {
    const uint32_t mode = bits(regs_[precision], 15, 14);
    if (mode == 1) return fault_.not_modelled("truncating rounding");
    if (mode == 3) return fault_.reserved("rounding mode", mode);
    rounding = mode == 0 ? Rounding::kDouble : Rounding::kNatural;
    return true;
  }

  Scale scale_register(Reg48 reg) const {
    return {regs_.payload(reg), static_cast<int>(bits(regs_.parameter(reg), 5, 0))};
  }

  bool output_scale() {
    if (has_global_scale()) {
      op_.scale = scale_register(Reg48::kOfmScale);
    } else {
      op_.channel_scales = {
          cores(),
          {decode_range(regs_, Reg16::kScaleRegion, Reg48::kScaleBase, Reg48::kScaleLength),
           decode_range(regs_, Reg16::kScaleRegion, Reg48::kScale1Base, Reg48::kScale1Length)},
          kScaleRecord};
    }
    return rounding(Reg16::kOfmPrecision, op_.scale.rounding);
  }

  bool accumulator() {
    const uint32_t format = bits(regs_[Reg16::kAccFormat], 1, 0);
    if (format == 2) return fault_.not_modelled("16-bit floating-point accumulators");
    if (format == 3) return fault_.reserved("accumulator format", format);
    op_.accumulator.bits = format == 0 ? 32 : 40;
    return true;
  }

  bool activation() {
    const uint32_t function = bits(regs_[Reg16::kActivation], 4, 0);
    const uint32_t range_code = bits(regs_[Reg16::kActivation], 14, 12);
    ElementType range = op_.ofm.type;
    switch (range_code) {
      case 0:
        break;
      case 2:
        range = {1, false};
        break;
      case 3:
        range = {1, true};
        break;
      case 5:
        range = {2, true};
        break;
      default:
        return fault_.reserved("activation range", range_code);
    }
    Activation& activation = op_.activation;
    if (range.bytes <=
        2) {  // A 32-bit range has no zero point or limits; streams leave junk there.
      const auto limit = [&](Reg16 reg) {
        return std::clamp<int64_t>(decode_value(regs_, reg, range.is_signed), range.min(),
                                   range.max());
      };
      activation.zero_point = op_.ofm.zero_point;
      activation.clamp = true;
      activation.min = limit(Reg16::kActivationMin);
      activation.max = limit(Reg16::kActivationMax);
    }
    if (function == 0) return true;
    if (function == 3 || function == 4) return fault_.not_modelled("the built-in tanh or sigmoid");
    if (function < 16 || function > 23) return fault_.reserved("activation function", function);

    const int bytes = op_.ofm.type.bytes;
    if (range.bytes == 1 && bytes != 2) {
      activation.table = Table::kDirect;
    } else if (range.bytes == 2 && range.is_signed && bytes == 2) {
      activation.table = Table::kInterpolated;
    } else {
      return fault_.not_modelled("a table between these two types");
    }
    activation.table_offset = (function - 16) * kTableSlotBytes;
    activation.signed_index = range.is_signed;
    return true;
  }

  bool convolution(bool depthwise) {
    op_.kernel = depthwise ? Kernel::kDepthwise : Kernel::kConvolution;
    op_.ifm_depth = depthwise ? op_.shape.depth : regs_.size(Reg16::kIfmDepth);
    WeightOrder& order = op_.weights.order;
    decode_weight_shape(regs_, op_, order);
    const bool wide = op_.ifm.type.bytes == 2;
    order.decoders = cores();
    order.output_step = context_.npu.macs == 32 ? 4 : 8;
    if (order.output_block < order.decoders) {
      return fault_.raise(Error::kInvalidOperand, "a block of one channel for two cores");
    }
    switch (order.traversal) {
      case Traversal::kDepthFirst:
        order.input_block = order.input_step = wide ? 16 : 32;
        order.input_run = 8;
        order.tap_group = 1;
        break;
      case Traversal::kPartKernel:
        order.input_block = 16;
        order.input_step = order.input_run = 8;
        order.tap_group = wide ? 2 : 4;
        break;
      case Traversal::kDepthwise:
        order.input_block = order.input_step = order.input_run = 1;
        order.tap_group = 4;
        break;
    }
    op_.weights.streams[0] =
        decode_range(regs_, Reg16::kWeightRegion, Reg48::kWeightBase, Reg48::kWeightLength);
    op_.weights.streams[1] =
        decode_range(regs_, Reg16::kWeightRegion, Reg48::kWeight1Base, Reg48::kWeight1Length);
    return accumulator() && output_scale();
  }

  bool pool(uint32_t mode) {
    op_.kernel = Kernel::kPool;
    op_.ifm_depth = op_.shape.depth;
    switch (mode) {
      case 0:
        op_.pool = PoolMode::kMax;
        op_.accumulator.bits = 32;
        return true;
      case 1:
        if (!op_.window.padded()) {  // The stream folds the division into the scale.
          op_.pool = PoolMode::kSum;
          return accumulator() && output_scale();
        }
        op_.pool = PoolMode::kAverage;
        if (has_global_scale() && !scale_register(Reg48::kOfmScale).is_identity()) {
          return fault_.not_modelled("a padded average with a scale");
        }
        return accumulator();
      case 2:
        op_.pool = PoolMode::kSumDepth;
        op_.ifm_depth = regs_.size(Reg16::kIfmDepth);
        return accumulator() && output_scale();
      default:
        return fault_.reserved("pooling mode", mode);
    }
  }

  bool operands() {
    Elementwise& elementwise = op_.elementwise;
    if (!feature_map(Port::kIfm, elementwise.a.map)) return false;
    if (is_unary(elementwise.mode)) return true;
    FeatureMap& second = elementwise.b.map;
    if (!feature_map(Port::kIfm2, second)) return false;
    const uint32_t broadcast = regs_[Reg16::kIfm2Broadcast];
    elementwise.b.broadcast = bits(broadcast, 2, 0);
    if (bit(broadcast, 7)) {
      second.storage = Storage::kScalar;
      second.scalar = decode_value(regs_, Reg16::kIfm2Scalar, second.type.is_signed);
    }
    if (bit(broadcast, 6)) std::swap(elementwise.a, elementwise.b);
    return true;
  }

  // For ADD and SUB. The registers refer to operands A and B, after any swap.
  bool operand_scales() {
    Operand& a = op_.elementwise.a;
    Operand& b = op_.elementwise.b;
    const uint32_t mode = bits(regs_[Reg16::kIfmPrecision], 9, 8);
    if (mode == 3) return fault_.reserved("operand scale mode", mode);
    if (mode == 0) {
      a.scale.multiplier = bits(regs_.payload(Reg48::kOperandAScale), 15, 0);
      b.scale.multiplier = bits(regs_.payload(Reg48::kOperandBScale), 15, 0);
    } else {
      // One operand gets a full scale and the other a fixed one, as TFLite's ADD has it.
      Scale& full = mode == 1 ? a.scale : b.scale;
      Scale& fixed = mode == 1 ? b.scale : a.scale;
      full = scale_register(Reg48::kOperandAScale);
      full.pre_shift = a.map.type.bytes == 1 ? 20 : 15;
      fixed.multiplier = 1 << (full.pre_shift - 1);
      if (!rounding(Reg16::kIfmPrecision, full.rounding)) return false;
    }
    if (has_32_bit_operand() && !(a.scale.is_identity() && b.scale.is_identity())) {
      return fault_.not_modelled("operand scales on 32-bit inputs");
    }
    return true;
  }

  bool has_32_bit_operand() const {
    return op_.elementwise.a.map.type.bytes == 4 || op_.elementwise.b.map.type.bytes == 4;
  }

  bool elementwise(uint32_t code) {
    using Mode = ElementwiseMode;
    const auto mode = static_cast<Mode>(code);
    if (mode > Mode::kShl) return fault_.reserved("elementwise mode", code);
    if (mode == Mode::kLeakyRelu) return fault_.not_modelled("leaky ReLU");
    op_.kernel = Kernel::kElementwise;
    op_.elementwise.mode = mode;
    if (!operands()) return false;
    if (mode == Mode::kShr) {
      op_.elementwise.round_shift = true;  // Both modes that are modelled agree below 32 bits.
      return rounding(Reg16::kOfmPrecision, op_.scale.rounding);
    }
    const bool sums = mode == Mode::kAdd || mode == Mode::kSub;
    if (!sums && mode != Mode::kMul && mode != Mode::kAbs) return true;  // The rest are not scaled.

    if (!has_global_scale()) return fault_.not_modelled("channel scales on an elementwise result");
    if (!output_scale() || (sums && !operand_scales())) return false;
    // Only the shift applies to these. Old streams carry a multiplier that must be ignored.
    if (has_32_bit_operand() && mode != Mode::kAbs) op_.scale.multiplier = 1;
    return true;
  }

  const DecodeContext& context_;
  const Registers& regs_;
  Fault& fault_;
  Operation& op_;
};

}  // namespace

bool decode_u55_operation(const DecodeContext& context, Action action, uint32_t parameter,
                          Operation& op) {
  return U55Decoder(context, op).decode(action, parameter);
}

bool decode_u55_dma(const DecodeContext& context, Dma& dma) {
  const Registers& regs = context.regs;
  if (bits(regs[Reg16::kDmaSourceRegion] | regs[Reg16::kDmaDestinationRegion], 10, 9) != 0) {
    return context.fault.not_modelled("a 2-D or 3-D DMA");
  }
  dma.source = decode_dma_side(regs, Reg16::kDmaSourceRegion, Reg48::kDmaSource);
  dma.destination = decode_dma_side(regs, Reg16::kDmaDestinationRegion, Reg48::kDmaDestination);
  dma.length = regs.address(Reg48::kDmaLength);
  if (dma.destination.table_memory) {  // The tables are the end of the shared RAM.
    dma.destination.offset -= shared_ram_bytes_per_core(context.npu) - kTableMemoryBytes;
  }
  return true;
}

}  // namespace torch_ethosu::emulator
