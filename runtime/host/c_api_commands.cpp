// The part of the C API that reads and writes commands without running them.
#include <cstring>
#include <vector>

#include "runtime/core/cop.h"
#include "runtime/emulator/hazards.h"
#include "runtime/emulator/weight_cache.h"
#include "runtime/emulator/weight_codec.h"
#include "runtime/host/c_api_errors.h"
#include "runtime/host/torch_ethosu.h"

using namespace torch_ethosu;
using emulator::Action;
using emulator::Command;
using emulator::CommandReader;
using emulator::Fault;
using emulator::Reg16;
using emulator::Reg48;

namespace {

struct Name {
  constexpr Name(const char* text, Action action) : text(text), code(static_cast<int>(action)) {}
  constexpr Name(const char* text, Reg16 reg) : text(text), code(static_cast<int>(reg)) {}
  constexpr Name(const char* text, Reg48 reg)
      : text(text), code(static_cast<int>(reg) | emulator::kTwoWords) {}

  const char* text;
  int code;
};

// Vela's names, for the commands that the compiler reads or writes.
constexpr Name kNames[] = {
    {"STOP", Action::kStop},
    {"CONV", Action::kConv},
    {"DEPTHWISE", Action::kDepthwise},
    {"POOL", Action::kPool},
    {"ELEMENTWISE", Action::kElementwise},
    {"RESIZE", Action::kResize},
    {"DMA_START", Action::kDmaStart},
    {"DMA_WAIT", Action::kDmaWait},
    {"KERNEL_WAIT", Action::kKernelWait},
    {"BRANCH", static_cast<Reg48>(emulator::kBranchOpcode)},
    {"IFM_REGION", Reg16::kIfmRegion},
    {"IFM_BASE0", Reg48::kIfmBase0},
    {"IFM_DEPTH_M1", Reg16::kIfmDepth},
    {"IFM_BASE2", Reg48::kIfmBase2},
    {"IFM_PRECISION", Reg16::kIfmPrecision},
    {"IFM_HEIGHT0_M1", Reg16::kIfmHeight0},
    {"IFM_HEIGHT1_M1", Reg16::kIfmHeight1},
    {"IFM_STRIDE_X", Reg48::kIfmStrideX},
    {"IFM_STRIDE_Y", Reg48::kIfmStrideY},
    {"IFM_STRIDE_C", Reg48::kIfmStrideC},
    {"IFM_BROADCAST", Reg16::kIfmBroadcast},
    {"IFM_UPSCALE", Reg16::kIfmUpscale},
    {"IFM_IB_END", Reg16::kIfmBufferEnd},
    {"IFM2_REGION", Reg16::kIfm2Region},
    {"IFM2_BASE0", Reg48::kIfm2Base0},
    {"IFM2_BASE2", Reg48::kIfm2Base2},
    {"IFM2_PRECISION", Reg16::kIfm2Precision},
    {"IFM2_STRIDE_X", Reg48::kIfm2StrideX},
    {"IFM2_STRIDE_Y", Reg48::kIfm2StrideY},
    {"IFM2_STRIDE_C", Reg48::kIfm2StrideC},
    {"IFM2_BROADCAST", Reg16::kIfm2Broadcast},
    {"OFM_REGION", Reg16::kOfmRegion},
    {"OFM_BASE0", Reg48::kOfmBase0},
    {"OFM_BASE2", Reg48::kOfmBase2},
    {"OFM_PRECISION", Reg16::kOfmPrecision},
    {"OFM_STRIDE_C", Reg48::kOfmStrideC},
    {"OFM_BLK_HEIGHT_M1", Reg16::kOfmBlockHeight},
    {"OFM_HEIGHT_M1", Reg16::kOfmHeight},
    {"OFM_WIDTH_M1", Reg16::kOfmWidth},
    {"OFM_DEPTH_M1", Reg16::kOfmDepth},
    {"OFM_STRIDE_X", Reg48::kOfmStrideX},
    {"OFM_STRIDE_Y", Reg48::kOfmStrideY},
    {"OFM_BLK_WIDTH_M1", Reg16::kOfmBlockWidth},
    {"OFM_BLK_DEPTH_M1", Reg16::kOfmBlockDepth},
    {"KERNEL_WIDTH_M1", Reg16::kKernelWidth},
    {"KERNEL_HEIGHT_M1", Reg16::kKernelHeight},
    {"ACC_FORMAT", Reg16::kAccFormat},
    {"ACTIVATION", Reg16::kActivation},
    {"AB_START", Reg16::kAccumulatorStart},
    {"BLOCKDEP", Reg16::kBlockDependency},
    {"WEIGHT_FORMAT", Reg16::kWeightFormat},
    {"KERNEL_STRIDE", Reg16::kKernelStride},
    {"WEIGHT_REGION", Reg16::kWeightRegion},
    {"WEIGHT_BASE", Reg48::kWeightBase},
    {"WEIGHT_LENGTH", Reg48::kWeightLength},
    {"WEIGHT1_BASE", Reg48::kWeight1Base},
    {"WEIGHT1_LENGTH", Reg48::kWeight1Length},
    {"WEIGHT2_BASE", Reg48::kWeight2Base},
    {"WEIGHT2_LENGTH", Reg48::kWeight2Length},
    {"WEIGHT3_BASE", Reg48::kWeight3Base},
    {"WEIGHT3_LENGTH", Reg48::kWeight3Length},
    {"SCALE_REGION", Reg16::kScaleRegion},
    {"SCALE_BASE", Reg48::kScaleBase},
    {"SCALE_LENGTH", Reg48::kScaleLength},
    {"SCALE1_BASE", Reg48::kScale1Base},
    {"SCALE1_LENGTH", Reg48::kScale1Length},
    {"DMA0_SRC_REGION", Reg16::kDmaSourceRegion},
    {"DMA0_SRC", Reg48::kDmaSource},
    {"DMA0_DST_REGION", Reg16::kDmaDestinationRegion},
    {"DMA0_DST", Reg48::kDmaDestination},
    {"DMA0_IDX_REGION", Reg16::kDmaIndexRegion},
    {"DMA0_IDX", Reg48::kDmaIndex},
    {"DMA0_LEN", Reg48::kDmaLength},
};

// Calls `visit(npu, reader, command, offset in the container, fault)` until it returns false.
template <typename Visit>
int for_each_command(const void* container, size_t size, Visit visit) {
  const auto* const first = static_cast<const uint8_t*>(container);
  CommandStream stream;
  if (Status status = read_cop({first, size}, stream); !status.ok()) return finish(status);
  const auto npu = emulator::NpuConfig::from_config_word(stream.config.bits);
  if (!npu.valid() || size > UINT32_MAX) {
    return finish({Cause::kUnsupportedPayload, "the commands are for no known NPU, or too long"});
  }
  Fault fault;
  CommandReader reader(npu, stream.commands.data, stream.commands.size, fault);
  Command command;
  while (!reader.at_end() && reader.next(command)) {
    const auto offset = static_cast<uint32_t>(stream.commands.data - first + command.offset);
    if (!visit(npu, reader, command, offset, fault)) break;
  }
  const emulator::Status& status = fault.status();
  return status.ok() ? 0 : fail(emulator::error_name(status.error), status.message);
}

// Calls `visit` with the Operation or Dma that a command starts, if it starts one.
template <typename Visit>
bool with_work(const CommandReader& reader, const Command& command, Visit visit) {
  if (command.is_kernel()) {
    emulator::Operation op;
    return reader.decode(command, op) && visit(op);
  }
  if (command.kind != Command::Kind::kAct || command.action() != Action::kDmaStart) return true;
  emulator::Dma dma;
  return reader.decode(dma) && visit(dma);
}

// Counts rows, and stores those that fit.
template <typename Row>
struct Listing {
  Row* rows;
  size_t capacity;
  size_t& count;

