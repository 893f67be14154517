#include <atomic>

#include "runtime/core/cop.h"
#include "runtime/driver/bus.h"
#include "runtime/driver/ethosu_driver.h"
#include "runtime/driver/registers.h"

namespace torch_ethosu {
namespace {

using namespace registers;

constexpr int kCommandsIndex = -1;
constexpr int kFastRegion = 2;
constexpr uint32_t kCmdIdle = kCmdMayStopClock | kCmdMayPowerDown;
constexpr uint32_t kCmdBusy = 0;  // Powering down would lose the registers.

ethosu_driver* g_drivers = nullptr;
std::atomic_flag g_drivers_locked = ATOMIC_FLAG_INIT;

// Guards the list and the `reserved` fields, for a few instructions at a time.
struct DriversLock {
  DriversLock() {
    while (g_drivers_locked.test_and_set(std::memory_order_acquire)) {
    }
  }
  ~DriversLock() { g_drivers_locked.clear(std::memory_order_release); }
};

void unlist(ethosu_driver* driver) {
  const DriversLock lock;
  ethosu_driver** link = &g_drivers;
  while (*link != nullptr && *link != driver) link = &(*link)->next;
  if (*link != nullptr) *link = driver->next;
}

void write_address(void* npu, uint32_t offset, uint64_t address) {
  bus::write(npu, offset, static_cast<uint32_t>(address));
  bus::write(npu, offset + 4, static_cast<uint32_t>(address >> 32));
}

// Allows as many outstanding transfers as the fields hold; after a reset they allow one.
void set_bus_limits(void* npu) {
  const uint32_t product = ConfigWord{bus::read(npu, kConfig)}.product();
  if (product == ConfigWord::kU85) {
    constexpr uint32_t kExternalPort = 1 << 2, kOutstanding = 63 | 31 << 8, kBurst128 = 1 << 16;
    for (uint32_t i = 0; i < 4; ++i) bus::write(npu, kMemAttr + 4 * i, i < 2 ? 0 : kExternalPort);
    bus::write(npu, kAxiSram, kOutstanding);
    bus::write(npu, kAxiExt, kOutstanding | kBurst128);
  } else {
    const uint32_t reads = product == ConfigWord::kU55 ? 32 : 64, writes = reads / 2;
    for (uint32_t i = 0; i < 4; ++i) {
      bus::write(npu, kAxiLimit + 4 * i, (reads - 1) << 16 | (writes - 1) << 24);
    }
  }
}

// Leaves the NPU powered and ready for a job.
bool reset(const ethosu_driver& driver) {
  constexpr int kMaxPolls = 100'000;
  void* const npu = driver.registers;
  bus::write(npu, kReset, driver.protection);
  for (int polls = 0; bus::read(npu, kStatus) & kStatusResetting; ++polls) {
    if (polls == kMaxPolls) return false;
  }
  const uint32_t protection = bus::read(npu, kProt) & (kPrivileged | kNonSecure);
  if (bus::read(npu, kId) == 0 || protection != driver.protection) return false;
  bus::write(npu, kCmd, kCmdBusy);
  set_bus_limits(npu);
  return true;
}

bool can_run(void* npu, const CommandStream& stream) {
  constexpr uint32_t kProductMacsAndVersion = 0xf00000ff, kU85Ports = 0x700, kCustomDma = 1 << 27;
  const uint32_t config = bus::read(npu, kConfig), id = bus::read(npu, kId);
  uint32_t must_match = kProductMacsAndVersion | (stream.config.bits & kCustomDma);
  if (stream.config.product() == ConfigWord::kU85) must_match |= kU85Ports;
  const auto major = [](uint32_t word) { return word >> 28; };
  const auto minor = [](uint32_t word) { return word >> 20 & 0xff; };
  return ((config ^ stream.config.bits) & must_match) == 0 && major(id) == major(stream.id) &&
         minor(id) >= minor(stream.id);
}

void start(const ethosu_driver& driver, Bytes commands) {
  void* const npu = driver.registers;
  const uint64_t queue = reinterpret_cast<uintptr_t>(commands.data);
  write_address(npu, kQueueBase, ethosu_address_remap(queue, kCommandsIndex));
  bus::write(npu, kQueueSize, static_cast<uint32_t>(commands.size));
  bus::write(npu, kQueueConfig, ethosu_config_select(queue, kCommandsIndex) & 3);
  uint32_t ports = 0;
  for (int i = 0; i < driver.base_count; ++i) {
    write_address(npu, kBasePointers + 8 * i, ethosu_address_remap(driver.bases[i], i));
    bus::declare_region_size(npu, i, driver.sizes[i]);
    ports |= (ethosu_config_select(driver.bases[i], i) & 3) << 2 * i;
  }
  bus::write(npu, kRegionConfig, ports);
  bus::write(npu, kCmd, kCmdBusy | kCmdStart);
}

int result_of(uint32_t status) {
  if (status & kStatusBusError) return ETHOSU_ERROR_BUS;
  if (status & kStatusEccFault) return ETHOSU_ERROR;
  constexpr uint32_t kRejected = kStatusParseError | kStatusWeightFault | kStatusBranchFault;
  return (status & kRejected) || !(status & kStatusEndReached) ? ETHOSU_ERROR_COMMAND : 0;
}

}  // namespace

extern "C" {

int ethosu_init(ethosu_driver* driver, void* base_address, const void* fast_memory,
                size_t fast_memory_size, uint32_t secure, uint32_t privileged) {
  unlist(driver);  // A second call must not tie the list into a loop.
  *driver = ethosu_driver();
  driver->registers = base_address;
  driver->fast_memory = reinterpret_cast<uintptr_t>(fast_memory);
  driver->fast_memory_size = fast_memory_size;
  driver->protection = (privileged ? kPrivileged : 0) | (secure ? 0 : kNonSecure);
  if (!reset(*driver)) return ETHOSU_ERROR_RESET;
  bus::write(base_address, kCmd, kCmdIdle);
  const DriversLock lock;
  driver->next = g_drivers;
  g_drivers = driver;
  return 0;
}

void ethosu_deinit(ethosu_driver* driver) { unlist(driver); }

void ethosu_irq_handler(ethosu_driver* driver) {
  void* const npu = driver->registers;
  bus::write(npu, kCmd, (bus::read(npu, kCmd) & kCmdIdle) | kCmdClearIrq);
  // A stream may also raise the interrupt on its way.
  const uint32_t status = bus::read(npu, kStatus);
  constexpr uint32_t kFaults = kStatusBusError | kStatusParseError | kStatusWeightFault |
                               kStatusEccFault | kStatusBranchFault;
  if (!(status & kStatusRunning) || (status & (kStatusEndReached | kFaults))) {
    driver->stopped = true;
    bus::wake();
  }
}

ethosu_driver* ethosu_reserve_driver() {
  for (;; bus::sleep()) {
    const DriversLock lock;
    if (g_drivers == nullptr) return nullptr;
    for (ethosu_driver* driver = g_drivers; driver != nullptr; driver = driver->next) {
      if (!driver->reserved) {
        driver->reserved = true;
        return driver;
      }
    }
  }
}

void ethosu_release_driver(ethosu_driver* driver) {
  if (driver == nullptr) return;
  const DriversLock lock;
  driver->reserved = false;
  bus::wake();
}

int ethosu_invoke_async(ethosu_driver* driver, const void* command_data, int command_data_size,
                        uint64_t* bases, const size_t* sizes, int base_count, void* user_arg) {
  if (driver->has_job || base_count < 0 || base_count > ETHOSU_REGION_COUNT) return ETHOSU_ERROR;
  CommandStream stream;
  const Bytes container{static_cast<const uint8_t*>(command_data),
                        static_cast<size_t>(command_data_size)};
  if (command_data_size < 0 || !read_cop(container, stream).ok()) return ETHOSU_ERROR_COMMAND_DATA;
  if (!can_run(driver->registers, stream)) return ETHOSU_ERROR_WRONG_NPU;
  if (driver->fast_memory != 0 && base_count > kFastRegion) {
    if (sizes[kFastRegion] > driver->fast_memory_size) return ETHOSU_ERROR_FAST_MEMORY;
    bases[kFastRegion] = driver->fast_memory;
  }
  if (!is_npu_aligned(stream.commands.data)) return ETHOSU_ERROR_ALIGNMENT;
  for (int i = 0; i < base_count; ++i) {
    if (bases[i] % kNpuAlignment != 0) return ETHOSU_ERROR_ALIGNMENT;
  }

  ethosu_flush_dcache(bases, sizes, base_count);
  if (!reset(*driver)) return ETHOSU_ERROR_RESET;
  driver->has_job = true;
  driver->stopped = false;
  driver->bases = bases;
  driver->sizes = sizes;
  driver->base_count = base_count;
  driver->user_arg = user_arg;
  ethosu_inference_begin(driver, user_arg);
  start(*driver, stream.commands);
  return 0;
}

int ethosu_wait(ethosu_driver* driver, bool block) {
  if (!driver->has_job) return ETHOSU_ERROR_NO_JOB;
  while (!driver->stopped) {
    if (!block) return 1;
    bus::sleep();
  }
  const int result = result_of(bus::read(driver->registers, kStatus));
  ethosu_invalidate_dcache(driver->bases, driver->sizes, driver->base_count);
  ethosu_inference_end(driver, driver->user_arg);
  if (result != 0) reset(*driver);  // Only a reset clears a fault.
  bus::write(driver->registers, kCmd, kCmdIdle);
  driver->has_job = false;
  return result;
}

int ethosu_invoke_v3(ethosu_driver* driver, const void* command_data, int command_data_size,
                     uint64_t* bases, const size_t* sizes, int base_count, void* user_arg) {
  const int result = ethosu_invoke_async(driver, command_data, command_data_size, bases, sizes,
                                         base_count, user_arg);
  return result != 0 ? result : ethosu_wait(driver, true);
}

[[gnu::weak]] void ethosu_flush_dcache(const uint64_t*, const size_t*, int) {}
[[gnu::weak]] void ethosu_invalidate_dcache(const uint64_t*, const size_t*, int) {}
[[gnu::weak]] void ethosu_inference_begin(ethosu_driver*, void*) {}
[[gnu::weak]] void ethosu_inference_end(ethosu_driver*, void*) {}
[[gnu::weak]] uint64_t ethosu_address_remap(uint64_t address, int) { return address; }

[[gnu::weak]] unsigned int ethosu_config_select(uint64_t, int index) {
  if (index == kCommandsIndex) return 2;
  if (index == 0) return 3;
  return index == kFastRegion ? 1 : 0;
}

}  // extern "C"
}  // namespace torch_ethosu
