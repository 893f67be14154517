// What must hold whatever bytes the readers are given. Shared by the fuzzer and the tests.
#pragma once

#include "runtime/core/payload.h"

namespace torch_ethosu {

inline bool lies_within(Bytes part, Bytes whole) {
  return part.data >= whole.data && part.size <= whole.size &&
         static_cast<size_t>(part.data - whole.data) <= whole.size - part.size;
}

inline bool is_sound(const CommandStream& stream, Bytes container) {
  const Bytes commands = stream.commands;
  return lies_within(commands, container) && commands.size > 0 && commands.size % 4 == 0;
}

inline bool readers_are_sound(Bytes bytes) {
  CommandStream stream;
  if (read_cop(bytes, stream).ok() && !is_sound(stream, bytes)) return false;
  Payload payload;
  if (!read_payload(bytes, payload).ok()) return true;
  for (size_t i = 0; i < payload.tensor_count(); ++i) {
    const StreamTensor tensor = payload.tensor(i);
    double size = tensor.element_size;  // Cannot wrap, as the reader's own product could.
    for (const uint32_t extent : tensor.shape) size *= extent;
    if (size != tensor.size || size + tensor.offset > payload.scratch_size) return false;
  }
  return lies_within(payload.command_data, bytes) && lies_within(payload.weights, bytes) &&
         is_sound(payload.stream, payload.command_data);
}

}  // namespace torch_ethosu
