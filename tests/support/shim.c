// Preloaded into a real server, to give it a fault that it can't be made to show by itself.
// A fault is on while a file of its name lies in the folder $GGML_SHIM_FAULTS.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int has(const char *fault) {
    char path[4096];
    const char *folder = getenv("GGML_SHIM_FAULTS");
    return folder && snprintf(path, sizeof path, "%s/%s", folder, fault) > 0 && access(path, F_OK) == 0;
}

// "spin": a batch uses the CPU and never ends. "lost-device": every batch fails. "slow-batch": each takes
// a tenth of a second more.
int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    int (*real)(void *, void *) = dlsym(RTLD_NEXT, __func__);
    if (has("spin"))
        for (volatile long turns = 0;; turns++) {}
    if (has("slow-batch"))
        usleep(100000);
    return has("lost-device") ? -1 : real(scheduler, graph);
}

// "one-token": whatever the prompt, one token is by far the likeliest.
float *llama_get_logits_ith(void *context, int index) {
    float *(*real)(void *, int) = dlsym(RTLD_NEXT, __func__);
    float *logits = real(context, index);
    if (logits && has("one-token"))
        logits[700] = 1000;
    return logits;
}

// "slow-disk": a file takes 20 kB a second. "full-disk": it ends after 20 kB. "stalled-disk": it waits.
size_t fwrite(const void *data, size_t size, size_t count, FILE *file) {
    size_t (*real)(const void *, size_t, size_t, FILE *) = dlsym(RTLD_NEXT, __func__);
    while (fileno(file) > 2 && has("stalled-disk"))
        usleep(100000);
    if (fileno(file) > 2 && has("full-disk") && ftell(file) + size * count > 20000) {
        errno = ENOSPC;
        return 0;
    }
    if (fileno(file) <= 2 || !has("slow-disk"))
        return real(data, size, count, file);
    for (size_t done = 0, total = size * count; done < total; done += 1000) {
        size_t part = total - done < 1000 ? total - done : 1000;
        real((const char *)data + done, 1, part, file);
        fflush(file);
        usleep(part * 50);
    }
    return count;
}

// "slow-disk" again, for reading a saved conversation. "fatal-restore": reading one aborts the server.
size_t fread(void *data, size_t size, size_t count, FILE *file) {
    size_t (*real)(void *, size_t, size_t, FILE *) = dlsym(RTLD_NEXT, __func__);
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fileno(file));
    int reads_a_slot = size * count >= 1000 && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/conversations-");
    if (reads_a_slot && has("fatal-restore"))
        abort();
    if (!reads_a_slot || !has("slow-disk"))
        return real(data, size, count, file);
    for (size_t done = 0, total = size * count; done < total; done += 1000) {
        size_t part = total - done < 1000 ? total - done : 1000;
        if (real((char *)data + done, 1, part, file) < part)
            return 0;
        usleep(part * 50);
    }
    return count;
}
