// Preloaded into a real server, to give it a fault that it can't be made to show by itself.
// A fault is on while a file of its name lies in the folder $GGML_SHIM_FAULTS.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int has(const char *fault) {
    char path[4096];
    const char *folder = getenv("GGML_SHIM_FAULTS");
    return folder && snprintf(path, sizeof path, "%s/%s", folder, fault) > 0 && access(path, F_OK) == 0;
}

// "spin": a batch uses the CPU and never ends.
int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    int (*real)(void *, void *) = dlsym(RTLD_NEXT, __func__);
    if (has("spin"))
        for (volatile long turns = 0;; turns++) {}
    return real(scheduler, graph);
}

// "slow-disk": a file takes 20 kB a second.
size_t fwrite(const void *data, size_t size, size_t count, FILE *file) {
    size_t (*real)(const void *, size_t, size_t, FILE *) = dlsym(RTLD_NEXT, __func__);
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
