// What the driver writes to a real NPU, which takes its time and may misbehave. Offsets and values
// are spelled out, as the emulated NPU shares registers.h and would not notice a mistake in it.

#include <cstddef>
#include <cstring>
#include <map>
#include <tuple>

#include "check.h"
#include "handmade.h"
#include "runtime/driver/bus.h"
#include "runtime/driver/cycle_counter.h"
#include "runtime/driver/ethosu_driver.h"

using namespace handmade;

struct ScriptedNpu {
  explicit ScriptedNpu(uint32_t config) : command_data(to_data(cop1({kStop}, config))) {
    at[0x00] = id_for(config);
    at[0x28] = config;
  }
  ~ScriptedNpu() { ethosu_deinit(&driver); }

  int init(uint32_t secure = 1) { return ethosu_init(&driver, this, nullptr, 0, secure, 1); }
  int start() {
    return ethosu_invoke_async(&driver, command_data.data(), static_cast<int>(command_data.size()),
                               bases, sizes, 3, &events);
  }
  void interrupt(uint32_t status) {
    at[0x04] = status | 2;
    ethosu_irq_handler(&driver);
  }

  std::map<uint32_t, uint32_t> at;
  uint32_t status_after_reset = 0, forced_protection = 0;
  std::string events;
  ethosu_driver driver{};
  Data command_data;
  uint64_t bases[3] = {0x70000000, 0x1231000010, 0};
  size_t sizes[3] = {16, 16, 0};
};

static std::string* g_events = nullptr;
static unsigned int (*g_select)(uint64_t address) = nullptr;
static void (*g_configure)(bool external, ethosu_bus_settings* settings) = nullptr;

namespace torch_ethosu::bus {

uint32_t read(void* npu, uint32_t offset) { return static_cast<ScriptedNpu*>(npu)->at[offset]; }

void write(void* address, uint32_t offset, uint32_t value) {
  ScriptedNpu& npu = *static_cast<ScriptedNpu*>(address);
  g_events = &npu.events;
  npu.at[offset] = value;
  if (offset == 0x0c) {
    npu.events += "reset ";
    npu.at[0x04] = npu.status_after_reset;
    npu.at[0x24] = value | npu.forced_protection;
  }
  if (offset == 0x08 && (value & 1)) {
    npu.events += "start ";
    npu.at[0x04] = 1;
  }
  if (offset == 0x08 && (value & 2)) npu.at[0x04] &= ~2u;
}

void declare_region_size(void*, int, size_t) {}
void sleep() { std::abort(); }  // No test blocks, as nothing would wake it.
void wake() {}

}  // namespace torch_ethosu::bus

extern "C" {
void ethosu_flush_dcache(const uint64_t*, const size_t*, int) { *g_events += "flush "; }
void ethosu_invalidate_dcache(const uint64_t*, const size_t*, int) { *g_events += "invalidate "; }
void ethosu_inference_begin(ethosu_driver*, void* log) {
  *static_cast<std::string*>(log) += "begin ";
}
void ethosu_inference_end(ethosu_driver*, void* log) { *static_cast<std::string*>(log) += "end "; }
uint64_t ethosu_address_remap(uint64_t address, int index) {
  if (index < 0) return 0x5000;
  return address >> 28 == 2 ? address + 0x30000000 : address;  // A TCM, and its global alias.
}
unsigned int ethosu_config_select(uint64_t address, int) {
  return g_select != nullptr ? g_select(address) : ETHOSU_PORT_OF_MEMORY_MODE;
}
void ethosu_bus_configure(bool external, ethosu_bus_settings* settings) {
  if (g_configure != nullptr) g_configure(external, settings);
}
}

