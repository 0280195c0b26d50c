/* libamdhip64.so, with the signatures and numbers of ROCm 6. */
#include <elf.h>
#include <stdio.h>
#include <string.h>

#include "gpu.h"

enum { ATTRIBUTE_MULTIPROCESSOR_COUNT = 63, PROPERTIES_BYTES = 1472, ARCHITECTURE_NAME_AT = 1160 };

/* HIP initialises itself on first use. */
#define READY TRY(gpu_init(0))
#define DEVICE(device) READY; REQUIRE(device == 0, INVALID_DEVICE)

static const char *chip(void) { return gpu_setting("STUB_CHIP", "gfx942"); }

/* EF_AMDGPU_MACH */
static unsigned machine(void) { return !strcmp(chip(), "gfx90a") ? 0x3f : !strcmp(chip(), "gfx942") ? 0x4c : 0x41; }

const char *hipGetErrorName(int status) {
  switch (status) {
    case OK: return "hipSuccess";
    case INVALID_VALUE: return "hipErrorInvalidValue";
    case OUT_OF_MEMORY: return "hipErrorOutOfMemory";
    case NO_DEVICE: return "hipErrorNoDevice";
    default: return "hipErrorUnknown";
  }
}

int hipInit(unsigned flags) { return gpu_init(flags); }
int hipGetDeviceCount(int *count) { READY; *count = 1; return OK; }
int hipGetDevice(int *device) { READY; *device = 0; return OK; }
int hipSetDevice(int device) { DEVICE(device); return OK; }
int hipDeviceSynchronize(void) { READY; return gpu_wait_for_all(); }

int hipGetDevicePropertiesR0600(char *properties, int device) {
  DEVICE(device);
  strcpy(memset(properties, 0, PROPERTIES_BYTES), "Stub AMD GPU");
  snprintf(properties + ARCHITECTURE_NAME_AT, 256, "%s:sramecc+:xnack-", chip());
  return OK;
}

int hipDeviceGetAttribute(int *value, int attribute, int device) {
  DEVICE(device);
  REQUIRE(attribute == ATTRIBUTE_MULTIPROCESSOR_COUNT, INVALID_VALUE);
  *value = MULTIPROCESSORS;
  return OK;
}

int hipStreamCreateWithFlags(void **stream, unsigned flags) { READY; return gpu_create_stream(stream, flags); }
int hipStreamSynchronize(void *stream) { READY; return gpu_wait(stream); }
int hipMalloc(uintptr_t *address, size_t bytes) { READY; return gpu_allocate(address, bytes); }
int hipFree(uintptr_t address) { READY; return gpu_free(address); }
int hipMemcpyHtoDAsync(uintptr_t to, uintptr_t from, size_t bytes, void *stream) { return gpu_copy(to, 1, from, 0, bytes, stream); }
int hipMemcpyDtoHAsync(uintptr_t to, uintptr_t from, size_t bytes, void *stream) { return gpu_copy(to, 0, from, 1, bytes, stream); }
int hipMemcpyDtoDAsync(uintptr_t to, uintptr_t from, size_t bytes, void *stream) { return gpu_copy(to, 1, from, 1, bytes, stream); }

int hipModuleLoadData(void **module, const Elf64_Ehdr *image) {
  READY;
  REQUIRE(image && !memcmp(image, ELFMAG, SELFMAG) && image->e_type == ET_DYN, INVALID_IMAGE);
  REQUIRE(image->e_machine == EM_AMDGPU && (image->e_flags & 0xff) == machine(), NO_BINARY_FOR_GPU);
  return gpu_load(module, image);
}

int hipModuleUnload(void *module) { return gpu_unload(module); }
int hipModuleGetFunction(void **function, void *module, const char *name) { return gpu_find(function, module, name); }

int hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *function, int threads, size_t shared) {
  return gpu_occupancy(blocks, function, threads);
}

int hipModuleLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, void *stream, void **parameters, void **extra) {
  REQUIRE(!extra && (uint64_t)gx * bx < 1ull << 32, INVALID_VALUE);
  return gpu_launch(function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, parameters, 0);
}

int hipModuleLaunchCooperativeKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                     unsigned bz, unsigned shared, void *stream, void **parameters) {
  return gpu_launch(function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, parameters, 1);
}
