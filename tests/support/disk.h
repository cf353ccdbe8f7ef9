/* A drive that misbehaves on request. The linker sends the library's file calls here, and both I/O
 * back ends meet the same faults. */
#ifndef KVF_SUPPORT_DISK_H
#define KVF_SUPPORT_DISK_H

#include "support/buffer.h"

/* Hits the reads, or writes, that touch bytes start..end of a file. */
typedef struct disk_fault {
    const buffer *file;
    bool writes;
    uint64_t start, end; /* an end of 0 is no end */
    int error;
    bool partial;        /* the bytes before `start` still move, as on a disk that fills up */
    uint64_t most_bytes; /* a transfer is cut to this */
    bool stalls;         /* until disk_resume */
    int times;           /* 0: for good */
} disk_fault;

/* The errors that other calls give; 0 where they work. */
typedef struct disk_refusals {
    int direct_open; /* open or fcntl with O_DIRECT */
    int direct_io;   /* any transfer on such a descriptor */
    int fallocate, sync;
    int close;         /* on the library's threads */
    bool close_stalls; /* the same, until disk_resume */
    int uring, uring_submit;
} disk_refusals;

typedef struct disk_tally {
    int hits, stalled, syncs, uring_entries;
    int writes_since_sync, writes_without_dsync;
} disk_tally;

/* Both last until disk_heal, or the end of the test. */
void disk_inject(disk_fault fault);
void disk_refuse(disk_refusals refusals);
void disk_resume(void);
/* Resumes, ends every fault and zeroes the tally. */
void disk_heal(void);
disk_tally disk_seen(void);

#endif
