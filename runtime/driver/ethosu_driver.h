// A bare-metal driver for the Ethos-U55, U65 and U85, with the API of Arm's core driver.
// Code compiled with this header links against either driver, unless it uses a part that is marked
// "not in Arm's driver". See docs/porting.md.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ETHOSU_REGION_COUNT = 8 };

// Arm's driver has the first two, and returns -1 where this one gives a cause.
enum ethosu_error {
  ETHOSU_ERROR = -1,
  ETHOSU_ERROR_NO_JOB = -2,
  ETHOSU_ERROR_COMMAND_DATA = -16,  // Not a valid COP1 or COP2 container.
  ETHOSU_ERROR_WRONG_NPU = -17,
  ETHOSU_ERROR_ALIGNMENT = -18,
  ETHOSU_ERROR_FAST_MEMORY = -19,  // Region 2 has no memory, or too little.
  ETHOSU_ERROR_RESET = -20,        // No NPU answers, or it refuses the security level.
  ETHOSU_ERROR_BUS = -21,
  ETHOSU_ERROR_COMMAND = -22,       // The NPU rejected a command or a weight, or stopped early.
  ETHOSU_ERROR_BUS_SETTINGS = -23,  // ethosu_bus_configure set a value that the NPU lacks.
};

// Vela's memory modes, which say through which port the NPU reaches each region.
// Not in Arm's driver, whose ports are fixed when it is built.
#define ETHOSU_HAS_MEMORY_MODE 1
enum ethosu_memory_mode {
  // The compiler's default: Shared_Sram on the U55, Dedicated_Sram on the U65, and Sram_Only on the
  // U85. A U85 job that has a region 2 is taken to be Dedicated_Sram.
  ETHOSU_DEFAULT_MEMORY_MODE,
  ETHOSU_SRAM_ONLY,
  ETHOSU_SHARED_SRAM,
  ETHOSU_DEDICATED_SRAM,
};

// How the NPU uses one of its AXI ports. Not in Arm's driver.
struct ethosu_bus_settings {
  uint32_t burst_bytes;  // 64, 128 or 256.
  uint32_t memory_type;  // AXI's, from 0 to 11: 0 is device memory, and 2 is normal and uncached.
  uint32_t max_reads;    // Outstanding transfers, from 1 to 64 (32 on the U55).
  uint32_t max_writes;   // From 1 to 32 (16 on the U55).
};

// The caller provides the storage. The fields are the driver's own.
struct ethosu_driver {
  void* registers;
  uint64_t fast_memory;
  size_t fast_memory_size;
  uint8_t protection;
  uint8_t memory_mode;
  struct ethosu_driver* next;
  bool reserved;

  bool has_job;
  volatile bool stopped;
  const uint64_t* bases;
  const size_t* sizes;
  int base_count;
  void* user_arg;

  // Room for Arm's driver, whose struct is larger. This driver never touches it.
  void* spare[20];
};

// Resets the NPU at `base_address` and makes it available to ethosu_reserve_driver.
// `fast_memory`, if not null, replaces region 2 of every job.
int ethosu_init(struct ethosu_driver* driver, void* base_address, const void* fast_memory,
                size_t fast_memory_size, uint32_t secure, uint32_t privileged);
void ethosu_deinit(struct ethosu_driver* driver);

// Sets the memory mode of the jobs that follow. Not in Arm's driver.
void ethosu_set_memory_mode(struct ethosu_driver* driver, enum ethosu_memory_mode mode);

// Call this from the NPU's interrupt.
void ethosu_irq_handler(struct ethosu_driver* driver);

// Waits until a driver is free. Returns null if none was initialised.
struct ethosu_driver* ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver* driver);

// Runs a COP1 or COP2 container to its end. Returns 0 or an ethosu_error.
int ethosu_invoke_v3(struct ethosu_driver* driver, const void* command_data, int command_data_size,
                     uint64_t* bases, const size_t* sizes, int base_count, void* user_arg);

// Starts a job. `bases` and `sizes` must last until ethosu_wait has returned its result.
int ethosu_invoke_async(struct ethosu_driver* driver, const void* command_data,
                        int command_data_size, uint64_t* bases, const size_t* sizes, int base_count,
                        void* user_arg);

// Returns the job's result, or 1 if it is still running and `block` is false.
int ethosu_wait(struct ethosu_driver* driver, bool block);

// The rest are weak, for the application to replace.

// Before and after each job. They do nothing, which is right only without a data cache.
// Arm changed their signature in April 2025 and kept their names, so a hook of the other kind links
// without complaint. Include this header where you define them: the compiler then checks.
#ifdef ETHOSU_PER_BUFFER_CACHE_HOOKS
// The older kind. The commands and each region are flushed, and those after region 0 invalidated.
void ethosu_flush_dcache(uint32_t* buffer, size_t size);
void ethosu_invalidate_dcache(uint32_t* buffer, size_t size);
#else
void ethosu_flush_dcache(const uint64_t* bases, const size_t* sizes, int base_count);
void ethosu_invalidate_dcache(const uint64_t* bases, const size_t* sizes, int base_count);
#endif

// Just before the NPU starts, and after it has stopped.
void ethosu_inference_begin(struct ethosu_driver* driver, void* user_arg);
void ethosu_inference_end(struct ethosu_driver* driver, void* user_arg);

// The address at which the NPU sees what the CPU sees at `address`.
// `index` is the region, or -1 for the commands.
uint64_t ethosu_address_remap(uint64_t address, int index);

// The port through which the NPU reaches a region: 0 or 1 for SRAM, 2 or 3 for external memory.
// `address` is the result of ethosu_address_remap. The default leaves the choice to the memory
// mode, by returning ETHOSU_PORT_OF_MEMORY_MODE, which is not in Arm's driver.
#define ETHOSU_PORT_OF_MEMORY_MODE 0xffffffffu
unsigned int ethosu_config_select(uint64_t address, int index);

// May change the settings of the SRAM port or the external port, which start as Arm's defaults.
// Called after each reset. Not in Arm's driver.
void ethosu_bus_configure(bool external, struct ethosu_bus_settings* settings);

#ifdef __cplusplus
}
#endif
