// From reset to run_job, and from any fault to a result record. The caches stay off.

#include <cstring>

#include "runtime/corstone/board.h"
#include "runtime/corstone/record.h"

using Handler = void (*)();

// From sections.ld.
extern "C" uint8_t data_image[], data_begin[], data_end[], bss_begin[], bss_end[];
extern "C" uint8_t stack_limit[], stack_top[];
extern "C" Handler constructors_begin[], constructors_end[];

extern "C" [[noreturn]] void reset_handler();

// Static objects register their destructors with this, and the firmware never runs them.
extern "C" int __aeabi_atexit(void*, void (*)(void*), void*) { return 0; }
void* __dso_handle = nullptr;

namespace torch_ethosu::corstone {
namespace {

constexpr uintptr_t kVtor = 0xe000ed08, kCfsr = 0xe000ed28, kCpacr = 0xe000ed88;
constexpr uint32_t kFirstIrq = 16;

extern "C" [[noreturn, gnu::used]] void report_fault(uint32_t address) {
  uint32_t exception;
  asm volatile("mrs %0, ipsr" : "=r"(exception));
  Text detail;
  detail << "exception " << exception << " at " << Hex{address} << ", CFSR "
         << Hex{system_register(kCfsr)};
  finish({kFirmwareFault, detail.c_str()});
}

// The fault may be a stack overflow, and nothing returns from here, so start the stack afresh.
[[gnu::naked]] void fault_handler() {
  asm("ldr r0, [sp, #24]\n"  // Where the fault happened.
      "ldr r1, =stack_top\n"
      "mov sp, r1\n"
      "b report_fault");
}

void npu_handler() { ethosu_irq_handler(&g_driver); }

struct Vectors {
  const void* initial_stack;
  Handler handlers[kFirstIrq + kNpuIrq];  // From exception 1 to the NPU's interrupt.
};

constexpr Vectors make_vectors() {
  Vectors vectors{stack_top, {}};
  for (Handler& handler : vectors.handlers) handler = fault_handler;
  vectors.handlers[0] = reset_handler;
  vectors.handlers[kFirstIrq + kNpuIrq - 1] = npu_handler;
  return vectors;
}

[[gnu::section(".vectors"), gnu::used]] constexpr Vectors kVectors = make_vectors();

// Apart from reset_handler, so that none of this uses the vector unit before it is on.
[[noreturn, gnu::noinline]] void start() {
  std::memcpy(data_begin, data_image, data_end - data_begin);
  std::memset(bss_begin, 0, bss_end - bss_begin);
  for (const Handler* call = constructors_begin; call != constructors_end; ++call) (*call)();
  enable_npu_irq();
  run_job();
}

}  // namespace
}  // namespace torch_ethosu::corstone

void reset_handler() {
  using namespace torch_ethosu::corstone;
  system_register(kVtor) = reinterpret_cast<uintptr_t>(&kVectors);
  system_register(kCpacr) = system_register(kCpacr) | 0xf << 20;  // Floating point and Helium.
  asm volatile("msr msplim, %0\ndsb\nisb" ::"r"(stack_limit) : "memory");
  start();
}
