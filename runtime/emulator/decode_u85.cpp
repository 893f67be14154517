// What the registers of the U85 mean.
#include <algorithm>

#include "runtime/emulator/decode.h"
#include "runtime/emulator/machine.h"

namespace torch_ethosu::emulator {
namespace {

constexpr ScaleRecordFormat kScaleRecord32{4, 4, 0x7fffffff};
constexpr ScaleRecordFormat kScaleRecord48{6, 2, 0x7fff};

// Output channels per microblock, or 0 for a shape that this size does not have.
int32_t microblock_depth(uint32_t macs, uint32_t code) {
  constexpr uint8_t kDepths[5][8] = {
      // 1x1, 1x2, 1x4, 2x2, 2x4, 4x4
      {16, 8, 0, 0, 0, 0},    // 128 MACs
      {0, 16, 8, 8, 0, 0},    // 256
      {0, 0, 16, 16, 0, 0},   // 512
      {0, 0, 32, 32, 16, 0},  // 1024
      {0, 0, 64, 64, 0, 16},  // 2048
  };
  return kDepths[bit_width(macs / 128) - 1][code];
}

bool is_elementwise_mode(uint32_t code) {
  return code <= 11 || (code >= 16 && code <= 19) || (code >= 33 && code <= 36) || code == 42;
}

class U85Decoder {
 public:
  U85Decoder(const DecodeContext& context, Operation& op)
      : context_(context), regs_(context.regs), fault_(context.fault), op_(op) {}

  bool decode(Action action, uint32_t parameter) {
    op_.shape = decode_ofm_shape(regs_);
    op_.wraps = true;
    // Members of a chain repeat the accumulator format of its first, which only that one obeys.
    const bool accumulates = action != Action::kElementwise && action != Action::kResize;
    if (accumulates && !accumulator()) return false;
    if (op_.accumulator.write_output && !output()) return false;
    switch (action) {
      case Action::kConv:
        return bit(parameter, 0) ? matmul() : convolution(false);
      case Action::kDepthwise:
        return convolution(true);
      case Action::kPool:
        return pool(bits(parameter, 2, 0));
      case Action::kResize:
        return resize(bits(parameter, 1, 0));
      default:
        return elementwise(bits(parameter, 5, 0));
    }
  }

 private:
  bool has_global_scale() const { return op_.channel_scales.stream_count == 0; }

  bool feature_map(Port port, FeatureMap& map, bool may_be_chained = false) {
    if (!decode_feature_map(context_, port, map)) return false;
    const Reg16 precision = port == Port::kIfm    ? Reg16::kIfmPrecision
                            : port == Port::kIfm2 ? Reg16::kIfm2Precision
                                                  : Reg16::kOfmPrecision;
    const uint32_t storage = bits(regs_[precision], 15, 14);
    if (storage == 0) return true;
    if (storage == 1) return fault_.not_modelled("3x1 tiles");
    if (storage == 3 || !may_be_chained) {
      return fault_.raise(Error::kInvalidOperand, "%s has no storage that this operation can use",
                          map.name);
    }
    map.storage = Storage::kChained;
    return map.region < kChainBuffers || fault_.reserved("chain buffer", map.region);
  }

  bool scale_register(Reg48 reg, uint32_t rounding, Scale& scale) {
    const uint32_t parameter = regs_.parameter(reg);
    scale.multiplier = bits(regs_.payload(reg), 30, 0);
    scale.shift = bits(parameter, 5, 0);
    scale.pre_shift = bits(parameter, 10, 6);
    if (scale.pre_shift > 30) return fault_.reserved("double rounding shift", scale.pre_shift);
    switch (rounding) {
      case 0:
        scale.rounding = Rounding::kDouble;
        return true;
      case 1:
        scale.rounding = Rounding::kNatural;
        return true;
      case 2:
        return fault_.not_modelled("asymmetric double rounding");
      case 3:
        scale.rounding = Rounding::kAwayFromZero;
        return true;
      case 4:
        return fault_.not_modelled("rounding towards zero");
      case 5:
        scale.rounding = Rounding::kFloor;
        return true;
      default:
        return fault_.reserved("rounding mode", rounding);
    }
  }

