// The three functions of Arm's driver that a library calls, in front of libtorch_ethosu's emulator.

#include <stdio.h>

#include "runtime/driver/ethosu_driver.h"
#include "runtime/host/torch_ethosu.h"

// For a test to set.
int npu_is_missing;
void* driver_fast_memory;

static struct ethosu_driver the_driver;
static torch_ethosu_npu* npu;
static int reserved;

struct ethosu_driver* ethosu_reserve_driver(void) {
  return npu_is_missing || reserved++ ? NULL : &the_driver;
}

void ethosu_release_driver(struct ethosu_driver* driver) { reserved -= driver == &the_driver; }

int ethosu_invoke_v3(struct ethosu_driver* driver, const void* commands, int size, uint64_t* bases,
                     const size_t* sizes, int count, void* user_arg) {
  torch_ethosu_buffer regions[3];
  if (driver != &the_driver || count != 3) return -1;
  if (user_arg != NULL) ++*(int*)user_arg;
  if (driver_fast_memory != NULL) bases[2] = (uintptr_t)driver_fast_memory;
  for (int i = 0; i < count; ++i) {
    volatile uint8_t* const data = (volatile uint8_t*)(uintptr_t)bases[i];
    if (bases[i] % 16 != 0) return -1;
    // The emulator stays inside each region, and this shows ASan that the region exists.
    if (sizes[i] != 0) (void)data[sizes[i] - 1];
    regions[i] = (torch_ethosu_buffer){(void*)(uintptr_t)bases[i], sizes[i]};
  }
  if (npu == NULL) npu = torch_ethosu_npu_create(0);
  if (torch_ethosu_run_stream(npu, commands, (size_t)size, regions, 3) == 0) return 0;
  fprintf(stderr, "%s\n", torch_ethosu_last_error());
  return -1;
}
