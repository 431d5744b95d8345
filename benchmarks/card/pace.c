/* Gives a real llama-server the pace of one GPU. Preloaded, it replaces each forward pass with a sleep.
 *
 * The server's scheduling, batching, cache and HTTP stay real. The costs are a roofline for an 8B model at
 * 4 bits on a 24 GB card: about 135 tokens/s alone, and 10,000 for a prompt. So this shows mechanisms, and
 * measures no real GPU. Not simulated: quantised caches, sampling on the card, adapters, experts, and sliding
 * and recurrent layers.
 *
 * CARD_POOL    the tokens of cache that the card holds
 * CARD_PERIOD  each token ends its answer with a chance of one in so many
 * CARD_LOG     optional: a file that gets "pass|copy MILLISECONDS TOKENS CELLS" for each cost
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define PASS_MS 7.0       /* reading the weights */
#define TOKEN_MS 0.09     /* their arithmetic */
#define OUTPUT_MS 0.25    /* sampling from a full-sized vocabulary */
#define CELL_MS 0.00018   /* reading one token's 128 KiB of cache */
#define PAIR_MS 0.0000035 /* one token attending to another */
#define COPY_MS 0.02      /* moving one token's cache to or from main memory */
#define FILE_MS 0.05      /* the same, to or from a file */

/* Of the model in model.py. Its cache is four tensors: keys and values for two layers. */
#define CELL_BYTES 8192.0
enum { CACHE_TENSORS = 4, END_TOKEN = 3, FIRST_WORD = 4, WORDS = 500 };

#define PADDING_ALLOWED 1.05 /* llama.cpp rounds each slot up */
enum { MASKED = 0xFC00 /* minus infinity in f16 */, ATTENTION_TILE = 256 };

#define REAL(name) ((__typeof__(&name)) dlsym(RTLD_NEXT, #name))

typedef struct ggml_tensor tensor;

static struct timespec now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time;
}

static void log_cost(const char *kind, double ms, long tokens, long cells) {
    static FILE *file;
    if (!file && getenv("CARD_LOG")) file = fopen(getenv("CARD_LOG"), "a");
    if (!file) return;
    fprintf(file, "%s %.3f %ld %ld\n", kind, ms, tokens, cells);
    fflush(file);
}

static void sleep_until(struct timespec began, double ms_later) {
    long ns = began.tv_nsec + (long) (ms_later * 1e6);
    struct timespec end = {began.tv_sec + ns / 1000000000, ns % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {}
}

/* As CUDA's attention does, skip each sequence's masked tail when a pass has several. */
static long cells_read(const tensor *mask, long rows) {
    long sequences = mask->ne[3];
    if (sequences == 1 || mask->type != GGML_TYPE_F16) return mask->ne[0] * sequences;
    long cells = 0;
    for (long sequence = 0; sequence < sequences; sequence++) {
        size_t offset = sequence * mask->nb[3] + (rows - 1) * mask->nb[1];
        const uint16_t *last_row = (const uint16_t *) ((char *) mask->data + offset);
        long used = mask->ne[0];
        while (used && last_row[used - 1] == MASKED) used--;
        cells += GGML_PAD(used, ATTENTION_TILE);
    }
    return cells;
}

/* A token follows from the one before it and its position. `answer` in model.py must agree. */
static int32_t successor(uint32_t token, uint32_t position, uint32_t period) {
    uint32_t count = position + 1;
    uint32_t mixed = count * 2654435761u;
    uint32_t word = (7 * token + (mixed >> 12)) % WORDS;
    uint32_t dice = ((mixed ^ word * 40503u) * 2246822519u) >> 12;
    if (dice % period == 0 || count % (2 * period) == 0) return END_TOKEN;
    return FIRST_WORD + word;
}

static void check_cache_fits(const tensor *written) {
    while (written->view_src) written = written->view_src;
    if (strncmp(written->name, "cache_", strlen("cache_")) != 0) return;
    double most_bytes = PADDING_ALLOWED * atol(getenv("CARD_POOL")) * CELL_BYTES;
    if (written->type == GGML_TYPE_F16 && CACHE_TENSORS * ggml_nbytes(written) <= most_bytes) return;
    fputs("card: the cache is quantised, or larger than the card\n", stderr);
    abort();
}

struct inputs {
    const tensor *tokens;
    const tensor *positions;
    const tensor *mask;
    const tensor *outputs; /* the indexes of the tokens that need logits */
};

static struct inputs read_graph(struct ggml_cgraph *graph) {
    struct inputs found = {0};
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const tensor *node = ggml_graph_node(graph, i);
        const char *op = ggml_op_name(node->op); /* the numbers differ between builds */
        if (!strcmp(op, "FLASH_ATTN_EXT")) found.mask = node->src[3];
        if (!strcmp(op, "SOFT_MAX")) found.mask = node->src[1];
        if (!strcmp(op, "SET_ROWS")) check_cache_fits(node);
        if (!strcmp(op, "ROPE")) found.positions = node->src[1];
        if (!strcmp(op, "GET_ROWS") && !found.tokens) found.tokens = node->src[1];
        if (!strcmp(op, "GET_ROWS") && found.positions) found.outputs = node->src[1];
    }
    return found;
}

