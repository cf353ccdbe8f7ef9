/* Measured on an H200. The choice between copy engines and kernels was checked on an H100. */
#include "accel/accel.h"

const kvf_tuning kvf_hopper_tuning = {
    /* A copy engine loses about half a microsecond on each piece, and a kernel 8% of the link. */
    .long_piece_bytes = 384 * KVF_KIB,
    /* Within a device the same half microsecond is worth far more bytes. */
    .long_device_piece_bytes = 32 * KVF_MIB,
    /* There the copy engine only has to keep up. */
    .long_relayed_piece_bytes = 128 * KVF_KIB,
    /* A copy engine keeps 95% of the link with the first, and two thirds with the second. */
    .balanced_piece_bytes = 128 * KVF_KIB,
    .sparing_piece_bytes = 32 * KVF_KIB,
    /* Below this, the ring's extra launch and events cost more than the copy engine gains. */
    .min_staged_bytes = 16 * KVF_MIB,
    /* A quarter of a millisecond, for a pause of two microseconds. */
    .offload_burst_bytes = 12 * KVF_MIB,
    /* A balanced count just fills the link. Offloads past that queue up inside the GPU, where they
     * hold up the model's own writes and can more than double its time. */
    .thread_blocks = {[KVF_FAVOR_BALANCE] = {{4, 8, 16}, {8, 32, 24}},
                      [KVF_FAVOR_COPY] = {{8, 16, 32}, {16, 32, 32}},
                      [KVF_FAVOR_MODEL] = {{2, 4, 8}, {2, 4, 8}}}};