  bool accumulator() {
    const uint32_t format = regs_[Reg16::kAccFormat];
    const uint32_t width = bits(format, 1, 0);
    const uint32_t start = bits(format, 5, 4);
    if (width > 1) return fault_.reserved("accumulator format", width);
    if (start == 3) return fault_.reserved("accumulator input", start);
    op_.accumulator = {width == 0 ? 32 : 48, static_cast<AccumulatorStart>(start), !bit(format, 6)};
    return op_.accumulator.start != AccumulatorStart::kIfm2 || feature_map(Port::kIfm2, op_.ifm2);
  }

  bool output() {
    // Channel scales take their rounding from this register too.
    if (!scale_register(Reg48::kOfmScale, bits(regs_.parameter(Reg48::kOfmScale), 15, 13),
                        op_.scale)) {
      return false;
    }
    if (!bit(regs_[Reg16::kOfmPrecision], 8)) {
      op_.channel_scales = {
          1,
          {decode_range(regs_, Reg16::kScaleRegion, Reg48::kScaleBase, Reg48::kScaleLength)},
          bit(regs_[Reg16::kAccFormat], 0) ? kScaleRecord48 : kScaleRecord32};
    }
    return feature_map(Port::kOfm, op_.ofm, true) && arrangement() && activation();
  }

  bool arrangement() {
    const uint32_t reverse = bits(regs_[Reg16::kOfmPrecision], 10, 9);
    const uint32_t transpose = bits(regs_[Reg16::kOfmPrecision], 13, 11);
    switch (transpose) {
      case 0:
        break;
      case 1:
        op_.arrangement = {{1, 0, 2}};
        break;
      case 2:
        op_.arrangement = {{0, 2, 1}};
        break;
      case 3:
        op_.arrangement = {{1, 2, 0}};
        break;
      case 6:
        op_.arrangement = {{2, 0, 1}};
        break;
      case 7:
        op_.arrangement = {{2, 1, 0}};
        break;
      default:
        return fault_.reserved("transposition", transpose);
    }
    op_.arrangement.reversed_axis = static_cast<int>(reverse) - 1;
    if ((reverse != 0) + (transpose != 0) + (op_.ofm.storage == Storage::kChained) > 1) {
      return fault_.not_modelled("two of reversal, transposition and chaining on one output");
    }
    return true;
  }

  bool activation() {
    const ElementType type = op_.ofm.type;
    if (type.bytes == 8) return true;  // These go out straight after the scale.
    const uint32_t reg = regs_[Reg16::kActivation];
    Activation& activation = op_.activation;
    activation.zero_point = op_.ofm.zero_point;
    activation.clamp = !bit(reg, 12);
    activation.min = decode_value(regs_, Reg16::kActivationMin, type.is_signed);
    activation.max = decode_value(regs_, Reg16::kActivationMax, type.is_signed);

    const uint32_t function = bits(reg, 4, 0);
    int result_bytes;
    switch (function) {
      case 0:
        return true;
      case 1:
      case 4:
        result_bytes = 1;
        break;
      case 5:
      case 8:
        result_bytes = 2;
        break;
      case 7:
      case 9:
        result_bytes = 4;
        break;
      case 10:
      case 11:
        return fault_.not_modelled("the built-in tanh or sigmoid");
      default:
        return fault_.reserved("activation function", function);
    }
    if (result_bytes != type.bytes) {
      return fault_.raise(Error::kInvalidOperand, "the table's entries are not of the OFM's size");
    }
    activation.table = function >= 8 ? Table::kInterpolated : Table::kDirect;
    activation.signed_index = function != 1;
    if (activation.table == Table::kDirect) {
      activation.table_offset = bits(reg, 7, 5) * kTableSlotBytes * result_bytes;
    }
    return true;
  }

