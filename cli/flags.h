/* A command line described as a table. */
#ifndef KVF_CLI_FLAGS_H
#define KVF_CLI_FLAGS_H

#include "core/parse.h"

/* Returns the name of a choice, or NULL past the last. */
typedef const char *(*choice_names)(unsigned choice);

typedef struct path_value {
    const char *name; /* NULL: not given */
    char buffer[PATH_MAX];
} path_value;

typedef struct path_list {
    path_value paths[64];
    unsigned count;
} path_list;

typedef struct size_list {
    uint64_t sizes[64];
    unsigned count;
} size_list;

/* Exactly one of the targets is set, and decides how the value is read. */
typedef struct flag {
    const char *name; /* with no leading dashes, it names the positional arguments */
    const char *help;
    bool *on;
    const char **text;
    path_value *path;
    path_list *paths;   /* repeats add up */
    uint64_t *duration; /* in nanoseconds, and not 0 */
    uint64_t *size;
    size_list *sizes; /* separated by commas or spaces; repeats add up */
    uint64_t *number;
    uint64_t *device;
    unsigned *one_of;  /* the choice's index */
    unsigned *some_of; /* a bit for each choice in a comma-separated list; repeats add up */
    uint64_t least, most;
    choice_names choices;                              /* for a path, only the help shows them */
    bool (*is_alias)(kvf_text typed, unsigned choice); /* may be NULL */
} flag;

typedef enum flags_outcome { FLAGS_READ, FLAGS_HELPED, FLAGS_BAD } flags_outcome;

/* Reads argv[2..]. Prints the help, or what is wrong. */
flags_outcome flags_read(const flag *flags, size_t count, int argc, char **argv);

typedef struct size_text {
    char text[24];
} size_text;

/* Such as "132 B" or "1.5 GiB". */
size_text format_size(uint64_t bytes);

typedef struct count_text {
    char text[32];
} count_text;

/* Such as "32,768". */
count_text format_grouped(uint64_t count);

#endif
