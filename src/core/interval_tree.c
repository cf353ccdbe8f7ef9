/* A treap: ordered by start, and balanced by a hash of each node's address. */
#include "core/interval_tree.h"

/* NOLINTBEGIN(misc-no-recursion): the depth is logarithmic */

static uint64_t priority(const kvf_interval *node)
{
    uint64_t bits = (uintptr_t)node * 0x9e3779b97f4a7c15u;
    return (bits ^ bits >> 32) * 0x9e3779b97f4a7c15u;
}

static int side_for(const kvf_interval *node, const kvf_interval *parent)
{
    return node->range.start != parent->range.start ? node->range.start > parent->range.start
                                                    : (uintptr_t)node > (uintptr_t)parent;
}

static void absorb(kvf_interval *node, const kvf_interval *below)
{
    if (below != NULL) {
        node->highest_end = kvf_max(node->highest_end, below->highest_end);
        node->oldest = kvf_min(node->oldest, below->oldest);
        node->newest = kvf_max(node->newest, below->newest);
    }
}

static void refresh(kvf_interval *node)
{
    node->highest_end = node->range.end;
    node->oldest = node->newest = node->sequence;
    absorb(node, node->children[0]);
    absorb(node, node->children[1]);
}

static void split(kvf_interval *tree, const kvf_interval *at, kvf_interval **lower,
                  kvf_interval **higher)
{
    if (tree == NULL) {
        *lower = *higher = NULL;
        return;
    }
    if (side_for(at, tree) == 1) {
        *lower = tree;
        split(tree->children[1], at, &tree->children[1], higher);
    } else {
        *higher = tree;
        split(tree->children[0], at, lower, &tree->children[0]);
    }
    refresh(tree);
}

static kvf_interval *join(kvf_interval *lower, kvf_interval *higher)
{
    if (lower == NULL || higher == NULL) {
        return lower != NULL ? lower : higher;
    }
    kvf_interval *top = priority(lower) > priority(higher) ? lower : higher;
    if (top == lower) {
        lower->children[1] = join(lower->children[1], higher);
    } else {
        higher->children[0] = join(lower, higher->children[0]);
    }
    refresh(top);
    return top;
}

void kvf_interval_insert(kvf_interval **tree, kvf_interval *node)
{
    node->root = tree;
    node->children[0] = node->children[1] = NULL;
    refresh(node);
    for (; *tree != NULL && priority(*tree) > priority(node);
         tree = &(*tree)->children[side_for(node, *tree)]) {
        absorb(*tree, node);
    }
    split(*tree, node, &node->children[0], &node->children[1]);
    refresh(node);
    *tree = node;
}

static void remove_from(kvf_interval **tree, const kvf_interval *node)
{
    kvf_interval *top = *tree;
    if (top == node) {
        *tree = join(node->children[0], node->children[1]);
    } else {
        remove_from(&top->children[side_for(node, top)], node);
        refresh(top);
    }
}

void kvf_interval_remove(const kvf_interval *node)
{
    remove_from(node->root, node);
}

void kvf_interval_visit(const kvf_interval *tree, kvf_range range,
                        void (*visit)(void *state, void *owner), void *state)
{
    for (; tree != NULL && tree->highest_end > range.start; tree = tree->children[0]) {
        if (tree->range.start < range.end) {
            kvf_interval_visit(tree->children[1], range, visit, state);
            if (tree->range.end > range.start) {
                visit(state, tree->owner);
            }
        }
    }
}

const kvf_interval *kvf_interval_newest(const kvf_interval *tree, kvf_range range, uint64_t limit,
                                        const kvf_interval *best)
{
    if (tree == NULL || tree->highest_end <= range.start || tree->oldest > limit ||
        (best != NULL && tree->newest <= best->sequence)) {
        return best;
    }
    kvf_interval *const *children = tree->children;
    if (tree->range.start >= range.end) {
        return kvf_interval_newest(children[0], range, limit, best);
    }
    if (tree->range.end > range.start && tree->sequence <= limit &&
        (best == NULL || tree->sequence > best->sequence)) {
        best = tree;
    }
    int newer = children[1] != NULL && children[1]->newest == tree->newest;
    best = kvf_interval_newest(children[newer], range, limit, best);
    return kvf_interval_newest(children[!newer], range, limit, best);
}

/* NOLINTEND(misc-no-recursion) */
