// Faults of a conversation, switched on as those of shim.c are. A pinned copy stands for the old build, and has none.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int has(const char *fault) {
    char path[4096], program[4096] = "";
    const char *folder = getenv("GGML_SHIM_FAULTS");
    if (readlink("/proc/self/exe", program, sizeof program - 1) > 0 && strstr(program, "/home/builds/"))
        return 0;
    return folder && snprintf(path, sizeof path, "%s/%s", folder, fault) > 0 && access(path, F_OK) == 0;
}

// "no-reuse": the KV cache seems to have lost its start, so every prompt is read whole.
int32_t llama_memory_seq_pos_min(void *memory, int32_t sequence) {
    int32_t (*real)(void *, int32_t) = dlsym(RTLD_NEXT, __func__);
    int32_t position = real(memory, sequence);
    return position >= 0 && has("no-reuse") ? 1 << 20 : position;
}

// "fatal-cache": moving a conversation into the prompt cache aborts the server.
size_t llama_state_seq_get_data_ext(void *context, uint8_t *to, size_t size, int32_t sequence, uint32_t flags) {
    size_t (*real)(void *, uint8_t *, size_t, int32_t, uint32_t) = dlsym(RTLD_NEXT, __func__);
    if (has("fatal-cache"))
        abort();
    return real(context, to, size, sequence, flags);
}

// "fatal-tools": the grammar of a tool call aborts the server.
void *llama_sampler_init_grammar(void *vocabulary, const char *grammar, const char *root) {
    void *(*real)(void *, const char *, const char *) = dlsym(RTLD_NEXT, __func__);
    if (has("fatal-tools") && strstr(grammar, "tool"))
        abort();
    return real(vocabulary, grammar, root);
}