static int32_t item(const tensor *vector, long index) {
    return ((const int32_t *) vector->data)[index];
}

static void write_logits(struct inputs inputs, tensor *logits) {
    long outputs = inputs.outputs->ne[0];
    if (!outputs) return;
    uint32_t period = atoi(getenv("CARD_PERIOD"));
    int32_t next[outputs]; /* read first: the logits may share memory with the inputs */
    for (long i = 0; i < outputs; i++) {
        int32_t index = item(inputs.outputs, i);
        next[i] = successor(item(inputs.tokens, index), item(inputs.positions, index), period);
    }
    memset(logits->data, 0, ggml_nbytes(logits));
    for (long i = 0; i < outputs; i++) ((float *) logits->data)[i * logits->ne[0] + next[i]] = 50;
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched, struct ggml_cgraph *graph) {
    struct timespec began = now();
    struct inputs inputs = read_graph(graph);
    if (!inputs.mask || !inputs.outputs) return REAL(ggml_backend_sched_graph_compute_async)(sched, graph);

    long tokens = inputs.positions->ne[0];
    long rows = tokens / inputs.mask->ne[3];
    long cells = cells_read(inputs.mask, rows);
    double ms = PASS_MS + TOKEN_MS * tokens + OUTPUT_MS * inputs.outputs->ne[0];
    ms += cells * (CELL_MS + PAIR_MS * rows);
    write_logits(inputs, ggml_graph_node(graph, -1));
    log_cost("pass", ms, tokens, cells);
    sleep_until(began, ms);
    return GGML_STATUS_SUCCESS;
}

/* The copies of a sequence's cache are really made, and then take as long as the card's would. */

static size_t copied(struct timespec began, double token_ms, size_t bytes) {
    double tokens = bytes / CELL_BYTES;
    log_cost("copy", token_ms * tokens, tokens, 0);
    sleep_until(began, token_ms * tokens);
    return bytes;
}

size_t llama_state_seq_get_data_ext(void *context, void *data, size_t size, int32_t id, uint32_t flags) {
    struct timespec began = now();
    return copied(began, COPY_MS, REAL(llama_state_seq_get_data_ext)(context, data, size, id, flags));
}

size_t llama_state_seq_set_data_ext(void *context, void *data, size_t size, int32_t id, uint32_t flags) {
    struct timespec began = now();
    return copied(began, COPY_MS, REAL(llama_state_seq_set_data_ext)(context, data, size, id, flags));
}

size_t llama_state_seq_save_file(void *context, void *path, int32_t id, void *tokens, size_t count) {
    struct timespec began = now();
    return copied(began, FILE_MS, REAL(llama_state_seq_save_file)(context, path, id, tokens, count));
}

size_t llama_state_seq_load_file(void *context, void *path, int32_t id, void *tokens, size_t most, void *count) {
    struct timespec began = now();
    return copied(began, FILE_MS, REAL(llama_state_seq_load_file)(context, path, id, tokens, most, count));
}