  void add(const Row& row) {
    if (count < capacity) rows[count] = row;
    ++count;
  }
};

// Decodes weights that lie in `constants` to a WeightMatrix. Returns null, or what is wrong.
const char* decode_matrix(const emulator::Weights& weights, Bytes constants,
                          std::vector<int16_t>& matrix) {
  const emulator::WeightOrder& order = weights.order;
  emulator::EncodedWeights encoded{order};
  for (int i = 0; i < order.stream_count(); ++i) {
    const emulator::ByteRange& range = weights.streams[i];
    if (range.length == 0) continue;
    if (range.region != 0 || static_cast<uint64_t>(range.offset + range.length) > constants.size) {
      return "the weights are not among the constants";
    }
    encoded.streams[i] = constants.data + range.offset;
    encoded.lengths[i] = range.length;
  }
  // Counting first keeps a short stream from claiming a huge matrix.
  const uint64_t limit = encoded.total_length() * emulator::kMaxWeightsPerByte;
  uint64_t counts[emulator::kMaxWeightStreams] = {};
  for (int decoder = 0; decoder < order.decoders; ++decoder) {
    counts[decoder] = count_weights(order, decoder, limit);
    if (counts[decoder] > limit) return "the stream is too short for the operation";
  }
  matrix.assign(emulator::WeightMatrix::of(order).size(), 0);
  for (int decoder = 0; decoder < order.decoders; ++decoder) {
    std::vector<int16_t> listed(counts[decoder]);
    const char* problem =
        decode_weights(encoded, decoder, listed.data(), listed.size(), matrix.data());
    if (problem != nullptr) return problem;
  }
  return nullptr;
}

uint64_t hash_channel(const emulator::WeightOrder& order, const int16_t* matrix, int channel) {
  const int64_t columns = emulator::WeightMatrix::of(order).columns;
  const bool by_tap = order.traversal == emulator::Traversal::kDepthwise;
  const int16_t* weight = matrix + (by_tap ? channel : channel * columns);
  uint64_t hash = 0;
  for (int64_t i = int64_t{order.height} * order.width * order.inputs; i > 0; --i) {
    hash = (hash ^ hash >> 32 ^ static_cast<uint16_t>(*weight)) * 0x9e3779b97f4a7c15 + 1;
    if (i > 1) weight += by_tap ? columns : 1;
  }
  return hash;
}

}  // namespace

