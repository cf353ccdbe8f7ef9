/* The output repeats the command line, so a flag that shaped no figure has to be named. */
#include "bench/bench.h"

#include <stdio.h>
#include <string.h>

static bool lists_any(const char *list, const char *const *names)
{
    for (; *names != NULL; names++) {
        char word[32];
        snprintf(word, sizeof word, " %s ", *names);
        if (strstr(list, word) != NULL) {
            return true;
        }
    }
    return false;
}

void report_unused_flags(bench *b, const char *const *suites_run)
{
    const options *o = &b->options;
    const bool peaks = o->peak_bytes != 0;
    const struct {
        const char *name;
        bool is_given;
        const char *suites; /* that read it */
    } flags[] = {
        {"the model", o->names_model, " grid d2d h2h submit memory packed "},
        {"--page", o->pages != 0, " grid d2d h2h "},
        {"--layout", o->layouts != 0, " grid h2h "},
        {"--ids", o->orders != 0, " grid d2d h2h "},
        {"--direction", o->directions != 0 && !peaks,
         " grid pieces submit memory packed packed-pieces "},
        {"--piece", o->piece_bytes != 0, peaks ? " pieces " : " pieces disk "},
        {"--ids-on", o->id_place != KVF_HOST, " grid pieces d2d submit "},
        {"--route", o->route != KVF_ROUTE_AUTO,
         has_gpu(b) ? " grid pieces d2d disk packed packed-pieces " : ""},
        {"--all-routes", o->all_routes, has_gpu(b) ? " grid pieces d2d disk " : ""},
        {"--max-blocks", o->max_blocks != 0 && !has_gpu(b), ""},
        {"--dir", o->directory.name != NULL, " disk packed "},
        {"--fio", o->fio.name != NULL, " disk "},
        {"--peak-memory", peaks, " disk "},
        {"--kv-sample", o->kv_sample.name != NULL, " packed packed-pieces "},
        {"--kv-type", o->kv_type != 0, " packed packed-pieces "},
    };
    b->output.suite = "flags";
    for (size_t i = 0; i < LENGTH(flags); i++) {
        if (flags[i].is_given && !lists_any(flags[i].suites, suites_run)) {
            output_leave_out(&b->output, "%s has no effect on the suites that ran", flags[i].name);
        }
    }
}
