#include <ethosu_driver.h>

static ethosu_driver npu;

extern "C" void npu_interrupt() { ethosu_irq_handler(&npu); }

extern "C" int start_npu() {
  return ethosu_init(&npu, reinterpret_cast<void*>(0x58102000), nullptr, 0, 1, 1);
}
