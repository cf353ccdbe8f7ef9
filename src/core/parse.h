/* Settings as people type them. Python and the command both read them here, so they agree.
 * Each parser trims its text, and returns NULL or why it cannot read it. */
#ifndef KVF_CORE_PARSE_H
#define KVF_CORE_PARSE_H

#include <limits.h>

#include "core/text.h"
#include "kvferry.h"

/* ---- parse_number.c. A number is written as 1500, 1,500, 1_500, 1500.0 or 1.5e3. ---- */

const char *kvf_parse_count(kvf_text text, uint64_t *count);
/* Every unit is a power of 1024, however it is spelt. */
const char *kvf_parse_size(kvf_text text, uint64_t *bytes);
/* With no unit, seconds. */
const char *kvf_parse_duration(kvf_text text, uint64_t *nanoseconds);
/* A number, or a device as PyTorch names it. With no number it is KVF_CURRENT_DEVICE. */
const char *kvf_parse_device(kvf_text text, int32_t *device);

/* ---- parse_name.c ---- */

/* Steps over `name` if the text starts with it. Case, spaces, - _ and . do not count in a name. */
bool kvf_skip_name(kvf_text *text, const char *name);
bool kvf_is_name(kvf_text text, const char *name);

const char *kvf_parse_switch(kvf_text text, bool *on);
/* Also takes the names that PyTorch and the engines give to the types. */
const char *kvf_parse_packing(kvf_text text, kvf_packing *packing);

/* ---- parse_path.c ---- */

/* Expands ~ and variables as a shell would, and takes file:// URLs. The name of a file that exists
 * stays as it is. */
const char *kvf_parse_path(const char *typed, char path[PATH_MAX]);

#endif
