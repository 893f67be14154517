// runner CALLS [shared]: for each call, reads a byte with the method's number and then its inputs
// from stdin, and writes its outputs to stdout.
// With "shared" the state has its own buffer, and the arena is overwritten between calls.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

// Of the exact size, so that ASan sees any access beyond it.
static void* dirty(size_t size) {
  return size != 0 ? memset(aligned_alloc(size % 32 ? 1 : 32, size), 0xa5, size) : NULL;
}

int main(int argc, char** argv) {
  static model_instance model;
  void* const arena = dirty(MODEL_ARENA_SIZE);
  void* const fast_scratch = dirty(MODEL_FAST_SCRATCH_SIZE);
  const int shared = argc > 2;
  int status = model_init(&model, arena, MODEL_ARENA_SIZE);
  if (!status) status = model_set_fast_scratch(&model, fast_scratch, MODEL_FAST_SCRATCH_SIZE);
  if (!status && shared) {
    status = model_set_state_buffer(&model, dirty(MODEL_STATE_SIZE), MODEL_STATE_SIZE);
  }
#if MODEL_SELF_TEST
  if (!status) status = model_self_test(&model);
#endif
  for (int call = atoi(argv[1]); call > 0 && !status; --call) {
    if (shared) memset(arena, call, MODEL_ARENA_SIZE);
#define READ(field, PREFIX) \
  if (fread(model.field, 1, PREFIX##_SIZE, stdin) != PREFIX##_SIZE) return 100;
#define WRITE(field, PREFIX) fwrite(model.field, 1, PREFIX##_SIZE, stdout);
#define CALL(function, PREFIX)                               \
  if (method-- == 0) {                                       \
    PREFIX##_FOR_EACH_INPUT(READ) status = function(&model); \
    PREFIX##_FOR_EACH_OUTPUT(WRITE)                          \
  }
    int method = getchar();
    MODEL_FOR_EACH_METHOD(CALL)
  }
  return status;
}
