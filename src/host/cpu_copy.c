#include "host/cpu_copy.h"

#include <stdint.h>
#include <string.h>

/* The sanitizers check memcpy, and cannot see streaming stores. */
#if defined(__SSE2__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <emmintrin.h>

#define LINE_BYTES 64
#define MIN_STREAMING_BYTES 256

void kvf_copy_streaming(char *dst, const char *src, size_t bytes)
{
    if (bytes < MIN_STREAMING_BYTES) {
        memcpy(dst, src, bytes);
        return;
    }
    size_t at = -(uintptr_t)dst % LINE_BYTES;
    memcpy(dst, src, at);
    for (; at + LINE_BYTES <= bytes; at += LINE_BYTES) {
        const __m128i *from = (const __m128i *)(src + at);
        __m128i *to = (__m128i *)(dst + at);
        _mm_stream_si128(to, _mm_loadu_si128(from));
        _mm_stream_si128(to + 1, _mm_loadu_si128(from + 1));
        _mm_stream_si128(to + 2, _mm_loadu_si128(from + 2));
        _mm_stream_si128(to + 3, _mm_loadu_si128(from + 3));
    }
    memcpy(dst + at, src + at, bytes - at);
}

void kvf_copy_fence(void)
{
    _mm_sfence();
}

#else

void kvf_copy_streaming(char *dst, const char *src, size_t bytes)
{
    memcpy(dst, src, bytes);
}

void kvf_copy_fence(void)
{
}

#endif