int torch_ethosu_command_code(const char* name) {
  for (const Name& each : kNames) {
    if (std::strcmp(each.text, name) == 0) return each.code;
  }
  return -1;
}

int torch_ethosu_encode_command(uint32_t code, uint64_t value, uint32_t words[2]) {
  const bool two_words = code & emulator::kTwoWords;
  const uint64_t parameter = two_words ? value >> 32 : value;
  if (code > UINT16_MAX || parameter > UINT16_MAX) return 0;
  words[0] = static_cast<uint32_t>(parameter << 16 | code);
  words[1] = static_cast<uint32_t>(value);
  return two_words ? 2 : 1;
}

int torch_ethosu_decode_commands(const void* command_data, size_t size,
                                 torch_ethosu_command* commands, size_t capacity, size_t* count) {
  Listing<torch_ethosu_command> listing{commands, capacity, *count = 0};
  const auto list = [&](auto&, auto&, const Command& command, uint32_t offset, Fault&) {
    const uint64_t parameter = command.parameter;
    const bool two_words = command.code & emulator::kTwoWords;
    listing.add({offset, command.code, two_words ? parameter << 32 | command.payload : parameter});
    return true;
  };
  return for_each_command(command_data, size, list);
}

int torch_ethosu_decode_accesses(const void* command_data, size_t size,
                                 torch_ethosu_access* accesses, size_t capacity, size_t* count) {
  Listing<torch_ethosu_access> listing{accesses, capacity, *count = 0};
  const auto list = [&](auto&, auto& reader, const Command& command, uint32_t offset, Fault&) {
    return with_work(reader, command, [&](const auto& work) {
      for (const emulator::MemoryUse& each : emulator::Footprint(work)) {
        listing.add({offset, static_cast<uint16_t>(each.region), each.use == emulator::Use::kWrite,
                     each.bytes.start, each.bytes.end()});
      }
      return true;
    });
  };
  return for_each_command(command_data, size, list);
}

int torch_ethosu_find_missing_waits(const void* command_data, size_t size,
                                    torch_ethosu_command* waits, size_t capacity, size_t* count) {
  Listing<torch_ethosu_command> listing{waits, capacity, *count = 0};
  emulator::HazardChecker hazards;
  const auto list = [&](auto& npu, auto& reader, const Command& command, uint32_t offset,
                        Fault& fault) {
    if (command.offset == 0) hazards.reset(npu, emulator::Indices::kWhole);
    hazards.wait(command);
    return with_work(reader, command, [&](const auto& work) {
      while (!hazards.start(command, work, fault)) {
        if (hazards.missing_wait() == Action::kStop) return false;
        fault.withdraw();
        const Command wait{Command::Kind::kAct, 0, static_cast<uint16_t>(hazards.missing_wait())};
        hazards.wait(wait);
        listing.add({offset, wait.code, 0});
      }
      return true;
    });
  };
  return for_each_command(command_data, size, list);
}

int torch_ethosu_hash_weights(const void* command_data, size_t size, torch_ethosu_buffer constants,
                              uint64_t* hashes, size_t capacity, size_t* count) {
  Listing<uint64_t> listing{hashes, capacity, *count = 0};
  std::vector<int16_t> matrix;
  const auto list = [&](auto&, auto& reader, const Command& command, uint32_t, Fault& fault) {
    emulator::Operation op;
    if (!command.is_kernel()) return true;
    if (!reader.decode(command, op)) return false;
    using emulator::Kernel;
    if (op.kernel != Kernel::kConvolution && op.kernel != Kernel::kDepthwise) return true;
    const Bytes stored{static_cast<const uint8_t*>(constants.data), constants.size};
    if (const char* problem = decode_matrix(op.weights, stored, matrix)) {
      return fault.raise(emulator::Error::kCorruptWeights, "%s", problem);
    }
    for (int channel = 0; channel < op.weights.order.outputs; ++channel) {
      listing.add(hash_channel(op.weights.order, matrix.data(), channel));
    }
    return true;
  };
  return for_each_command(command_data, size, list);
}
