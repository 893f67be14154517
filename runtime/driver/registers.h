// The NPU's control registers, as byte offsets and bits. The three products share most of them.
#pragma once

#include <cstdint>

namespace torch_ethosu::registers {

constexpr uint32_t kId = 0x00;
constexpr uint32_t kStatus = 0x04;
constexpr uint32_t kCmd = 0x08;
constexpr uint32_t kReset = 0x0c;
constexpr uint32_t kQueueBase = 0x10;  // Two words, low first.
constexpr uint32_t kQueueRead = 0x18;
constexpr uint32_t kQueueConfig = 0x1c;
constexpr uint32_t kQueueSize = 0x20;
constexpr uint32_t kProt = 0x24;
constexpr uint32_t kConfig = 0x28;
constexpr uint32_t kRegionConfig = 0x3c;  // Two bits for each region.
constexpr uint32_t kAxiLimit = 0x40;      // U55 and U65: four words.
constexpr uint32_t kMemAttr = 0x40;       // U85: four words.
constexpr uint32_t kAxiSram = 0x50;       // U85
constexpr uint32_t kAxiExt = 0x54;        // U85
constexpr uint32_t kBasePointers = 0x80;  // Two words for each region, low first.
constexpr uint32_t kControlEnd = 0xc0;

// The performance monitor, and its registers from there.
constexpr uint32_t kU55Pmu = 0x180;  // And the U65's.
constexpr uint32_t kU85Pmu = 0x1180;
constexpr uint32_t kPmuControl = 0x00;
constexpr uint32_t kPmuEnableCounters = 0x04;
constexpr uint32_t kPmuCycles = 0x20;       // 48 bits in two words, low first.
constexpr uint32_t kPmuCycleEvents = 0x28;  // What starts the count, and from bit 16 what stops it.

constexpr uint32_t kStatusRunning = 1 << 0;
constexpr uint32_t kStatusIrqRaised = 1 << 1;
constexpr uint32_t kStatusBusError = 1 << 2;
constexpr uint32_t kStatusResetting = 1 << 3;
constexpr uint32_t kStatusParseError = 1 << 4;
constexpr uint32_t kStatusEndReached = 1 << 5;
constexpr uint32_t kStatusWeightFault = 1 << 7;  // U55 and U65
constexpr uint32_t kStatusEccFault = 1 << 8;
constexpr uint32_t kStatusBranchFault = 1 << 9;  // U85

constexpr uint32_t kCmdStart = 1 << 0;
constexpr uint32_t kCmdClearIrq = 1 << 1;
constexpr uint32_t kCmdMayStopClock = 1 << 2;
constexpr uint32_t kCmdMayPowerDown = 1 << 3;

constexpr uint32_t kMemAttrExternal = 1 << 2;  // U85: use the external port.

// In RESET, and in PROT once the reset is over.
constexpr uint32_t kPrivileged = 1 << 0;
constexpr uint32_t kNonSecure = 1 << 1;

}  // namespace torch_ethosu::registers
