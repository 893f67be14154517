// A bare-metal driver for the Ethos-U55, U65 and U85, with the API of Arm's core driver.
// Code that calls only the functions here links against either. See docs/porting.md.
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
  ETHOSU_ERROR_FAST_MEMORY = -19,  // Region 2 is larger than the fast memory.
  ETHOSU_ERROR_RESET = -20,        // No NPU answers, or it refuses the security level.
  ETHOSU_ERROR_BUS = -21,
  ETHOSU_ERROR_COMMAND = -22,  // The NPU rejected a command or a weight, or stopped early.
};

// The caller provides the storage. The fields are the driver's own.
struct ethosu_driver {
  void* registers;
  uint64_t fast_memory;
  size_t fast_memory_size;
  uint32_t protection;
  struct ethosu_driver* next;
  bool reserved;

  bool has_job;
  volatile bool stopped;
  const uint64_t* bases;
  const size_t* sizes;
  int base_count;
  void* user_arg;
};

// Resets the NPU at `base_address` and makes it available to ethosu_reserve_driver.
// `fast_memory`, if not null, replaces region 2 of every job.
int ethosu_init(struct ethosu_driver* driver, void* base_address, const void* fast_memory,
                size_t fast_memory_size, uint32_t secure, uint32_t privileged);
void ethosu_deinit(struct ethosu_driver* driver);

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
void ethosu_flush_dcache(const uint64_t* bases, const size_t* sizes, int base_count);
void ethosu_invalidate_dcache(const uint64_t* bases, const size_t* sizes, int base_count);

// Just before the NPU starts, and after it has stopped.
void ethosu_inference_begin(struct ethosu_driver* driver, void* user_arg);
void ethosu_inference_end(struct ethosu_driver* driver, void* user_arg);

// The address at which the NPU sees what the CPU sees at `address`.
// `index` is the region, or -1 for the commands.
uint64_t ethosu_address_remap(uint64_t address, int index);

// The port through which the NPU reaches a region: 0 or 1 for SRAM, 2 or 3 for external memory.
// The default suits Vela's Shared_Sram: commands and weights are external.
unsigned int ethosu_config_select(uint64_t address, int index);

#ifdef __cplusplus
}
#endif
