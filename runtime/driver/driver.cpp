#include <atomic>
#include <cstddef>
#include <cstring>

#include "runtime/core/cop.h"
#include "runtime/driver/bus.h"
#include "runtime/driver/ethosu_driver.h"
#include "runtime/driver/registers.h"

namespace torch_ethosu {
namespace {

using namespace registers;

constexpr int kCommandsIndex = -1;
constexpr int kWeightsRegion = 0;
constexpr int kFastRegion = 2;
constexpr uint32_t kCmdIdle = kCmdMayStopClock | kCmdMayPowerDown;
constexpr uint32_t kCmdBusy = 0;  // Powering down would lose the registers.

// Storage that was declared with either driver's header must suit the other driver.
constexpr size_t kSizeOfArmsDriver = 72;  // On a Cortex-M, in November 2025.
static_assert(sizeof(ethosu_driver) >= kSizeOfArmsDriver);
static_assert(sizeof(void*) != 4 || offsetof(ethosu_driver, spare) <= kSizeOfArmsDriver);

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

uint32_t product_of(void* npu) { return ConfigWord{bus::read(npu, kConfig)}.product(); }

ethosu_bus_settings default_bus_settings(uint32_t product, bool external) {
  if (product == ConfigWord::kU55) return {64, 0, 32, 16};
  if (product == ConfigWord::kU65) return {64, 0, 64, 32};
  return external ? ethosu_bus_settings{256, 0, 64, 32} : ethosu_bus_settings{256, 0, 12, 16};
}

bool is_valid(const ethosu_bus_settings& settings, uint32_t product) {
  constexpr uint32_t kLastMemoryType = 11;
  const uint32_t burst = settings.burst_bytes, most_reads = product == ConfigWord::kU55 ? 32 : 64;
  return (burst == 64 || burst == 128 || burst == 256) && settings.memory_type <= kLastMemoryType &&
         settings.max_reads >= 1 && settings.max_reads <= most_reads && settings.max_writes >= 1 &&
         settings.max_writes <= most_reads / 2;
}

// Sets up one port, which a reset limits to one outstanding transfer.
bool configure_port(void* npu, bool external) {
  const uint32_t product = product_of(npu);
  ethosu_bus_settings settings = default_bus_settings(product, external);
  ethosu_bus_configure(external, &settings);
  if (!is_valid(settings, product)) return false;
  const uint32_t burst = settings.burst_bytes / 128, type = settings.memory_type << 4;
  const uint32_t reads = settings.max_reads - 1, writes = settings.max_writes - 1;
  // Of the four values that ethosu_config_select can return, each port has two.
  const uint32_t first = external ? 2 : 0;
  for (uint32_t i = first; i < first + 2; ++i) {
    if (product == ConfigWord::kU85) {
      bus::write(npu, kMemAttr + 4 * i, type | (external ? kMemAttrExternal : 0));
    } else {
      bus::write(npu, kAxiLimit + 4 * i, burst | type | reads << 16 | writes << 24);
    }
  }
  if (product == ConfigWord::kU85) {
    bus::write(npu, external ? kAxiExt : kAxiSram, reads | writes << 8 | burst << 16);
  }
  return true;
}

// Leaves the NPU powered and ready for a job. Returns 0 or an ethosu_error.
int reset(const ethosu_driver& driver) {
  constexpr int kMaxPolls = 100'000;
  void* const npu = driver.registers;
  bus::write(npu, kReset, driver.protection);
  for (int polls = 0; bus::read(npu, kStatus) & kStatusResetting; ++polls) {
    if (polls == kMaxPolls) return ETHOSU_ERROR_RESET;
  }
  const uint32_t protection = bus::read(npu, kProt) & (kPrivileged | kNonSecure);
  if (bus::read(npu, kId) == 0 || protection != driver.protection) return ETHOSU_ERROR_RESET;
  bus::write(npu, kCmd, kCmdBusy);
  return configure_port(npu, false) && configure_port(npu, true) ? 0 : ETHOSU_ERROR_BUS_SETTINGS;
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

ethosu_memory_mode memory_mode_of_job(const ethosu_driver& driver) {
  const auto chosen = static_cast<ethosu_memory_mode>(driver.memory_mode);
  if (chosen != ETHOSU_DEFAULT_MEMORY_MODE) return chosen;
  const uint32_t product = product_of(driver.registers);
  if (product == ConfigWord::kU55) return ETHOSU_SHARED_SRAM;
  const bool has_fast_region = driver.base_count > kFastRegion && driver.sizes[kFastRegion] != 0;
  return product == ConfigWord::kU65 || has_fast_region ? ETHOSU_DEDICATED_SRAM : ETHOSU_SRAM_ONLY;
}

// Returns the value for QCONFIG, or for a region's field of REGIONCFG.
uint32_t port_of(const ethosu_driver& driver, uint64_t npu_address, int index) {
  const unsigned int selected = ethosu_config_select(npu_address, index);
  if (selected != ETHOSU_PORT_OF_MEMORY_MODE) return selected & 3;
  const ethosu_memory_mode mode = memory_mode_of_job(driver);
  if (index == kCommandsIndex) return mode == ETHOSU_SRAM_ONLY ? 1 : 2;
  if (index == kWeightsRegion) return mode == ETHOSU_SRAM_ONLY ? 1 : 3;
  if (index == kFastRegion) return 1;
  return mode == ETHOSU_DEDICATED_SRAM ? 2 : 0;
}

// A caller that does not know how much fast memory its stream uses passes a size of zero.
size_t usable_size(const ethosu_driver& driver, int region) {
  const bool unknown =
      region == kFastRegion && driver.fast_memory != 0 && driver.sizes[region] == 0;
  return unknown ? driver.fast_memory_size : driver.sizes[region];
}

void start(const ethosu_driver& driver, Bytes commands) {
  void* const npu = driver.registers;
  const uint64_t queue =
      ethosu_address_remap(reinterpret_cast<uintptr_t>(commands.data), kCommandsIndex);
  write_address(npu, kQueueBase, queue);
  bus::write(npu, kQueueSize, static_cast<uint32_t>(commands.size));
  bus::write(npu, kQueueConfig, port_of(driver, queue, kCommandsIndex));
  uint32_t ports = 0;
  for (int i = 0; i < driver.base_count; ++i) {
    const uint64_t base = ethosu_address_remap(driver.bases[i], i);
    write_address(npu, kBasePointers + 8 * i, base);
    bus::declare_region_size(npu, i, usable_size(driver, i));
    ports |= port_of(driver, base, i) << 2 * i;
  }
  bus::write(npu, kRegionConfig, ports);
  bus::write(npu, kCmd, kCmdBusy | kCmdStart);
}

#ifdef ETHOSU_PER_BUFFER_CACHE_HOOKS

// Skips an unused region, as these hooks take a null pointer to mean the whole cache.
void call_hook(void (*hook)(uint32_t*, size_t), uint64_t address, size_t size) {
  if (address != 0 && size != 0) {
    hook(reinterpret_cast<uint32_t*>(static_cast<uintptr_t>(address)), size);
  }
}

void flush_cache(Bytes commands, const uint64_t* bases, const size_t* sizes, int count) {
  call_hook(ethosu_flush_dcache, reinterpret_cast<uintptr_t>(commands.data), commands.size);
  for (int i = 0; i < count; ++i) call_hook(ethosu_flush_dcache, bases[i], sizes[i]);
}

void invalidate_cache(const uint64_t* bases, const size_t* sizes, int count) {
  for (int i = kWeightsRegion + 1; i < count; ++i) {
    call_hook(ethosu_invalidate_dcache, bases[i], sizes[i]);
  }
}

#else

void flush_cache(Bytes /*commands*/, const uint64_t* bases, const size_t* sizes, int count) {
  ethosu_flush_dcache(bases, sizes, count);
}

void invalidate_cache(const uint64_t* bases, const size_t* sizes, int count) {
  ethosu_invalidate_dcache(bases, sizes, count);
}

#endif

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
  std::memset(driver, 0, offsetof(ethosu_driver, spare));
  driver->registers = base_address;
  driver->fast_memory = reinterpret_cast<uintptr_t>(fast_memory);
  driver->fast_memory_size = fast_memory_size;
  driver->protection = (privileged ? kPrivileged : 0) | (secure ? 0 : kNonSecure);
  if (const int error = reset(*driver)) return error;
  bus::write(base_address, kCmd, kCmdIdle);
  const DriversLock lock;
  driver->next = g_drivers;
  g_drivers = driver;
  return 0;
}

void ethosu_deinit(ethosu_driver* driver) { unlist(driver); }

void ethosu_set_memory_mode(ethosu_driver* driver, ethosu_memory_mode mode) {
  driver->memory_mode = static_cast<uint8_t>(mode);
}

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
  if (base_count > kFastRegion && bases[kFastRegion] == 0 && sizes[kFastRegion] != 0) {
    return ETHOSU_ERROR_FAST_MEMORY;
  }
  if (!is_npu_aligned(stream.commands.data)) return ETHOSU_ERROR_ALIGNMENT;
  for (int i = 0; i < base_count; ++i) {
    if (bases[i] % kNpuAlignment != 0) return ETHOSU_ERROR_ALIGNMENT;
  }

