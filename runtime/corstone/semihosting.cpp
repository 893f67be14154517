#include "runtime/corstone/semihosting.h"

#include <cstring>

namespace torch_ethosu::corstone::semihosting {
namespace {

enum Operation : uint32_t {
  kOpen = 0x01,
  kClose = 0x02,
  kPrint = 0x04,
  kWrite = 0x05,
  kRead = 0x06,
  kLength = 0x0c,
  kExit = 0x18,
  kExitWithStatus = 0x20,
};
enum Mode : uint32_t { kReadBinary = 1, kWriteBinary = 5 };
constexpr uintptr_t kFailed = UINTPTR_MAX;

uintptr_t word(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

uintptr_t trap(Operation operation, uintptr_t argument) {
  register uintptr_t r0 asm("r0") = operation;
  register uintptr_t r1 asm("r1") = argument;
  asm volatile("bkpt 0xab" : "+r"(r0), "+r"(r1) : : "memory");
  return r0;
}

uintptr_t call(Operation operation, uintptr_t first, uintptr_t second = 0, uintptr_t third = 0) {
  const uintptr_t block[] = {first, second, third};
  return trap(operation, word(block));
}

uintptr_t open(const char* name, Mode mode) {
  return call(kOpen, word(name), mode, std::strlen(name));
}

// Each call returns how many bytes it left, and may leave some.
bool transfer(const char* name, Mode mode, Operation operation, const uint8_t* data, size_t size) {
  const uintptr_t file = open(name, mode);
  if (file == kFailed) return false;
  while (size != 0) {
    const size_t left = call(operation, file, word(data), size);
    if (left >= size) break;
    data += size - left;
    size = left;
  }
  return call(kClose, file) == 0 && size == 0;
}

}  // namespace

bool file_size(const char* name, size_t& size) {
  const uintptr_t file = open(name, kReadBinary);
  if (file == kFailed) return false;
  size = call(kLength, file);
  call(kClose, file);
  return size != kFailed;
}

bool read_file(const char* name, MutableBytes into) {
  return transfer(name, kReadBinary, kRead, into.data, into.size);
}

bool write_file(const char* name, Bytes from) {
  return transfer(name, kWriteBinary, kWrite, from.data, from.size);
}

void print(const char* text) { trap(kPrint, word(text)); }

void exit(uint32_t status) {
  constexpr uint32_t kApplicationExit = 0x20026;
  call(kExitWithStatus, kApplicationExit, status);
  for (;;) trap(kExit, kApplicationExit);  // For a simulator that lacks the newer call.
}

}  // namespace torch_ethosu::corstone::semihosting