TEST(a_job_from_start_to_end) {
  ScriptedNpu npu(kU55);
  CHECK(npu.init() == 0 && npu.at[0x0c] == 1);
  CHECK(ethosu_wait(&npu.driver, false) == ETHOSU_ERROR_NO_JOB);
  CHECK(npu.start() == 0);
  CHECK(npu.at[0x10] == 0x5000 && npu.at[0x14] == 0 && npu.at[0x20] == 4 && npu.at[0x1c] == 2);
  CHECK(npu.at[0x80] == 0x70000000 && npu.at[0x88] == 0x31000010 && npu.at[0x8c] == 0x12);
  CHECK(npu.at[0x3c] == 0b01'00'11 && npu.at[0x4c] == 0x0f1f0000 && npu.at[0x08] == 1);
  CHECK(ethosu_wait(&npu.driver, false) == 1 && npu.start() == ETHOSU_ERROR);
  npu.interrupt(1);  // On the way: it is still running.
  CHECK(ethosu_wait(&npu.driver, false) == 1 && npu.at[0x04] == 1);
  npu.interrupt(1 << 5);
  CHECK(ethosu_wait(&npu.driver, true) == 0 && npu.at[0x08] == 0b1100);
  CHECK(npu.events == "reset flush reset begin start invalidate end ");
}

TEST(the_u85_has_its_own_bus_settings) {
  ScriptedNpu npu(kU85);
  CHECK(npu.init() == 0);
  CHECK(npu.at[0x44] == 0 && npu.at[0x48] == 4 && npu.at[0x50] == 0x20f0b &&
        npu.at[0x54] == 0x21f3f);
}

TEST(the_application_can_change_the_bus_settings) {
  g_configure = [](bool external, ethosu_bus_settings* settings) {
    settings->memory_type = 2;
    if (external) *settings = {128, 2, 2, 1};
  };
  ScriptedNpu u55(kU55), u85(kU85);
  CHECK(u55.init() == 0 && u55.at[0x40] == 0x0f1f0020 && u55.at[0x44] == 0x0f1f0020);
  CHECK(u55.at[0x48] == 0x00010021 && u55.at[0x4c] == 0x00010021);
  CHECK(u85.init() == 0 && u85.at[0x40] == 0x20 && u85.at[0x4c] == 0x24);
  CHECK(u85.at[0x50] == 0x20f0b && u85.at[0x54] == 0x10001);

  static ethosu_bus_settings invalid;
  g_configure = [](bool, ethosu_bus_settings* settings) { *settings = invalid; };
  const ethosu_bus_settings cases[] = {{32, 0, 1, 1},  {64, 12, 1, 1}, {64, 0, 0, 1},
                                       {64, 0, 33, 1}, {64, 0, 1, 0},  {64, 0, 1, 17}};
  for (const ethosu_bus_settings& each : cases) {
    invalid = each;
    CHECK(u55.init() == ETHOSU_ERROR_BUS_SETTINGS);
  }
  g_configure = nullptr;
}

TEST(the_ports_follow_the_memory_mode) {
  // QCONFIG, then REGIONCFG.
  using Ports = std::pair<uint32_t, uint32_t>;
  const Ports only{1, 0b01'00'01}, shared{2, 0b01'00'11}, dedicated{2, 0x1b};
  const std::tuple<uint32_t, ethosu_memory_mode, size_t, Ports> cases[] = {
      {kU55, ETHOSU_DEFAULT_MEMORY_MODE, 0, shared},
      {kU65, ETHOSU_DEFAULT_MEMORY_MODE, 0, dedicated},
      {kU85, ETHOSU_DEFAULT_MEMORY_MODE, 0, only},
      {kU85, ETHOSU_DEFAULT_MEMORY_MODE, 16, dedicated},
      {kU55, ETHOSU_SRAM_ONLY, 0, only},
      {kU65, ETHOSU_SHARED_SRAM, 0, shared},
      {kU85, ETHOSU_DEDICATED_SRAM, 0, dedicated}};
  for (const auto& [config, mode, fast_size, ports] : cases) {
    ScriptedNpu npu(config);
    CHECK(npu.init() == 0);
    ethosu_set_memory_mode(&npu.driver, mode);
    npu.bases[2] = 0x31000000;
    npu.sizes[2] = fast_size;
    CHECK(npu.start() == 0 && Ports(npu.at[0x1c], npu.at[0x3c]) == ports);
  }
}

