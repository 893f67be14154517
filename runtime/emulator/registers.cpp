#include "runtime/emulator/registers.h"

namespace torch_ethosu::emulator {
namespace {

struct OpcodeRange {
  uint16_t first;
  uint16_t last;
};

// These include the registers that only steer timing and buffer layout, which nothing here reads.
constexpr OpcodeRange kU55Reg16[] = {{0x100, 0x105}, {0x107, 0x107}, {0x109, 0x10d}, {0x10f, 0x10f},
                                     {0x111, 0x118}, {0x11a, 0x11c}, {0x11f, 0x129}, {0x12d, 0x12d},
                                     {0x12f, 0x133}, {0x180, 0x181}, {0x185, 0x185}, {0x189, 0x18d},
                                     {0x18f, 0x18f}};
constexpr OpcodeRange kU55Reg48[] = {{0x00, 0x06}, {0x10, 0x16}, {0x20, 0x26},
                                     {0x30, 0x34}, {0x80, 0x86}, {0x90, 0x93}};
constexpr OpcodeRange kU85Reg16[] = {{0x100, 0x105}, {0x107, 0x10c}, {0x10f, 0x10f}, {0x111, 0x118},
                                     {0x11a, 0x11c}, {0x11f, 0x122}, {0x124, 0x134}, {0x180, 0x180},
                                     {0x185, 0x185}, {0x189, 0x18c}, {0x18f, 0x18f}};
constexpr OpcodeRange kU85Reg48[] = {{0x00, 0x06}, {0x10, 0x16}, {0x20, 0x27},
                                     {0x30, 0x39}, {0x80, 0x86}, {0x90, 0x97}};

template <size_t N>
bool contains(const OpcodeRange (&ranges)[N], uint32_t opcode) {
  for (const OpcodeRange& range : ranges) {
    if (opcode <= range.last) return opcode >= range.first;
  }
  return false;
}

}  // namespace

bool Registers::set(uint32_t opcode, uint16_t value) {
  if (!(product_ == Product::kU85 ? contains(kU85Reg16, opcode) : contains(kU55Reg16, opcode))) {
    return false;
  }
  short_[opcode - kFirstReg16] = value;
  return true;
}

bool Registers::set(uint32_t opcode, uint16_t parameter, uint32_t payload) {
  if (!(product_ == Product::kU85 ? contains(kU85Reg48, opcode) : contains(kU55Reg48, opcode))) {
    return false;
  }
  parameter_[opcode] = parameter;
  payload_[opcode] = payload;
  return true;
}

}  // namespace torch_ethosu::emulator
