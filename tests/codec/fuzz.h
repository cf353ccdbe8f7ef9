#ifndef KVF_TESTS_CODEC_FUZZ_H
#define KVF_TESTS_CODEC_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* Aborts if the codec misbehaves on the input. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
