// Calls RUN once, and prints how many bytes of the arena the library's own code has written.
// The library is compiled with -fsanitize=thread, and these functions stand in for that runtime.

#include <stdio.h>
#include <string.h>

#include "model.h"

static MODEL_ALIGNED uint8_t arena[MODEL_ARENA_SIZE], fast_scratch[MODEL_FAST_SCRATCH_SIZE + 1];
static size_t written;

static void count(const void* address, size_t size) {
  if ((uintptr_t)address - (uintptr_t)arena < sizeof arena) written += size;
}

void* counted_copy(void* to, const void* from, size_t size) {
  count(to, size);
  return memmove(to, from, size);
}

#define ACCESS(size)                                               \
  void __tsan_write##size(void* address) { count(address, size); } \
  void __tsan_read##size(void* address) { (void)address; }
ACCESS(1)
ACCESS(2)
ACCESS(4)
ACCESS(8)
ACCESS(16)
void __tsan_init(void) {}
void __tsan_func_entry(void* caller) { (void)caller; }
void __tsan_func_exit(void) {}

int main(void) {
  model_instance model;
  if (model_init(&model, arena, sizeof arena)) return 1;
  if (model_set_fast_scratch(&model, fast_scratch, sizeof fast_scratch)) return 1;
  written = 0;
  if (RUN(&model)) return 1;
  printf("%zu\n", written);
  return 0;
}
