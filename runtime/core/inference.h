// Runs a payload through the API of Arm's core driver, whoever implements it.
#pragma once

#include "runtime/core/bytes.h"
#include "runtime/core/payload.h"
#include "runtime/core/status.h"

struct ethosu_driver;

namespace torch_ethosu {

// The memory of one inference.
struct Buffers {
  const MutableBytes* tensors = nullptr;  // The inputs, which are only read, then the outputs.
  size_t tensor_count = 0;
  MutableBytes scratch;
  // Only streams compiled for dedicated SRAM use it. A size with a null pointer asks for the fast
  // memory that ethosu_init was given.
  MutableBytes fast_scratch;
};

// Hears the name of each phase of an inference as it begins, and null when the last has ended.
struct Observer {
  void (*callback)(void* context, const char* phase) = nullptr;
  void* context = nullptr;

  void enter(const char* phase) const {
    if (callback != nullptr) callback(context, phase);
  }
};

// Copies the inputs into scratch, runs the stream, and copies the outputs out.
// On failure no output is written.
Status infer(ethosu_driver* driver, const Payload& payload, const Buffers& buffers,
             Observer observer = {});

// Runs a command stream in its container. Region n of the stream is `regions[n]`.
Status invoke(ethosu_driver* driver, Bytes command_data, const Bytes* regions, size_t region_count);

}  // namespace torch_ethosu
