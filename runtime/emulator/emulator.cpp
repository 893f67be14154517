#include "runtime/emulator/emulator.h"

#include <new>

#include "runtime/emulator/decode.h"
#include "runtime/emulator/kernels.h"

namespace torch_ethosu::emulator {
namespace {

constexpr size_t kWordBytes = 4;

// Executes commands in order, each to its end. That leaves nothing for waits to do.
class Interpreter {
 public:
  Interpreter(const NpuConfig& npu, Machine& machine, const uint8_t* commands, size_t bytes,
              uint64_t max_branches)
      : machine_(machine),
        fault_(machine.fault),
        registers_(npu.product),
        context_{npu, registers_, fault_},
        commands_(commands),
        bytes_(bytes),
        max_branches_(max_branches) {}

  void run() {
    while (step()) {
    }
  }

 private:
  bool is_u85() const { return context_.npu.product == Product::kU85; }

  bool fetch(uint32_t& word) {
    if (bytes_ - next_ < kWordBytes) {
      return fault_.raise(Error::kTruncatedStream, "the commands end before a STOP");
    }
    word = load<uint32_t>(commands_ + next_);
    next_ += kWordBytes;
    return true;
  }

  // Returns false at STOP and after a fault.
  bool step() {
    offset_ = next_;
    name("command");
    uint32_t word = 0;
    if (!fetch(word) || !machine_.spend(1)) return false;
    const uint32_t opcode = bits(word, 13, 0);  // With four reserved bits, which must be zero.
    const uint32_t parameter = bits(word, 31, 16);
    switch (bits(word, 15, 14)) {
      case 0:
        return registers_.set(opcode, parameter) ||
               act(static_cast<Action>(opcode), parameter, word);
      case 1: {
        uint32_t payload = 0;
        if (!fetch(payload)) return false;
        if (opcode == kBranchOpcode && is_u85()) return branch(bit(parameter, 0), payload);
        return registers_.set(opcode, parameter, payload) || unknown(word);
      }
      default:
        return unknown(word);
    }
  }

  bool act(Action action, uint32_t parameter, uint32_t word) {
    switch (action) {
      case Action::kStop:
        return false;
      case Action::kIrq:
      case Action::kDmaWait:
      case Action::kKernelWait:
      case Action::kPmuMask:
        return true;
      case Action::kConv:
        return operate("CONV", action, parameter);
      case Action::kDepthwise:
        return operate("DEPTHWISE", action, parameter);
      case Action::kPool:
        return operate("POOL", action, parameter);
      case Action::kElementwise:
        return operate("ELEMENTWISE", action, parameter);
      case Action::kResize:
        return is_u85() ? operate("RESIZE", action, parameter) : unknown(word);
      case Action::kDmaStart:
        return copy();
    }
    return unknown(word);
  }

  bool operate(const char* command, Action action, uint32_t parameter) {
    name(command);
    Operation op;
    const auto decode = is_u85() ? decode_u85_operation : decode_u55_operation;
    return decode(context_, action, parameter, op) && execute(machine_, op);
  }

  bool copy() {
    name("DMA_START");
    Dma dma;
    const auto decode = is_u85() ? decode_u85_dma : decode_u55_dma;
    return decode(context_, dma) && execute(machine_, dma);
  }

  bool branch(bool conditional, uint32_t target) {
    name("BRANCH");
    if (target >= bytes_ || target % kWordBytes != 0) {
      return fault_.raise(Error::kBadBranch, "byte %ld is not a word of the stream",
                          printable(target));
    }
    if (conditional && !machine_.result_flag) return true;
    if (++branches_ > max_branches_) {
      return fault_.raise(Error::kLimitReached, "more than %ld branches were taken",
                          printable(max_branches_));
    }
    next_ = target;
    return true;
  }

  bool unknown(uint32_t word) {
    return fault_.raise(Error::kUnknownCommand, "this NPU has no command 0x%08lx",
                        static_cast<unsigned long>(word));
  }

  void name(const char* command) { fault_.enter_command(command, offset_); }

  Machine& machine_;
  Fault& fault_;
  Registers registers_;
  DecodeContext context_;
  const uint8_t* commands_;
  size_t bytes_;
  uint64_t max_branches_;
  uint64_t branches_ = 0;
  size_t offset_ = 0;
  size_t next_ = 0;
};

}  // namespace

NpuConfig NpuConfig::from_config_word(uint32_t word) {
  return {static_cast<Product>(bits(word, 31, 28)), uint32_t{1} << bits(word, 3, 0)};
}

bool NpuConfig::valid() const {
  if ((macs & (macs - 1)) != 0) return false;
  switch (product) {
    case Product::kU55:
      return macs >= 32 && macs <= 256;
    case Product::kU65:
      return macs >= 256 && macs <= 512;
    case Product::kU85:
      return macs >= 128 && macs <= 2048;
  }
  return false;
}

Emulator::Emulator(Allocator& allocator, const Limits& limits)
    : allocator_(allocator), limits_(limits) {}

Emulator::~Emulator() {
  if (workspace_ == nullptr) return;
  workspace_->~Workspace();
  allocator_.release(workspace_, sizeof(Workspace));
}

Status Emulator::run(const NpuConfig& npu, const void* commands, size_t command_bytes,
                     const Region* regions, size_t region_count) {
  Fault fault;
  if (!npu.valid()) {
    fault.raise(Error::kUnknownNpu, "no NPU is product %d with %ld MACs",
                static_cast<int>(npu.product), printable(npu.macs));
    return fault.status();
  }
  if (workspace_ == nullptr) {
    void* memory = allocator_.allocate(sizeof(Workspace));
    if (memory == nullptr) {
      fault.out_of_memory(sizeof(Workspace));
      return fault.status();
    }
    workspace_ = new (memory) Workspace(allocator_, limits_.max_cache_bytes);
  }
  Machine machine(*workspace_, fault, regions, region_count, limits_.max_work);
  Interpreter(npu, machine, static_cast<const uint8_t*>(commands), command_bytes,
              limits_.max_branches)
      .run();
  return fault.status();
}

}  // namespace torch_ethosu::emulator
