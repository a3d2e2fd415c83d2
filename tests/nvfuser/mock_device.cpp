// Preloaded into the tests where there is no GPU. It describes an A100 or an H100 to nvFuser, so that the real
// segmenter, scheduler and NVRTC run. Allocations give meta tensors. Kernels are counted, and never run.
// Torch itself still sees no device.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <elf.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

namespace {

cudaDeviceProp describe(int architecture) {
  const bool hopper = architecture >= 90;
  cudaDeviceProp device{};
  strcpy(device.name, "mock device");
  device.major = architecture / 10;
  device.minor = architecture % 10;
  device.warpSize = 32;
  device.multiProcessorCount = hopper ? 132 : 108;
  device.maxBlocksPerMultiProcessor = 32;
  device.maxThreadsPerMultiProcessor = 2048;
  device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
  device.maxThreadsDim[2] = 64;
  device.maxGridSize[0] = 2147483647;
  device.maxGridSize[1] = device.maxGridSize[2] = 65535;
  device.regsPerBlock = device.regsPerMultiprocessor = 65536;
  device.sharedMemPerBlock = 48 << 10;
  device.sharedMemPerMultiprocessor = (hopper ? 228 : 164) << 10;
  device.reservedSharedMemPerBlock = 1 << 10;
  device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor - device.reservedSharedMemPerBlock;
  device.l2CacheSize = (hopper ? 50 : 40) << 20;
  device.totalGlobalMem = 80ull << 30;
  device.memoryBusWidth = 5120;
  device.cooperativeLaunch = 1;
  return device;
}

cudaDeviceProp device = describe(80);
std::atomic<int> launches{0};
std::atomic<int> loaded_architecture{0};

int attribute(int* value, int which) {
  switch (which) {
    case cudaDevAttrClockRate: *value = 1410000; break;
    case cudaDevAttrMemoryClockRate: *value = 1593000; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = device.memoryBusWidth; break;
    case cudaDevAttrMultiProcessorCount: *value = device.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = device.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrComputeCapabilityMajor: *value = device.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = device.minor; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = device.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = device.sharedMemPerBlockOptin; break;
    default:
      fprintf(stderr, "mock device: attribute %d is not described\n", which);
      return cudaErrorInvalidValue;
  }
  return 0;
}

int succeed() { return 0; }
int refuse() { return CUDA_ERROR_NOT_SUPPORTED; }
int give_handle(void** handle) { return *handle = &device, 0; }
int give_zero(int* value) { return *value = 0, 0; }
int give_one(int* value) { return *value = 1, 0; }
int give_block_count(int* value) { return *value = device.maxBlocksPerMultiProcessor, 0; }
int give_name(char* text) { return strcpy(text, device.name), 0; }
int give_error_text(int, const char** text) { return *text = "not supported by the mock device", 0; }
int give_shared_memory(size_t* bytes) { return *bytes = device.sharedMemPerBlockOptin, 0; }
int launch() { return ++launches, 0; }

// The low byte of a cubin's flags is the architecture that it was built for.
int load_module(void** handle, const Elf64_Ehdr* image) {
  loaded_architecture = memcmp(image->e_ident, ELFMAG, SELFMAG) ? 0 : image->e_flags & 0xff;
  return give_handle(handle);
}

const struct {
  const char* prefix;
  void* function;
} driver[] = {
    {"cuDeviceGetAttribute", (void*)attribute},
    {"cuDeviceGetName", (void*)give_name},
    {"cuFuncGet", (void*)give_zero},
    {"cuFuncSet", (void*)succeed},
    {"cuGetError", (void*)give_error_text},
    {"cuLaunch", (void*)launch},
    {"cuModuleGetFunction", (void*)give_handle},
    {"cuModuleLoad", (void*)load_module},
    {"cuModuleUnload", (void*)succeed},
    {"cuOccupancyAvailableDynamicSMem", (void*)give_shared_memory},
    {"cuOccupancyMaxActiveBlocks", (void*)give_block_count},
    {"cuOccupancy", (void*)give_one},
    {"", (void*)refuse},
};

}  // namespace

