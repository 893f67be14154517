#include "runtime/emulator/command_reader.h"

namespace torch_ethosu::emulator {
namespace {

constexpr size_t kWordBytes = 4;

}  // namespace

bool CommandReader::fetch(uint32_t& word) {
  if (bytes_ - next_ < kWordBytes) {
    return context_.fault.raise(Error::kTruncatedStream, "the commands end before a STOP");
  }
  word = load<uint32_t>(commands_ + next_);
  next_ += kWordBytes;
  return true;
}

// Null for an action that this NPU does not have.
const char* CommandReader::action_name(Action action) const {
  switch (action) {
    case Action::kStop:
      return "STOP";
    case Action::kIrq:
      return "IRQ";
    case Action::kConv:
      return "CONV";
    case Action::kDepthwise:
      return "DEPTHWISE";
    case Action::kPool:
      return "POOL";
    case Action::kElementwise:
      return "ELEMENTWISE";
    case Action::kResize:
      return is_u85() ? "RESIZE" : nullptr;
    case Action::kDmaStart:
      return "DMA_START";
    case Action::kDmaWait:
      return "DMA_WAIT";
    case Action::kKernelWait:
      return "KERNEL_WAIT";
    case Action::kPmuMask:
      return "PMU_MASK";
  }
  return nullptr;
}

bool CommandReader::next(Command& command) {
  Fault& fault = context_.fault;
  command = {};
  command.offset = next_;
  fault.enter_command("command", next_);
  uint32_t word = 0;
  if (!fetch(word)) return false;
  command.code = bits(word, 15, 0);
  command.parameter = bits(word, 31, 16);
  const uint32_t opcode = bits(word, 13, 0);  // With four reserved bits, which must be zero.
  if (command.code == opcode) {
    if (registers_.set(opcode, command.parameter)) return true;
    if (const char* name = action_name(command.action())) {
      command.kind = Command::Kind::kAct;
      fault.enter_command(name, command.offset);
      return true;
    }
  } else if (command.code == (opcode | kTwoWords)) {
    if (!fetch(command.payload)) return false;
    if (opcode == kBranchOpcode && is_u85()) {
      command.kind = Command::Kind::kBranch;
      fault.enter_command("BRANCH", command.offset);
      return true;
    }
    if (registers_.set(opcode, command.parameter, command.payload)) return true;
  }
  return fault.raise(Error::kUnknownCommand, "this NPU has no command 0x%08lx",
                     static_cast<unsigned long>(word));
}

bool CommandReader::branch(uint32_t target, bool taken) {
  if (target >= bytes_ || target % kWordBytes != 0) {
    return context_.fault.raise(Error::kBadBranch, "byte %ld is not a word of the stream",
                                printable(target));
  }
  if (taken) next_ = target;
  return true;
}

bool CommandReader::decode(const Command& kernel, Operation& op) const {
  const auto decoder = is_u85() ? decode_u85_operation : decode_u55_operation;
  return decoder(context_, kernel.action(), kernel.parameter, op);
}

bool CommandReader::decode(Dma& dma) const {
  return (is_u85() ? decode_u85_dma : decode_u55_dma)(context_, dma);
}

}  // namespace torch_ethosu::emulator