TEST(the_port_hook_gets_the_address_that_the_npu_sees) {
  g_select = [](uint64_t address) { return address == 0x5000 || address == 0x50000000 ? 1u : 2u; };
  ScriptedNpu npu(kU55);
  npu.bases[1] = 0x20000000;
  CHECK(npu.init() == 0 && npu.start() == 0);
  CHECK(npu.at[0x88] == 0x50000000 && npu.at[0x1c] == 1 && npu.at[0x3c] == 0b10'01'10);
  g_select = nullptr;
}

TEST(storage_as_small_as_arms_header_declares_is_enough) {
  ScriptedNpu npu(kU55);
  std::memset(npu.driver.spare, 0x5a, sizeof npu.driver.spare);
  const ethosu_driver before = npu.driver;
  CHECK(npu.init() == 0 && npu.start() == 0);
  CHECK(std::memcmp(npu.driver.spare, before.spare, sizeof before.spare) == 0);
}

TEST(every_fault_fails_the_job_and_resets_the_npu) {
  const std::pair<uint32_t, int> faults[] = {
      {1 << 5 | 1 << 2, ETHOSU_ERROR_BUS},     {1 << 5 | 1 << 4, ETHOSU_ERROR_COMMAND},
      {1 << 5 | 1 << 7, ETHOSU_ERROR_COMMAND}, {1 << 5 | 1 << 8, ETHOSU_ERROR},
      {1 << 5 | 1 << 9, ETHOSU_ERROR_COMMAND}, {0, ETHOSU_ERROR_COMMAND},
      {1 << 0 | 1 << 2, ETHOSU_ERROR_BUS}};
  for (const auto& [status, error] : faults) {
    ScriptedNpu npu(kU55);
    CHECK(npu.init() == 0 && npu.start() == 0);
    npu.interrupt(status);
    CHECK(ethosu_wait(&npu.driver, false) == error);
    CHECK(npu.events == "reset flush reset begin start invalidate end reset ");
  }
}

TEST(init_fails_when_the_npu_does_not_answer) {
  ScriptedNpu absent(kU55), stuck(kU55), non_secure(kU55);
  absent.at[0x00] = 0;
  stuck.status_after_reset = 1 << 3;
  non_secure.forced_protection = 2;
  CHECK(absent.init() == ETHOSU_ERROR_RESET && stuck.init() == ETHOSU_ERROR_RESET);
  CHECK(non_secure.init() == ETHOSU_ERROR_RESET);
  CHECK(ethosu_reserve_driver() == nullptr);
  CHECK(non_secure.init(/*secure=*/0) == 0);
}

TEST(bad_arguments_never_reach_the_npu) {
  ScriptedNpu npu(kU55);
  CHECK(npu.init() == 0);
  const auto invoke = [&](int size, int base_count) {
    return ethosu_invoke_v3(&npu.driver, npu.command_data.data(), size, npu.bases, npu.sizes,
                            base_count, nullptr);
  };
  CHECK(invoke(-1, 3) == ETHOSU_ERROR_COMMAND_DATA && invoke(35, 3) == ETHOSU_ERROR_COMMAND_DATA);
  CHECK(invoke(36, 9) == ETHOSU_ERROR && invoke(36, -1) == ETHOSU_ERROR);
  npu.sizes[2] = 16;  // At a null address.
  CHECK(invoke(36, 3) == ETHOSU_ERROR_FAST_MEMORY);
  npu.sizes[2] = 0;
  npu.command_data.erase(npu.command_data.begin() + 16, npu.command_data.begin() + 20);
  CHECK(invoke(32, 3) == ETHOSU_ERROR_ALIGNMENT);
  CHECK(npu.events == "reset ");
}

TEST(the_cycle_counter_is_where_each_product_has_it) {
  for (const auto& [config, pmu] : {std::pair{kU55, 0x180u}, {kU65, 0x180u}, {kU85, 0x1180u}}) {
    ScriptedNpu npu(config);
    torch_ethosu::start_cycle_counter(&npu);
    CHECK(npu.at[pmu] == 0b101 && npu.at[pmu + 4] == 1u << 31 && npu.at[pmu + 0x28] == 0x00200023);
    npu.at[pmu + 0x20] = 7;
    npu.at[pmu + 0x24] = 0xffff0002;
    CHECK(torch_ethosu::read_cycle_counter(&npu) == 0x200000007);
  }
}