extern "C" {

void mock_set_architecture(int architecture) { device = describe(architecture), loaded_architecture = -1; }
int mock_loaded_architecture() { return loaded_architecture; }
int mock_launches() { return launches; }

cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int) { return *result = device, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return (cudaError_t)attribute(value, which);
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* status) {
  auto* entry = driver;
  while (strncmp(name, entry->prefix, strlen(entry->prefix))) ++entry;
  *function = entry->function;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"

static void* from_torch(const char* symbol) {
  void* function = dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), symbol);
  if (!function) {
    fprintf(stderr, "mock device: torch has no %s\n", symbol);
    abort();
  }
  return function;
}

// Torch's types, as far as the calling convention needs them. Its headers would take a minute to compile.
namespace c10 {
template <typename T>
struct ArrayRef {
  const T* data;
  size_t size;
};
enum class ScalarType : signed char {};
enum class Layout : signed char {};
enum class MemoryFormat : signed char {};
struct Device {
  signed char type, index;
};
struct DataPtr {
  void* data;
  void (*deleter)(void*);
  void* context;
  Device device;
  ~DataPtr() {}
};
}  // namespace c10

constexpr c10::Device gpu{1, 0}, meta{14, -1};

// Its tensors have no memory and torch computes only their shapes, but they claim to be on the GPU.
struct PretendingAllocator {
  virtual ~PretendingAllocator() {}
  virtual c10::DataPtr allocate(size_t) { return {nullptr, [](void*) {}, nullptr, gpu}; }
};

extern "C" void mock_meta_is_cuda(bool pretend) {
  static auto* get = (void* (*)(const signed char&))from_torch("_ZN3c1012GetAllocatorERKNS_10DeviceTypeE");
  static auto* set =
      (void (*)(signed char, void*, unsigned char))from_torch("_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh");
  static void* original = get(meta.type);
  static PretendingAllocator pretending;
  set(meta.type, pretend ? &pretending : original, 0);
}

namespace c10::cuda {
struct CUDAStream {
  Device device;
  long id;
  cudaStream_t stream() const;
};
cudaStream_t CUDAStream::stream() const { return nullptr; }
CUDAStream getCurrentCUDAStream(signed char) { return {gpu, 0}; }
signed char current_device() { return 0; }
cudaError_t GetDevice(signed char* index) { return *index = 0, cudaSuccess; }
signed char MaybeExchangeDevice(signed char) { return 0; }
signed char ExchangeDevice(signed char) { return 0; }
cudaError_t MaybeSetDevice(signed char) { return cudaSuccess; }
cudaError_t SetDevice(signed char, bool) { return cudaSuccess; }
}  // namespace c10::cuda

namespace at::cuda {
cudaDeviceProp* getDeviceProperties(signed char) { return &device; }
cudaDeviceProp* getCurrentDeviceProperties() { return &device; }
int warp_size() { return device.warpSize; }
namespace jit {
void initializeCudaContext() {}
}  // namespace jit
}  // namespace at::cuda

namespace at {
struct Tensor {
  void* impl;
  ~Tensor() {}
};
}  // namespace at

namespace at::native {
using namespace c10;
using std::optional;

Tensor empty_strided_cuda(
    ArrayRef<long> sizes, ArrayRef<long> strides, optional<ScalarType> dtype, optional<Layout> layout,
    optional<Device>, optional<bool> pinned) {
  static auto* empty_strided_meta = (decltype(&empty_strided_cuda))from_torch(
      "_ZN2at6detail18empty_strided_metaEN3c108ArrayRefIlEES3_St8optionalINS1_10ScalarTypeEES4_INS1_6LayoutEES4_INS1_6DeviceEES4_IbE");
  return empty_strided_meta(sizes, strides, dtype, layout, meta, pinned);
}

Tensor empty_cuda(
    ArrayRef<long> sizes, optional<ScalarType> dtype, optional<Layout> layout, optional<Device>,
    optional<bool> pinned, optional<MemoryFormat> format) {
  static auto* empty_meta = (decltype(&empty_cuda))from_torch(
      "_ZN2at6detail10empty_metaEN3c108ArrayRefIlEESt8optionalINS1_10ScalarTypeEES4_INS1_6LayoutEES4_INS1_6DeviceEES4_IbES4_INS1_12MemoryFormatEE");
  return empty_meta(sizes, dtype, layout, meta, pinned, format);
}
}  // namespace at::native