  bool windowed_input() {
    return feature_map(Port::kIfm, op_.ifm) && decode_window(context_, op_.window);
  }

  // The input block depth is in no register: it follows from the size and the formats.
  bool weight_order(WeightOrder& order) {
    const uint32_t macs = context_.npu.macs;
    const uint32_t microblock = bits(regs_[Reg16::kAccFormat], 10, 8);
    const bool sparse = bit(regs_[Reg16::kWeightFormat], 4);
    const bool wide = op_.ifm.type.bytes == 2;
    decode_weight_shape(regs_, op_, order);
    order.family = WeightOrder::Family::kU85;
    if (bit(regs_[Reg16::kWeightFormat], 0)) order.codec = WeightOrder::Codec::kFast;
    order.decoders = macs >= 1024 ? 4 : macs == 512 ? 2 : 1;
    order.output_step = microblock_depth(macs, microblock);
    if (order.output_step == 0) return fault_.reserved("microblock", microblock);
    order.input_run = sparse ? 16 : 8;
    if (order.traversal != Traversal::kDepthFirst) {
      order.stride_y = op_.window.y.stride;
      order.stride_x = op_.window.x.stride;
    }
    switch (order.traversal) {
      case Traversal::kDepthFirst:
        if (sparse) {
          order.input_block = wide ? 64 : 128;
        } else {
          order.input_block = macs <= 256 && order.output_step == 16 ? 32 : 64;
        }
        order.input_step = order.input_block;
        order.tap_group = 1;
        break;
      case Traversal::kPartKernel:
        order.input_block = 16;
        order.input_step = wide && !sparse ? 8 : 16;
        order.tap_group = wide || sparse ? 10 : 5;
        break;
      case Traversal::kDepthwise:
        if (sparse || order.codec == WeightOrder::Codec::kFast) {
          return fault_.not_modelled("sparse or fast weights for a depthwise convolution");
        }
        order.input_block = order.input_step = order.input_run = 1;
        order.tap_group = 10;
        order.tap_filler = macs >= 1024 ? 6 : macs == 512 || wide ? 2 : 0;
        break;
    }
    return true;
  }

  bool convolution(bool depthwise) {
    constexpr Reg48 kStreams[kMaxWeightStreams][2] = {{Reg48::kWeightBase, Reg48::kWeightLength},
                                                      {Reg48::kWeight1Base, Reg48::kWeight1Length},
                                                      {Reg48::kWeight2Base, Reg48::kWeight2Length},
                                                      {Reg48::kWeight3Base, Reg48::kWeight3Length}};
    op_.kernel = depthwise ? Kernel::kDepthwise : Kernel::kConvolution;
    op_.ifm_depth = depthwise ? op_.shape.depth : regs_.size(Reg16::kIfmDepth);
    for (int i = 0; i < kMaxWeightStreams; ++i) {
      op_.weights.streams[i] =
          decode_range(regs_, Reg16::kWeightRegion, kStreams[i][0], kStreams[i][1]);
    }
    return windowed_input() && weight_order(op_.weights.order);
  }

  bool matmul() {
    op_.kernel = Kernel::kMatmul;
    op_.ifm_depth = regs_.size(Reg16::kIfmDepth);
    if (op_.accumulator.start == AccumulatorStart::kIfm2) {
      return fault_.raise(Error::kInvalidOperand, "IFM2 is both the weights and the accumulators");
    }
    if (!windowed_input() || !feature_map(Port::kIfm2, op_.ifm2)) return false;
    if (op_.shape.height > 1) return fault_.not_modelled("a matmul more than one row tall");
    if (op_.window.y.taps > 1 || op_.window.x.taps > 1) {
      return fault_.not_modelled("a matmul with a kernel larger than 1x1");
    }
    return true;
  }

