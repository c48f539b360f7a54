/* A stand-in for NVIDIA's driver, under the real numba-cuda. It has two GPUs, and runs no kernel.
 *
 * It is as strict as a driver may be: a call needs its GPU's context on the calling thread, a copy must lie within
 * one allocation on each side, and nothing is copied before its stream is synchronized.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801 };
enum { PINNED = -1, MOST = 1024, MAJOR = 75, MINOR = 76 };
#define CONTEXT (contexts[depth])
#define NEEDS(condition, error) if (!(condition)) return refusals++, error

/* What the checks set and read. */
long capability = 90, free_bytes = 1L << 30, broken, refusals, launches, most_busy_streams;

static __thread long contexts[MOST], depth; /* a context is its GPU's number, plus one */
static struct { char *start; size_t size; long owner; } blocks[MOST];
typedef struct { long context, queued; struct { void *to, *from; size_t size; } copies[MOST]; } Stream;
typedef struct { unsigned grid[3], block[3], shared; Stream *stream; } Launch;
static long busy_streams;

static int allocate(void **start, size_t size, long owner) {
    int i = 0;
    while (blocks[i].start) i++;
    blocks[i].start = *start = memset(malloc(size), 0xAB, size), blocks[i].size = size, blocks[i].owner = owner;
    return OK;
}

static int block_of(char *start, size_t size, long owner) {
    for (int i = 0; i < MOST; i++)
        if (blocks[i].owner == owner && blocks[i].start <= start && start + size <= blocks[i].start + blocks[i].size)
            return i;
    return -1;
}

static int release(void *start, long owner) {
    int i = block_of(start, 1, owner);
    NEEDS(CONTEXT && i >= 0, INVALID_CONTEXT);
    free_bytes += owner == PINNED ? 0 : blocks[i].size;
    free(start), memset(&blocks[i], 0, sizeof blocks[i]);
    return OK;
}

static int queue(Stream *stream, void *to, void *from, size_t size, void *host, void *device) {
    NEEDS(stream && stream->context == CONTEXT, INVALID_CONTEXT);
    NEEDS(block_of(host, size, PINNED) >= 0 && block_of(device, size, CONTEXT) >= 0, INVALID_VALUE);
    long i = stream->queued++;
    stream->copies[i].to = to, stream->copies[i].from = from, stream->copies[i].size = size;
    if (!i && ++busy_streams > most_busy_streams) most_busy_streams = busy_streams;
    return OK;
}

int cuMemcpyHtoDAsync(void *to, void *from, size_t size, Stream *s) { return queue(s, to, from, size, from, to); }
int cuMemcpyDtoHAsync(void *to, void *from, size_t size, Stream *s) { return queue(s, to, from, size, to, from); }

int cuStreamSynchronize(Stream *stream) {
    for (long i = 0; i < stream->queued; i++)
        memcpy(stream->copies[i].to, stream->copies[i].from, stream->copies[i].size);
    busy_streams -= stream->queued > 0, stream->queued = 0;
    return broken ? ILLEGAL_ADDRESS : OK;
}

int cuStreamCreate(Stream **stream) {
    NEEDS(CONTEXT, INVALID_CONTEXT);
    (*stream = calloc(1, sizeof **stream))->context = CONTEXT;
    return OK;
}

int cuMemAlloc(void **start, size_t size) {
    NEEDS(CONTEXT, INVALID_CONTEXT);
    return (long)size > free_bytes ? OUT_OF_MEMORY : (free_bytes -= size, allocate(start, size, CONTEXT));
}

int cuMemHostAlloc(void **start, size_t size) { NEEDS(CONTEXT, INVALID_CONTEXT); return allocate(start, size, PINNED); }
int cuMemFree(void *start) { return release(start, CONTEXT); }
int cuMemFreeHost(void *start) { return release(start, PINNED); }
int cuMemGetInfo(long *left, long *all) { NEEDS(CONTEXT, INVALID_CONTEXT); *left = free_bytes, *all = 2L << 30; return OK; }

int cuLaunchKernelEx(Launch *launch) {
    NEEDS(launch->stream && launch->stream->context == CONTEXT, INVALID_CONTEXT);
    return launches++, OK;
}

int cuLibraryLoadData(void **library, void *image) {
    NEEDS(!memcmp(image, "\177ELF", 4), INVALID_IMAGE); /* machine code, and not PTX */
    return *library = malloc(1), OK;
}

int cuLibraryGetKernel(void **kernel) { return *kernel = malloc(1), OK; }
int cuKernelGetAttribute(int *value) { return *value = 0, OK; }
int cuDriverGetVersion(int *version) { return *version = 12090, OK; }
int cuDeviceGetCount(int *count) { return *count = 2, OK; }
int cuDeviceGet(int *device, int number) { return *device = number, OK; }
int cuDeviceGetName(char *name) { return strcpy(name, "Stand-in"), OK; }
int cuDeviceGetUuid(char *uuid) { return memset(uuid, 0, 16), OK; }
int cuDeviceGetAttribute(int *value, int of) { return *value = of == MAJOR ? capability / 10 : of == MINOR ? capability % 10 : 0, OK; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, OK; }
int cuCtxGetCurrent(long *context) { return *context = CONTEXT, OK; }
int cuCtxGetDevice(int *device) { return CONTEXT ? *device = CONTEXT - 1, OK : INVALID_CONTEXT; }
int cuCtxSetCurrent(long context) { return depth += !depth, CONTEXT = context, OK; }
int cuCtxPushCurrent(long context) { NEEDS(depth < MOST - 1, INVALID_VALUE); return contexts[++depth] = context, OK; }
int cuCtxPopCurrent(long *context) { NEEDS(depth, INVALID_CONTEXT); return *context = contexts[depth--], OK; }
int cuGetErrorName(int error, char **name) { return *name = "CUDA_ERROR", OK; }
int cuGetErrorString(int error, char **text) { return *text = "The stand-in refuses", OK; }
int cuInit(void) { return OK; }
int cuStreamDestroy(void) { return OK; }
int cuLibraryUnload(void) { return OK; }
int cuDevicePrimaryCtxRelease(void) { return OK; }

static int any_other_call(void) { return refusals++, NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char *name, void **function) {
    void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return *function = found ? found : (void *)any_other_call, OK;
}
