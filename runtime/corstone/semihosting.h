// Files in the simulator's working folder, without the C library's stdio and its heap.
#pragma once

#include "runtime/core/bytes.h"

namespace torch_ethosu::corstone::semihosting {

// Returns false if the file cannot be opened.
bool file_size(const char* name, size_t& size);

// These return false unless every byte was moved.
bool read_file(const char* name, MutableBytes into);
bool write_file(const char* name, Bytes from);

void print(const char* text);
[[noreturn]] void exit(uint32_t status);

}  // namespace torch_ethosu::corstone::semihosting