  bool pool(uint32_t mode) {
    constexpr uint32_t kNoPooling = 4;
    constexpr PoolMode kModes[] = {PoolMode::kMax,     PoolMode::kAverage, PoolMode::kSumDepth,
                                   PoolMode::kSum,     /*kNoPooling*/ {},  PoolMode::kMin,
                                   PoolMode::kArgmaxX, PoolMode::kArgmaxY};
    if (mode == kNoPooling) return true;
    op_.kernel = Kernel::kPool;
    op_.pool = kModes[mode];
    op_.ifm_depth =
        op_.pool == PoolMode::kSumDepth ? regs_.size(Reg16::kIfmDepth) : op_.shape.depth;
    const bool alone = op_.accumulator.start == AccumulatorStart::kReset &&
                       op_.accumulator.write_output && has_global_scale();
    if (op_.pool == PoolMode::kAverage && !(alone && op_.scale.is_identity())) {
      return fault_.not_modelled("an average with a scale or with kept accumulators");
    }
    if (op_.pool == PoolMode::kArgmaxX || op_.pool == PoolMode::kArgmaxY) {
      // The index is in bits 31:16 of the accumulator. What lies below is not known.
      if (!alone || op_.scale.multiplier != 1 || op_.scale.shift != 16 ||
          op_.scale.rounding != Rounding::kFloor) {
        return fault_.not_modelled("an argmax that keeps more than the index");
      }
      op_.scale = {};
    }
    return windowed_input();
  }

  ResizeAxis resize_axis(Reg16 extent, Reg16 scale, Reg16 offset, Reg48 step) const {
    ResizeAxis axis;
    axis.input_extent = regs_.size(extent);
    axis.scale = bits(regs_[scale], 10, 0) + 1;
    axis.step = bits(regs_.parameter(step), 3, 0) * axis.scale + bits(regs_.payload(step), 10, 0);
    axis.offset = sign_extend(regs_[offset], 12);
    return axis;
  }

  bool resize(uint32_t mode) {
    if (mode == 1) return fault_.not_modelled("a replicating resize");
    if (mode == 3) return fault_.reserved("resize mode", mode);
    if (!has_global_scale() || op_.scale.multiplier != 1) {
      return fault_.not_modelled("a resize with a scale other than a shift");
    }
    op_.kernel = Kernel::kResize;
    // The kernel registers hold the size of the input.
    op_.resize = {mode == 0,
                  resize_axis(Reg16::kKernelHeight, Reg16::kResizeScaleY, Reg16::kResizeOffsetY,
                              Reg48::kResizeStepY),
                  resize_axis(Reg16::kKernelWidth, Reg16::kResizeScaleX, Reg16::kResizeOffsetX,
                              Reg48::kResizeStepX)};
    return feature_map(Port::kIfm, op_.ifm);
  }

  bool operand(Port port, Reg16 broadcast_reg, Reg48 scale_reg, Operand& operand) {
    constexpr uint32_t kScalar = 8;
    FeatureMap& map = operand.map;
    const uint32_t broadcast = bits(regs_[broadcast_reg], 3, 0);
    if (broadcast > kScalar) return fault_.reserved("broadcast mode", broadcast);
    if (broadcast == kScalar) {
      if (!decode_feature_map(context_, port, map)) return false;
      const uint32_t value = regs_.payload(Reg48::kScalar);
      const int width = std::min(8 * map.type.bytes, 32);
      map.storage = Storage::kScalar;
      map.scalar = map.type.is_signed ? sign_extend(value, width) : bits(value, width - 1, 0);
    } else {
      if (!feature_map(port, map, true)) return false;
      operand.broadcast = broadcast;
    }
    const ElementwiseMode mode = op_.elementwise.mode;
    const bool scaled = mode != ElementwiseMode::kMul && mode != ElementwiseMode::kDiv &&
                        (map.type.bytes == 1 || (map.type.bytes == 2 && map.type.is_signed));
    return !scaled || scale_register(scale_reg, bit(regs_.parameter(scale_reg), 13), operand.scale);
  }

