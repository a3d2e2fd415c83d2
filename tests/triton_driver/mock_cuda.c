/* Stands in for libcuda.so.1 under Triton's own launcher. It runs nothing, and keeps the last launch. */

struct config {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
};

long long last_launch[8]; /* programs, threads, stream, module, three pointers and a size */
static long long modules;

int cuLaunchKernelEx(const struct config *config, void *function, void **parameters, void **extra) {
  last_launch[0] = config->grid[0] * config->grid[1] * config->grid[2];
  last_launch[1] = config->block[0];
  last_launch[2] = (long long)config->stream;
  last_launch[3] = (long long)function;
  for (int i = 0; i < 3; i++) last_launch[4 + i] = *(long long *)parameters[i];
  last_launch[7] = *(int *)parameters[3];
  return 0;
}

int cuModuleLoadData(long long *module, const void *image) { return *module = ++modules, 0; }
int cuModuleGetFunction(long long *function, long long module, const char *name) { return *function = module, 0; }
int cuCtxGetCurrent(long long *context) { return *context = 1, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 48 << 10, 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = 1024, 0; }

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetCount) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuPointerGetAttribute) SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)
