/* A stand-in for libcuda.so.1: enough for a framework to list GPUs, and nothing to compute with.
 *
 * FAKE_CUDA_INIT        what cuInit returns (default 0)
 * FAKE_CUDA_HANG        if set, cuInit never returns
 * FAKE_CUDA_CAPABILITY  major * 10 + minor (default 80)
 * FAKE_CUDA_VERSION     what cuDriverGetVersion gives (default 13000)
 *
 * It has one card. As with the real driver, CUDA_VISIBLE_DEVICES can hide it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NO_DEVICE = 100, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

static int setting(const char *name, int fallback) {
    const char *value = getenv(name);
    return value ? atoi(value) : fallback;
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    while (getenv("FAKE_CUDA_HANG")) sleep(1);
    return setting("FAKE_CUDA_INIT", visible && visible[0] != '0' ? NO_DEVICE : SUCCESS);
}

int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA_VERSION", 13000); return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Fake GPU"); return SUCCESS; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)16 << 30; return SUCCESS; }

int cuDeviceGetPCIBusId(char *id, int size, int device) {
    snprintf(id, size, "0000:01:00.0");
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = setting("FAKE_CUDA_CAPABILITY", 80);
    /* 64 passes for every size and count that a framework asks about. */
    *value = attribute == CAPABILITY_MAJOR ? capability / 10 : attribute == CAPABILITY_MINOR ? capability % 10 : 64;
    return SUCCESS;
}

int cuDeviceGetProperties(void *properties, int device) { return SUCCESS; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_FAKE"; return SUCCESS; }
int cuGetErrorString(int error, const char **text) { *text = "fake error"; return SUCCESS; }