  bool elementwise(uint32_t code) {
    using Mode = ElementwiseMode;
    if (!is_elementwise_mode(code)) return fault_.reserved("elementwise mode", code);
    const auto mode = static_cast<Mode>(code);
    if (mode == Mode::kLeakyRelu) return fault_.not_modelled("leaky ReLU");
    if (!has_global_scale()) return fault_.not_modelled("channel scales on an elementwise result");
    op_.kernel = Kernel::kElementwise;
    Elementwise& elementwise = op_.elementwise;
    elementwise.mode = mode;
    if (!operand(Port::kIfm, Reg16::kIfmBroadcast, Reg48::kOperandAScale, elementwise.a))
      return false;
    if (!is_unary(mode) &&
        !operand(Port::kIfm2, Reg16::kIfm2Broadcast, Reg48::kOperandBScale, elementwise.b)) {
      return false;
    }
    if (mode == Mode::kShr || mode == Mode::kShl || mode == Mode::kLsr) {
      if (mode == Mode::kShr && op_.scale.rounding == Rounding::kAwayFromZero) {
        return fault_.not_modelled("a right shift with symmetric rounding");
      }
      elementwise.round_shift = op_.scale.rounding != Rounding::kFloor;
      op_.scale = {};
    } else if (mode == Mode::kMul && elementwise.a.map.type.bytes == 4) {
      op_.scale.multiplier = 1;  // Only the shift applies. Released streams carry a multiplier.
    }
    return true;
  }

  const DecodeContext& context_;
  const Registers& regs_;
  Fault& fault_;
  Operation& op_;
};

}  // namespace

bool decode_u85_operation(const DecodeContext& context, Action action, uint32_t parameter,
                          Operation& op) {
  return U85Decoder(context, op).decode(action, parameter);
}

bool decode_u85_dma(const DecodeContext& context, Dma& dma) {
  const Registers& regs = context.regs;
  const uint32_t dimensions = bits(regs[Reg16::kDmaSourceRegion], 10, 9) + 1;
  if (dimensions > 3) return context.fault.reserved("DMA stride mode", dimensions - 1);
  dma.source = decode_dma_side(regs, Reg16::kDmaSourceRegion, Reg48::kDmaSource);
  dma.source.inner_stride = regs.stride(Reg48::kDmaSourceStride0);
  dma.source.outer_stride = regs.stride(Reg48::kDmaSourceStride1);
  dma.source.indexed = bit(regs[Reg16::kDmaSourceRegion], 11);
  dma.destination = decode_dma_side(regs, Reg16::kDmaDestinationRegion, Reg48::kDmaDestination);
  dma.destination.inner_stride = regs.stride(Reg48::kDmaDestinationStride0);
  dma.destination.outer_stride = regs.stride(Reg48::kDmaDestinationStride1);
  dma.destination.indexed = bit(regs[Reg16::kDmaDestinationRegion], 11);
  if (dma.source.indexed && dma.destination.indexed) {
    return context.fault.not_modelled("a DMA with both sides indexed");
  }
  dma.length = regs.address(Reg48::kDmaLength);
  if (dimensions >= 2) dma.inner_count = regs[Reg16::kDmaSize0];
  if (dimensions == 3) dma.outer_count = regs[Reg16::kDmaSize1];
  dma.index_region = regs.region(Reg16::kDmaIndexRegion);
  dma.index_offset = regs.address(Reg48::kDmaIndex);
  dma.index_skip = regs.stride(Reg48::kDmaIndexSkip);
  dma.index_max = bits(regs.payload(Reg48::kDmaIndexMax), 30, 0);
  return true;
}

}  // namespace torch_ethosu::emulator
