/* The entry point of libFuzzer, which test_store_parsers also feeds. It aborts on a broken rule. */
#ifndef KVF_TESTS_STORE_FUZZ_H
#define KVF_TESTS_STORE_FUZZ_H

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* How many inputs got as far as a value, a redirection, a range of slots, a URL, a header. */
extern uint64_t fuzz_reached[5];

#endif