  flush_cache(stream.commands, bases, sizes, base_count);
  if (const int error = reset(*driver)) return error;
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
  invalidate_cache(driver->bases, driver->sizes, driver->base_count);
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

#ifdef ETHOSU_PER_BUFFER_CACHE_HOOKS
[[gnu::weak]] void ethosu_flush_dcache(uint32_t*, size_t) {}
[[gnu::weak]] void ethosu_invalidate_dcache(uint32_t*, size_t) {}
#else
[[gnu::weak]] void ethosu_flush_dcache(const uint64_t*, const size_t*, int) {}
[[gnu::weak]] void ethosu_invalidate_dcache(const uint64_t*, const size_t*, int) {}
#endif
[[gnu::weak]] void ethosu_inference_begin(ethosu_driver*, void*) {}
[[gnu::weak]] void ethosu_inference_end(ethosu_driver*, void*) {}
[[gnu::weak]] uint64_t ethosu_address_remap(uint64_t address, int) { return address; }
[[gnu::weak]] unsigned int ethosu_config_select(uint64_t, int) {
  return ETHOSU_PORT_OF_MEMORY_MODE;
}
[[gnu::weak]] void ethosu_bus_configure(bool, ethosu_bus_settings*) {}

}  // extern "C"
}  // namespace torch_ethosu
