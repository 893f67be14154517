// The part of the C API that reads and writes commands without running them.
#include <cstring>

#include "runtime/core/cop.h"
#include "runtime/emulator/hazards.h"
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
    {"OFM_HEIGHT_M1", Reg16::kOfmHeight},
    {"OFM_WIDTH_M1", Reg16::kOfmWidth},
    {"OFM_DEPTH_M1", Reg16::kOfmDepth},
    {"OFM_STRIDE_X", Reg48::kOfmStrideX},
    {"OFM_STRIDE_Y", Reg48::kOfmStrideY},
    {"OFM_BLK_WIDTH_M1", Reg16::kOfmBlockWidth},
    {"OFM_BLK_DEPTH_M1", Reg16::kOfmBlockDepth},
    {"KERNEL_STRIDE", Reg16::kKernelStride},
    {"WEIGHT_REGION", Reg16::kWeightRegion},
    {"WEIGHT_BASE", Reg48::kWeightBase},
    {"WEIGHT_LENGTH", Reg48::kWeightLength},
    {"WEIGHT1_BASE", Reg48::kWeight1Base},
    {"WEIGHT1_LENGTH", Reg48::kWeight1Length},
    {"SCALE_REGION", Reg16::kScaleRegion},
    {"SCALE_BASE", Reg48::kScaleBase},
    {"SCALE_LENGTH", Reg48::kScaleLength},
    {"SCALE1_BASE", Reg48::kScale1Base},
    {"SCALE1_LENGTH", Reg48::kScale1Length},
    {"DMA0_SRC_REGION", Reg16::kDmaSourceRegion},
    {"DMA0_SRC", Reg48::kDmaSource},
    {"DMA0_DST_REGION", Reg16::kDmaDestinationRegion},
    {"DMA0_DST", Reg48::kDmaDestination},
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
