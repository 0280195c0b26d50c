/* Reads a prompt's token ids from standard input, and prints the likeliest tokens to follow, one by one.
 * Its rate goes to standard error.
 * Usage: generate MOST_TOKENS LAST_TOKEN THREADS */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "smollm2.h"

enum { MOST_PER_CALL = SMOLLM2_SIZE_TOKENS_MAX, VOCABULARY = SMOLLM2_OUT0_DIM2 };

static void *state, *workspace;
static int threads;

/* Adds these tokens to the cache, and gives the likeliest one after them. */
static int64_t feed(const int64_t *tokens, size_t count) {
    static float logits[SMOLLM2_OUT0_MAX_COUNT];
    static int64_t positions[MOST_PER_CALL], length;
    for (size_t n = 0; n < count; n++) positions[n] = length++;
    int status = smollm2_run(state, count, tokens, positions, logits, workspace, threads);
    if (status) {
        fprintf(stderr, "status %d (see smollm2.h): the cache is full, or a token is unknown\n", status);
        exit(1);
    }
    const float *last = logits + (count - 1) * VOCABULARY;
    int64_t best = 0;
    for (int64_t n = 1; n < VOCABULARY; n++)
        if (last[n] > last[best]) best = n;
    return best;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    if (argc != 4) return fprintf(stderr, "usage: %s MOST_TOKENS LAST_TOKEN THREADS\n", argv[0]), 2;
    threads = atoi(argv[3]);
    state = malloc(SMOLLM2_STATE_BYTES);
    workspace = malloc(SMOLLM2_WORKSPACE_BYTES(threads));
    if (!state || !workspace) return fprintf(stderr, "out of memory\n"), 1;
    smollm2_reset(state);

    int64_t prompt[MOST_PER_CALL], next = -1;
    for (;;) {
        size_t count = 0;
        while (count < MOST_PER_CALL && scanf("%" SCNd64, &prompt[count]) == 1) count++;
        if (count == 0) break;
        next = feed(prompt, count);
    }
    if (next < 0) return fprintf(stderr, "the prompt is empty\n"), 2;

    int written = 0; /* after the first, which came from the prompt */
    double began = seconds();
    for (int left = atoi(argv[1]); left > 0; left--, written++) {
        printf("%" PRId64 "\n", next);
        fflush(stdout);
        if (left == 1 || next == atoi(argv[2])) break;
        next = feed(&next, 1);
    }
    fprintf(stderr, "[C: %.1f tokens a second]\n", written / (seconds() - began));
    return 0;
}
