// The C API of libtorch_ethosu: the payload reader, and the driver in front of an emulated NPU.
// Functions that return int give 0 on success; otherwise see torch_ethosu_last_error.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TORCH_ETHOSU_API __attribute__((visibility("default")))

// For a `fast_scratch_size` that nobody recorded. The stream then gets 16 MiB.
#define TORCH_ETHOSU_UNKNOWN_SIZE SIZE_MAX

typedef struct {
  void* data;
  size_t size;
} torch_ethosu_buffer;

typedef struct {
  uint32_t config;  // The CONFIG register that the stream expects.
  uint32_t command_data_size;
  uint32_t weights_size;
  uint32_t scratch_size;
  uint32_t input_count;
  uint32_t output_count;
} torch_ethosu_payload_info;

typedef struct {
  uint32_t shape[6];
  uint32_t element_size;
  uint32_t offset;
} torch_ethosu_tensor_info;

// Keeps decoded weights between runs. Serves one thread at a time; two of them share nothing.
typedef struct torch_ethosu_npu torch_ethosu_npu;

// "cause: detail" for the last failure on this thread.
TORCH_ETHOSU_API const char* torch_ethosu_last_error(void);

// Checks a `vela_bin_stream` payload, and describes it and the first `capacity` of its tensors:
// the inputs, then the outputs.
TORCH_ETHOSU_API int torch_ethosu_read_payload(const void* payload, size_t payload_size,
                                               torch_ethosu_payload_info* info,
                                               torch_ethosu_tensor_info* tensors, size_t capacity);

// An NPU with the product and MAC count of `config`, or with 0, whichever each stream asks for.
// Returns null when out of memory.
TORCH_ETHOSU_API torch_ethosu_npu* torch_ethosu_npu_create(uint32_t config);
TORCH_ETHOSU_API void torch_ethosu_npu_destroy(torch_ethosu_npu* npu);

// Has later runs of a payload call `callback` with the name of each phase as it begins, and with
// null when the last has ended. A null `callback` stops that.
TORCH_ETHOSU_API void torch_ethosu_npu_observe(torch_ethosu_npu* npu,
                                               void (*callback)(void* context, const char* phase),
                                               void* context);

// Runs a payload on `tensors`: the inputs, then the outputs. Both kinds of scratch start as noise.
// As on a board, the payload and scratch must be 16-byte aligned.
TORCH_ETHOSU_API int torch_ethosu_run_payload(torch_ethosu_npu* npu, const void* payload,
                                              size_t payload_size,
                                              const torch_ethosu_buffer* tensors,
                                              size_t tensor_count, torch_ethosu_buffer scratch,
                                              size_t fast_scratch_size);

// Runs a COP1 or COP2 container on up to eight regions, all 16-byte aligned. Region 0 is only read.
TORCH_ETHOSU_API int torch_ethosu_run_stream(torch_ethosu_npu* npu, const void* command_data,
                                             size_t command_data_size,
                                             const torch_ethosu_buffer* regions,
                                             size_t region_count);

TORCH_ETHOSU_API void torch_ethosu_fill_with_noise(torch_ethosu_buffer memory);

// The rest read and write commands without running them, with the emulator's decoder.

typedef struct {
  uint32_t offset;  // In bytes, from the start of the container.
  uint32_t code;    // Tells commands apart: see torch_ethosu_command_code.
  uint64_t value;   // The parameter; of a two-word command, that times 2^32 plus the second word.
} torch_ethosu_command;

// From the first to the last byte of one thing that a kernel or DMA reads or writes.
typedef struct {
  uint32_t offset;  // Of its command.
  uint16_t region;  // 8 is the table memory.
  uint16_t writes;
  int64_t start;
  int64_t end;
} torch_ethosu_access;

// The code of a command such as "CONV" or "WEIGHT_BASE", or -1. Not every register has a name.
TORCH_ETHOSU_API int torch_ethosu_command_code(const char* name);

// Writes the command with this code and value. Returns its words, or 0 if the value does not fit.
TORCH_ETHOSU_API int torch_ethosu_encode_command(uint32_t code, uint64_t value, uint32_t words[2]);

// Lists the commands of a COP1 or COP2 container in the order in which they are stored.
// Sets `count` to their number, and fills in the first `capacity`.
TORCH_ETHOSU_API int torch_ethosu_decode_commands(const void* command_data, size_t size,
                                                  torch_ethosu_command* commands, size_t capacity,
                                                  size_t* count);

// Likewise lists the memory that they use, as if no branch were taken.
TORCH_ETHOSU_API int torch_ethosu_decode_accesses(const void* command_data, size_t size,
                                                  torch_ethosu_access* accesses, size_t capacity,
                                                  size_t* count);

// Likewise lists the waits that the stream lacks, each with the offset of the command that it must
// precede. Fails on a hazard that no wait removes.
TORCH_ETHOSU_API int torch_ethosu_find_missing_waits(const void* command_data, size_t size,
                                                     torch_ethosu_command* waits, size_t capacity,
                                                     size_t* count);

// Likewise lists a hash of the decoded weights of each output channel of each convolution. Their
// weights must lie in region 0, which is `constants`.
TORCH_ETHOSU_API int torch_ethosu_hash_weights(const void* command_data, size_t size,
                                               torch_ethosu_buffer constants, uint64_t* hashes,
                                               size_t capacity, size_t* count);

#ifdef __cplusplus
}
#endif
