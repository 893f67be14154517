#include "runtime/emulator/emulator.h"

#include <new>

#include "runtime/emulator/command_reader.h"
#include "runtime/emulator/kernels.h"

namespace torch_ethosu::emulator {
namespace {

// Executes commands in order, each to its end. Waits only matter to the hazard checker.
class Interpreter {
 public:
  Interpreter(Machine& machine, CommandReader& reader, uint64_t max_branches)
      : machine_(machine),
        hazards_(machine.workspace.hazards),
        reader_(reader),
        max_branches_(max_branches) {}

  void run() {
    Command command;
    while (reader_.next(command) && machine_.spend(1) && step(command)) {
    }
  }

 private:
  // Returns false at STOP and after a fault.
  bool step(const Command& command) {
    if (command.kind == Command::Kind::kSet) return true;
    if (command.kind == Command::Kind::kBranch) return branch(command);
    if (command.is_kernel()) {
      Operation op;
      return reader_.decode(command, op) && start(command, op);
    }
    if (command.action() == Action::kDmaStart) {
      Dma dma;
      return reader_.decode(dma) && start(command, dma);
    }
    hazards_.wait(command);
    return command.action() != Action::kStop;
  }

  template <typename Work>
  bool start(const Command& command, const Work& work) {
    return hazards_.start(command, work, machine_.fault) && execute(machine_, work);
  }

  bool branch(const Command& command) {
    const bool taken = !bit(command.parameter, 0) || machine_.result_flag;
    if (!reader_.branch(command.payload, taken)) return false;
    if (taken && ++branches_ > max_branches_) {
      return machine_.fault.raise(Error::kLimitReached, "more than %ld branches were taken",
                                  printable(max_branches_));
    }
    return true;
  }

  Machine& machine_;
  HazardChecker& hazards_;
  CommandReader& reader_;
  uint64_t max_branches_;
  uint64_t branches_ = 0;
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
  workspace_->hazards.reset(npu, Indices::kAsVelaCounts, regions, region_count);
  CommandReader reader(npu, commands, command_bytes, fault);
  Interpreter(machine, reader, limits_.max_branches).run();
  return fault.status();
}

}  // namespace torch_ethosu::emulator
