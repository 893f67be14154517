// Two libraries in one program: `stream` has state, and `Cnn` needs fast scratch.

#include <stdio.h>
#include <string.h>

#include "Cnn.h"
#include "stream.h"

extern int npu_is_missing;
extern void* driver_fast_memory;

#define CHECK(condition) \
  if (!(condition)) return fprintf(stderr, "line %d: %s\n", __LINE__, #condition), 1

enum { kCalls = 4, kSize = CNN_ARENA_SIZE + STREAM_ARENA_SIZE };
static STREAM_ALIGNED uint8_t arena[kSize], fast[CNN_FAST_SCRATCH_SIZE], state[STREAM_STATE_SIZE];
static float alone[kCalls][STREAM_OUTPUT0_ELEMENTS];

static int step(stream_instance* stream, int call) {
  for (unsigned i = 0; i < STREAM_INPUT0_ELEMENTS; ++i) {
    stream->input0[i] = (float)((i * 7 + (unsigned)call * 3) % 11) / 5 - 1;
  }
  return stream_run(stream);
}

static int repeats(stream_instance* stream, int call) {
  return step(stream, call) == STREAM_OK && !memcmp(alone[call], stream->output0, sizeof alone[0]);
}

int main(void) {
  stream_instance stream, twin;
  Cnn_instance cnn;

  // Bad memory is refused, and leaves an instance that does not run.
  CHECK(Cnn_init(NULL, arena, kSize) == CNN_ERROR_MEMORY);
  CHECK(Cnn_init(&cnn, NULL, kSize) == CNN_ERROR_MEMORY);
  CHECK(Cnn_init(&cnn, arena + 8, kSize - 8) == CNN_ERROR_MEMORY);
  CHECK(Cnn_init(&cnn, arena, CNN_ARENA_SIZE - 1) == CNN_ERROR_MEMORY);
  CHECK(Cnn_run(&cnn) == CNN_ERROR_MEMORY && Cnn_self_test(&cnn) == CNN_ERROR_MEMORY);

  // Fast scratch comes from the caller or from the driver, and is never left out.
  CHECK(Cnn_init(&cnn, arena, kSize) == CNN_OK);
  CHECK(Cnn_self_test(&cnn) == CNN_ERROR_FAST_SCRATCH && cnn.driver_result != 0);
  driver_fast_memory = fast;
  CHECK(Cnn_self_test(&cnn) == CNN_OK);
  driver_fast_memory = NULL;
  CHECK(Cnn_set_fast_scratch(&cnn, fast, sizeof fast - 1) == CNN_ERROR_MEMORY);
  CHECK(Cnn_set_fast_scratch(&cnn, arena, sizeof fast) == CNN_ERROR_MEMORY);
  CHECK(Cnn_set_fast_scratch(&cnn, fast, sizeof fast) == CNN_OK);
  int jobs = 0;
  cnn.user_arg = &jobs;
  CHECK(Cnn_self_test(&cnn) == CNN_OK && jobs == 1);

  // On its own, the stream keeps its state in the arena.
  CHECK(stream_init(&stream, arena, kSize) == STREAM_OK);
  for (int call = 0; call < kCalls; ++call) {
    CHECK(step(&stream, call) == STREAM_OK);
    memcpy(alone[call], stream.output0, sizeof alone[0]);
  }
  CHECK(!repeats(&stream, 0));
  CHECK(stream_reset(&stream) == STREAM_OK && repeats(&stream, 0));

  // A failed run resets the state.
  npu_is_missing = 1;
  CHECK(step(&stream, 1) == STREAM_ERROR_NO_NPU);
  npu_is_missing = 0;
  CHECK(repeats(&stream, 0));

  // Another user of the arena is noticed, until a reset.
  CHECK(Cnn_self_test(&cnn) == CNN_OK);
  CHECK(step(&stream, 1) == STREAM_ERROR_STATE_LOST && step(&stream, 1) == STREAM_ERROR_STATE_LOST);
  CHECK(stream_reset(&stream) == STREAM_OK && repeats(&stream, 0));
  CHECK(stream_init(&twin, arena, kSize) == STREAM_OK);
  CHECK(step(&stream, 1) == STREAM_ERROR_STATE_LOST);

  // With a buffer of its own, the state outlasts every other user.
  CHECK(stream_set_state_buffer(&stream, arena + 32, sizeof state) == STREAM_ERROR_MEMORY);
  CHECK(stream_set_state_buffer(&stream, state, sizeof state - 1) == STREAM_ERROR_MEMORY);
  CHECK(stream_set_state_buffer(&stream, state, sizeof state) == STREAM_OK);
  uint8_t saved[sizeof state];
  for (int call = 0; call < kCalls; ++call) {
    memcpy(saved, state, sizeof state);
    CHECK(repeats(&stream, call));
    CHECK(Cnn_self_test(&cnn) == CNN_OK && stream_self_test(&twin) == STREAM_OK);
  }
  memcpy(state, saved, sizeof state);
  CHECK(repeats(&stream, kCalls - 1));
  return 0;
}
