#include "runtime/driver/emulated_npu.h"

#include <cstring>

#include "runtime/driver/bus.h"

namespace torch_ethosu {
namespace {

using namespace registers;

// The CONFIG register of each NPU, from the U55-32 to the U85-2048.
constexpr ConfigWord kNpus[] = {{0x00001005}, {0x00001006}, {0x00001807}, {0x00003008},
                                {0x10003008}, {0x10006009}, {0x20000117}, {0x20000118},
                                {0x20001119}, {0x2000251a}, {0x2000261b}};
constexpr ConfigWord kU55With128Macs = kNpus[2];
constexpr uint32_t kU55Id = 0x10066001, kU85Id = 0x20007000;

uint32_t status_bits(emulator::Error error, bool is_u85) {
  switch (error) {
    case emulator::Error::kOk:
      return kStatusEndReached;
    case emulator::Error::kOutOfBounds:
    case emulator::Error::kReadOnlyRegion:
      return kStatusBusError;
    case emulator::Error::kCorruptWeights:
      return is_u85 ? kStatusParseError : kStatusWeightFault;
    case emulator::Error::kBadBranch:
      return kStatusBranchFault;
    default:
      return kStatusParseError;
  }
}

}  // namespace

EmulatedNpu::EmulatedNpu(emulator::Allocator& allocator, Interrupt interrupt, void* context,
                         const emulator::Limits& limits)
    : emulator_(allocator, limits), interrupt_(interrupt), context_(context) {
  at(kConfig) = kU55With128Macs.bits;
  at(kId) = kU55Id;
}

Status EmulatedNpu::become(ConfigWord wanted) {
  for (const ConfigWord npu : kNpus) {
    if (npu.product() == wanted.product() && npu.log2_macs() == wanted.log2_macs()) {
      at(kConfig) = npu.bits;
      at(kId) = npu.product() == ConfigWord::kU85 ? kU85Id : kU55Id;
      return {};
    }
  }
  return {Cause::kWrongNpu, "no Ethos-U55, U65 or U85 has that configuration"};
}

uint32_t EmulatedNpu::read(uint32_t offset) const {
  return offset < kControlEnd ? words_[offset / 4] : 0;  // The emulator counts no cycles.
}

void EmulatedNpu::write(uint32_t offset, uint32_t value) {
  switch (offset) {
    case kId:
    case kStatus:
    case kQueueRead:
    case kProt:
    case kConfig:
      break;  // Read-only.
    case kReset:
      reset(value & (kPrivileged | kNonSecure));
      break;
    case kCmd:
      at(kCmd) = value & (kCmdMayStopClock | kCmdMayPowerDown);
      if (value & kCmdClearIrq) at(kStatus) &= ~kStatusIrqRaised;
      if (value & kCmdStart) run();
      break;
    default:
      if (offset < kControlEnd) at(offset) = value;
  }
}

// Keeps all 64 bits, where an NPU keeps 32 or 40, so that host pointers fit.
uint8_t* EmulatedNpu::address_at(uint32_t offset) const {
  const uint64_t address = read(offset) | uint64_t{read(offset + 4)} << 32;
  return reinterpret_cast<uint8_t*>(static_cast<uintptr_t>(address));
}

void EmulatedNpu::reset(uint32_t protection) {
  const uint32_t id = at(kId), config = at(kConfig);
  std::memset(words_, 0, sizeof words_);
  std::memset(region_sizes_, 0, sizeof region_sizes_);
  at(kId) = id;
  at(kConfig) = config;
  at(kProt) = protection;
  at(kCmd) = kCmdMayStopClock | kCmdMayPowerDown;
}

void EmulatedNpu::run() {
  emulator::Region regions[emulator::kMaxRegions];
  for (uint32_t i = 0; i < emulator::kMaxRegions; ++i) {
    uint8_t* const base = address_at(kBasePointers + 8 * i);
    regions[i] = {base, base != nullptr ? region_sizes_[i] : 0, i != 0};
  }
  const auto npu = emulator::NpuConfig::from_config_word(at(kConfig));
  last_job_ =
      emulator_.run(npu, address_at(kQueueBase), at(kQueueSize), regions, emulator::kMaxRegions);
  at(kQueueRead) = last_job_.ok() ? at(kQueueSize) : static_cast<uint32_t>(last_job_.offset);
  at(kStatus) =
      kStatusIrqRaised | status_bits(last_job_.error, npu.product == emulator::Product::kU85);
  interrupt_(context_);
}

void fill_with_noise(MutableBytes memory) {
  uint64_t state = 0;  // The same on every run, so that a failure repeats.
  for (size_t at = 0; at < memory.size; at += 8) {
    state += 0x9e3779b97f4a7c15;
    const uint64_t noise = (state ^ state >> 29) * 0xbf58476d1ce4e5b9;
    if (memory.size - at >= 8) {
      std::memcpy(memory.data + at, &noise, 8);
    } else {
      std::memcpy(memory.data + at, &noise, memory.size - at);
    }
  }
}

namespace bus {

uint32_t read(void* npu, uint32_t offset) { return static_cast<EmulatedNpu*>(npu)->read(offset); }

void write(void* npu, uint32_t offset, uint32_t value) {
  static_cast<EmulatedNpu*>(npu)->write(offset, value);
}

void declare_region_size(void* npu, int region, size_t size) {
  static_cast<EmulatedNpu*>(npu)->set_region_size(region, size);
}

void sleep() {}
void wake() {}

}  // namespace bus
}  // namespace torch_ethosu
