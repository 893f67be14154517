// Splits a stream into commands, and keeps the registers that they set.
#pragma once

#include "runtime/emulator/decode.h"

namespace torch_ethosu::emulator {

struct Command {
  enum class Kind : uint8_t { kSet, kAct, kBranch };

  Kind kind = Kind::kSet;
  size_t offset = 0;  // In bytes from the first command.
  uint16_t code = 0;  // The low half of the first word: the opcode, and whether a second follows.
  uint16_t parameter = 0;
  uint32_t payload = 0;  // The second word, if there is one.

  Action action() const { return static_cast<Action>(code); }
  // Whether it starts a convolution, pool, elementwise operation or resize.
  bool is_kernel() const {
    return kind == Kind::kAct && action() >= Action::kConv && action() <= Action::kResize;
  }
};

// Every method that returns false has raised a fault, which names the command last read.
class CommandReader {
 public:
  CommandReader(const NpuConfig& npu, const void* commands, size_t bytes, Fault& fault)
      : registers_(npu.product),
        context_{npu, registers_, fault},
        commands_(static_cast<const uint8_t*>(commands)),
        bytes_(bytes) {}

  // Reads the next command. One that sets a register has done so on return.
  bool next(Command& command);
  bool at_end() const { return next_ == bytes_; }
  // Continues at a branch's target if `taken`. The target is checked in either case.
  bool branch(uint32_t target, bool taken);

  // What the kernel or DMA just read asks for, given the registers.
  bool decode(const Command& kernel, Operation& op) const;
  bool decode(Dma& dma) const;

 private:
  bool is_u85() const { return context_.npu.product == Product::kU85; }
  bool fetch(uint32_t& word);
  const char* action_name(Action action) const;

  Registers registers_;
  DecodeContext context_;
  const uint8_t* commands_;
  size_t bytes_;
  size_t next_ = 0;
};

}  // namespace torch_ethosu::emulator
