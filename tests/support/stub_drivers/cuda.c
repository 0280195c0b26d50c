/* libcuda.so.1, compiled against NVIDIA's header, which checks each signature and supplies its version. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

static char primary_context;
static int retained;
static __thread CUcontext contexts[64];
static __thread int depth;

#define READY REQUIRE(gpu_is_ready(), NOT_INITIALIZED)
#define DEVICE(device) READY; REQUIRE(device == 0, INVALID_DEVICE)
#define CURRENT READY; REQUIRE(contexts[depth] && retained, INVALID_CONTEXT)

static int capability(void) { return atoi(gpu_setting("STUB_CHIP", "sm_90") + 3); }

int stub_context_depth(void) { return depth + (contexts[0] != 0); }

CUresult cuInit(unsigned flags) { return gpu_init(flags); }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return OK; }
CUresult cuDeviceGetCount(int *count) { READY; *count = 1; return OK; }
CUresult cuDeviceGet(CUdevice *device, int number) { DEVICE(number); *device = number; return OK; }

CUresult cuGetErrorName(CUresult status, const char **name) {
  *name = status == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : status ? "CUDA_ERROR_UNKNOWN" : "CUDA_SUCCESS";
  return OK;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  DEVICE(device);
  REQUIRE(name && length > 0, INVALID_VALUE);
  snprintf(name, length, "Stub NVIDIA GPU");
  return OK;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  DEVICE(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; return OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; return OK;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = MULTIPROCESSORS; return OK;
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH: *value = 1; return OK;
    default: return gpu_refuse(__func__, "an attribute that the stub has", INVALID_VALUE);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  DEVICE(device);
  retained++;
  *context = (CUcontext)&primary_context;
  return OK;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  DEVICE(device);
  REQUIRE(retained > 0, INVALID_CONTEXT);
  retained--;
  return OK;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  READY;
  REQUIRE(context == (CUcontext)&primary_context && depth < 63, INVALID_CONTEXT);
  contexts[++depth] = context;
  return OK;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  REQUIRE(depth > 0, INVALID_CONTEXT);
  if (context) *context = contexts[depth];
  depth--;
  return OK;
}

CUresult cuCtxSetCurrent(CUcontext context) { READY; contexts[depth] = context; return OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { READY; *context = contexts[depth]; return OK; }
CUresult cuCtxGetDevice(CUdevice *device) { CURRENT; *device = 0; return OK; }
CUresult cuCtxSynchronize(void) { CURRENT; return gpu_wait_for_all(); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { CURRENT; return gpu_create_stream((void **)stream, flags); }
CUresult cuStreamDestroy(CUstream stream) { CURRENT; return gpu_destroy_stream(stream); }
CUresult cuStreamSynchronize(CUstream stream) { CURRENT; return gpu_wait(stream); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) { CURRENT; return gpu_allocate((uintptr_t *)address, bytes); }
CUresult cuMemFree(CUdeviceptr address) { CURRENT; return gpu_free(address); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t bytes, CUstream stream) {
  CURRENT;
  return gpu_copy(target, 1, (uintptr_t)source, 0, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t bytes, CUstream stream) {
  CURRENT;
  return gpu_copy((uintptr_t)target, 0, source, 1, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  CURRENT;
  return gpu_copy(target, 1, source, 1, bytes, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t bytes) {
  return cuMemcpyHtoDAsync(target, source, bytes, 0) ?: gpu_wait(0);
}

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoHAsync(target, source, bytes, 0) ?: gpu_wait(0);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t bytes, CUstream stream) {
  CURRENT;
  return gpu_fill(target, byte, bytes, stream);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  CURRENT;
  const char *target = image ? strstr(image, "\n.target sm_") : 0;
  REQUIRE(!target || atoi(target + 12) <= capability(), CUDA_ERROR_INVALID_PTX);
  return gpu_load((void **)module, image);
}

CUresult cuModuleUnload(CUmodule module) { CURRENT; return gpu_unload(module); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  CURRENT;
  return gpu_find((void **)function, module, name);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared) {
  CURRENT;
  return gpu_occupancy(blocks, function, threads);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
  CURRENT;
  REQUIRE(!extra, INVALID_VALUE);
  return gpu_launch(function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, parameters, 0);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                   unsigned by, unsigned bz, unsigned shared, CUstream stream, void **parameters) {
  CURRENT;
  return gpu_launch(function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, parameters, 1);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  CURRENT;
  REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
  return gpu_begin_capture(stream);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { CURRENT; return gpu_end_capture(stream, (void **)graph); }

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  CURRENT;
  REQUIRE(!flags, INVALID_VALUE);
  return gpu_instantiate((void **)executable, graph);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { CURRENT; return gpu_launch_graph(executable, stream); }
CUresult cuGraphDestroy(CUgraph graph) { READY; return gpu_destroy_graph(graph, 0); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { READY; return gpu_destroy_graph(executable, 1); }

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
  char versioned[256];
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, versioned) ?: dlsym(RTLD_DEFAULT, name);
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return OK;
}
