// Compiled with each generated library. LIBRARY and LIBRARY_MACROS are its name in the case of its
// functions and of its macros, and its header is included from the command line.

#include "linked_library.h"

#define PASTE(prefix, suffix) prefix##_##suffix
#define JOINED(prefix, suffix) PASTE(prefix, suffix)
#define MODEL(suffix) JOINED(LIBRARY, suffix)
#define MACRO(suffix) JOINED(LIBRARY_MACROS, suffix)

static MODEL(instance) instance;

static int init(void* arena, void* fast_scratch, void* state) {
  int status = MODEL(init)(&instance, arena, MACRO(ARENA_SIZE));
  if (!status) status = MODEL(set_fast_scratch)(&instance, fast_scratch, MACRO(FAST_SCRATCH_SIZE));
  if (!status) status = MODEL(set_state_buffer)(&instance, state, MACRO(STATE_SIZE));
  return status;
}

#define LIST(field, PREFIX) *tensors++ = (LinkedTensor){(void*)instance.field, PREFIX##_SIZE};
#define DEFINE_METHOD(function, PREFIX)                          \
  static void list_##function(LinkedTensor* tensors) {           \
    PREFIX##_FOR_EACH_INPUT(LIST) PREFIX##_FOR_EACH_OUTPUT(LIST) \
  }                                                              \
  static int call_##function(void) { return function(&instance); }
MACRO(FOR_EACH_METHOD)(DEFINE_METHOD)

#define DESCRIBE_METHOD(function, PREFIX) \
  {PREFIX##_INPUT_COUNT, PREFIX##_OUTPUT_COUNT, list_##function, call_##function},
    static const LinkedMethod methods[] = {MACRO(FOR_EACH_METHOD)(DESCRIBE_METHOD)};

#if MACRO(SELF_TEST)
static int self_test(void) { return MODEL(self_test)(&instance); }
#endif

static const char* cause(int status) {
  switch (status) {
    case MACRO(ERROR_NPU):
      return NULL;
    case MACRO(ERROR_INDEX):
      return "index out of range";
    case MACRO(ERROR_DIVISION_BY_ZERO):
      return "division by zero";
    case MACRO(ERROR_SELF_TEST):
      return "self-test failed";
    default:  // The firmware gives the library all that it needs.
      return "firmware fault";
  }
}

const LinkedLibrary linked_library = {
    .npu_config = MACRO(NPU_PRODUCT) << 28 | MACRO(NPU_LOG2_MACS),
    .arena_size = MACRO(ARENA_SIZE),
    .fast_scratch_size = MACRO(FAST_SCRATCH_SIZE),
    .state_size = MACRO(STATE_SIZE),
    .method_count = sizeof methods / sizeof methods[0],
    .methods = methods,
    .init = init,
#if MACRO(SELF_TEST)
    .self_test = self_test,
#endif
    .cause = cause,
    .driver_result = &instance.driver_result,
};
