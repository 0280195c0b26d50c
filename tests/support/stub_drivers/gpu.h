/* A stand-in for a GPU, behind the stub drivers. It is as strict as the vendors' documents allow: the host
   cannot touch its memory, and work runs only when its stream is waited for. */
#include <stddef.h>
#include <stdint.h>

/* CUDA and HIP agree on these numbers. */
enum {
  OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
  INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209, INVALID_HANDLE = 400, ILLEGAL_STATE = 401,
  NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, LAUNCH_FAILED = 719, COOPERATIVE_LAUNCH_TOO_LARGE = 720,
  CAPTURE_UNSUPPORTED = 900,
};
enum { MULTIPROCESSORS = 3, BLOCKS_PER_MULTIPROCESSOR = 2 };

/* Refuses a call that breaks the rules, and says which on standard error. */
#define REQUIRE(rule, status) \
  do { if (!(rule)) return gpu_refuse(__func__, #rule, status); } while (0)
#define TRY(call) \
  do { int status_ = (call); if (status_) return status_; } while (0)

int gpu_refuse(const char *function, const char *rule, int status);
const char *gpu_setting(const char *name, const char *otherwise);
int gpu_init(unsigned flags);
int gpu_is_ready(void);

int gpu_allocate(uintptr_t *address, size_t bytes);
int gpu_free(uintptr_t address);

/* A null stream is the default one. */
int gpu_create_stream(void **stream, unsigned flags);
int gpu_destroy_stream(void *stream);
int gpu_wait(void *stream);
int gpu_wait_for_all(void);
int gpu_copy(uintptr_t target, int to_device, uintptr_t source, int from_device, size_t bytes, void *stream);
int gpu_fill(uintptr_t target, int byte, size_t bytes, void *stream);

int gpu_load(void **module, const void *image);
int gpu_unload(void *module);
int gpu_find(void **function, void *module, const char *name);
int gpu_occupancy(int *blocks, void *function, int threads);
int gpu_launch(void *function, const unsigned shape[7], void *stream, void **parameters, int cooperative);

int gpu_begin_capture(void *stream);
int gpu_end_capture(void *stream, void **graph);
int gpu_instantiate(void **executable, void *graph);
int gpu_launch_graph(void *executable, void *stream);
int gpu_destroy_graph(void *graph, int is_executable);
