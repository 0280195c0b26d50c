#define _GNU_SOURCE
#include "gpu.h"

#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST_PARAMETERS = 512, MOST_OBJECTS = 1 << 16, POISON = 0xFF };

/* For tests to read. */
struct { long refusals, launches, cooperative_launches, graph_launches, transfers, objects[8]; } stub_counts;

/* hlow.backends.gpu.simulator.state.KernelRecord */
typedef struct { int64_t entry, waits, stack_bytes, warp, variables, variable_count, parameters, threads; } Record;

typedef struct Object Object;
typedef struct {
  enum { COPY, FILL, LAUNCH } kind;
  uintptr_t target, source;
  int to_device, from_device, cooperative;
  size_t bytes;
  Object *function;
  unsigned blocks, threads;
  uintptr_t *arguments;
} Work;
typedef struct { Work *items; size_t count; } Queue;

/* Objects are never reused, so a stale handle is always caught. */
typedef enum { DEAD, MEMORY, STREAM, MODULE, FUNCTION, GRAPH, EXECUTABLE } Kind;
struct Object {
  Kind kind;
  char *start;
  size_t bytes;
  Queue queue, captured;
  int is_capturing, blocks_default_stream;
  void *library;
  Object *module;
  Record *record;
};

static Object objects[MOST_OBJECTS] = {{.kind = STREAM}};
static size_t object_count = 1, used_bytes, capacity;
static int is_ready, lasting_error;

#define EACH(x, wanted) for (Object *x = objects; x < objects + object_count; x++) if (x->kind == (wanted))

static Object *create(Kind kind) {
  if (object_count == MOST_OBJECTS) abort();
  stub_counts.objects[kind]++;
  objects[object_count].kind = kind;
  return &objects[object_count++];
}

static int destroy(Object *x) {
  stub_counts.objects[x->kind]--;
  x->kind = DEAD;
  return OK;
}

static int is(const void *handle, Kind kind) {
  const Object *x = handle;
  return x >= objects && x < objects + object_count && x->kind == kind;
}

int gpu_refuse(const char *function, const char *rule, int status) {
  fprintf(stderr, "stub driver: %s requires %s\n", function, rule);
  stub_counts.refusals++;
  return status;
}

const char *gpu_setting(const char *name, const char *otherwise) { return getenv(name) ?: otherwise; }

int gpu_init(unsigned flags) {
  REQUIRE(flags == 0, INVALID_VALUE);
  if (!atoi(gpu_setting("STUB_DEVICES", "1"))) return NO_DEVICE;
  capacity = atol(gpu_setting("STUB_MEMORY_BYTES", "1073741824"));
  is_ready = 1;
  return OK;
}

int gpu_is_ready(void) { return is_ready; }

/* Memory */

static int is_on_device(uintptr_t address, size_t bytes) {
  EACH(x, MEMORY) if (address >= (uintptr_t)x->start && address + bytes <= (uintptr_t)x->start + x->bytes) return 1;
  return 0;
}

int gpu_allocate(uintptr_t *address, size_t bytes) {
  REQUIRE(address && bytes, INVALID_VALUE);
  if (bytes > capacity - used_bytes) return OUT_OF_MEMORY;
  char *start = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return OUT_OF_MEMORY;
  mprotect(memset(start, POISON, bytes), bytes, PROT_NONE);
  Object *memory = create(MEMORY);
  memory->start = start, memory->bytes = bytes, used_bytes += bytes;
  *address = (uintptr_t)start;
  return OK;
}

int gpu_free(uintptr_t address) {
  TRY(gpu_wait_for_all());
  EACH(x, MEMORY) if ((uintptr_t)x->start == address) {
    munmap(x->start, x->bytes);
    used_bytes -= x->bytes;
    return destroy(x);
  }
  return gpu_refuse(__func__, "the start of an allocation", INVALID_VALUE);
}

/* Streams */

static void append(Queue *queue, Work work) {
  queue->items = realloc(queue->items, ++queue->count * sizeof work);
  queue->items[queue->count - 1] = work;
}

static int has_its_memory(const Work *work) {
  if (work->kind == LAUNCH) {
    for (int n = 0; n < work->function->record->parameters; n++)
      if (!is_on_device(work->arguments[n], 0)) return 0;
    return 1;
  }
  return is_on_device(work->target, work->bytes) == work->to_device &&
         (work->kind == FILL || is_on_device(work->source, work->bytes) == work->from_device);
}

static int run(const Work *work) {
  REQUIRE(work->kind != LAUNCH || is(work->function->module, MODULE), LAUNCH_FAILED);
  REQUIRE(has_its_memory(work), ILLEGAL_ADDRESS);
  if (work->kind == COPY) memcpy((void *)work->target, (void *)work->source, work->bytes);
  if (work->kind == FILL) memset((void *)work->target, work->source, work->bytes);
  if (work->kind != LAUNCH) return OK;
  void *pointers[MOST_PARAMETERS];
  for (int n = 0; n < work->function->record->parameters; n++) pointers[n] = &work->arguments[n];
  int64_t (*launch)(Record *, void **, int64_t, int64_t, int64_t) =
      dlsym(work->function->module->library, "hlow_sim_launch");
  int64_t fault = launch(work->function->record, pointers, work->blocks, work->threads, work->cooperative);
  REQUIRE(!fault, LAUNCH_FAILED);
  return OK;
}

static int drain(Object *stream) {
  if (!stream->queue.count) return lasting_error;
  EACH(x, MEMORY) mprotect(x->start, x->bytes, PROT_READ | PROT_WRITE);
  for (size_t n = 0; n < stream->queue.count && !lasting_error; n++) lasting_error = run(&stream->queue.items[n]);
  EACH(x, MEMORY) mprotect(x->start, x->bytes, PROT_NONE);
  stream->queue.count = 0;
  return lasting_error;
}

static int enqueue(void *handle, Work work) {
  Object *stream = handle ?: objects;
  REQUIRE(is(stream, STREAM), INVALID_HANDLE);
  REQUIRE(has_its_memory(&work), INVALID_VALUE);
  /* The default stream and the blocking ones wait for each other. */
  if (!handle) EACH(x, STREAM) if (x->blocks_default_stream) TRY(drain(x));
  if (stream->blocks_default_stream) TRY(drain(objects));
  append(stream->is_capturing ? &stream->captured : &stream->queue, work);
  return lasting_error;
}

int gpu_create_stream(void **handle, unsigned flags) {
  REQUIRE(handle && flags <= 1, INVALID_VALUE);
  Object *stream = *handle = create(STREAM);
  stream->blocks_default_stream = !flags;
  return OK;
}

int gpu_destroy_stream(void *stream) {
  REQUIRE(is(stream, STREAM), INVALID_HANDLE);
  drain(stream);
  return destroy(stream);
}

int gpu_wait(void *handle) {
  Object *stream = handle ?: objects;
  REQUIRE(is(stream, STREAM), INVALID_HANDLE);
  REQUIRE(!stream->is_capturing, CAPTURE_UNSUPPORTED);
  return drain(stream);
}

int gpu_wait_for_all(void) {
  EACH(stream, STREAM) TRY(gpu_wait(stream));
  return OK;
}

int gpu_copy(uintptr_t target, int to_device, uintptr_t source, int from_device, size_t bytes, void *stream) {
  REQUIRE(target && source && (target + bytes <= source || source + bytes <= target), INVALID_VALUE);
  stub_counts.transfers += to_device != from_device;
  return enqueue(stream, (Work){COPY, target, source, to_device, from_device, .bytes = bytes});
}

int gpu_fill(uintptr_t target, int byte, size_t bytes, void *stream) {
  return enqueue(stream, (Work){FILL, target, byte, .to_device = 1, .bytes = bytes});
}

/* Modules. An image is known by its hash, under which the test has left its kernels, compiled for the host. */

static size_t image_bytes(const char *image) {
  if (strncmp(image, ELFMAG, SELFMAG)) return strlen(image);
  const Elf64_Ehdr *header = (const void *)image;
  return header->e_shoff;
}

int gpu_load(void **handle, const void *image) {
  REQUIRE(handle && image, INVALID_VALUE);
  uint32_t low = 1, high = 0; /* Adler-32 */
  size_t bytes = image_bytes(image);
  for (size_t n = 0; n < bytes; n++) {
    low = (low + ((const unsigned char *)image)[n]) % 65521;
    high = (high + low) % 65521;
  }
  char path[4096];
  snprintf(path, sizeof path, "%s/%zu-%u.so", gpu_setting("STUB_MODULES", "."), bytes, high << 16 | low);
  void *known_image = dlopen(path, RTLD_NOW);
  REQUIRE(known_image, INVALID_IMAGE);
  Object *module = *handle = create(MODULE);
  module->library = known_image;
  return OK;
}

int gpu_unload(void *module) {
  REQUIRE(is(module, MODULE), INVALID_HANDLE);
  dlclose(((Object *)module)->library);
  EACH(function, FUNCTION) if (function->module == module) destroy(function);
  return destroy(module);
}

int gpu_find(void **handle, void *module, const char *name) {
  REQUIRE(is(module, MODULE), INVALID_HANDLE);
  REQUIRE(handle && name, INVALID_VALUE);
  char symbol[512];
  snprintf(symbol, sizeof symbol, "%s.simulated", name);
  Record *record = dlsym(((Object *)module)->library, symbol);
  REQUIRE(record, NOT_FOUND);
  Object *function = *handle = create(FUNCTION);
  function->module = module, function->record = record;
  return OK;
}

int gpu_occupancy(int *blocks, void *function, int threads) {
  REQUIRE(is(function, FUNCTION), INVALID_HANDLE);
  REQUIRE(blocks && threads > 0 && threads <= 1024, INVALID_VALUE);
  *blocks = BLOCKS_PER_MULTIPROCESSOR;
  return OK;
}

int gpu_launch(void *handle, const unsigned shape[7], void *stream, void **parameters, int cooperative) {
  Object *function = handle;
  unsigned blocks = shape[0], threads = shape[3], dynamic_shared_bytes = shape[6];
  REQUIRE(is(function, FUNCTION), INVALID_HANDLE);
  REQUIRE(shape[1] == 1 && shape[2] == 1 && shape[4] == 1 && shape[5] == 1 && !dynamic_shared_bytes, INVALID_VALUE);
  REQUIRE(blocks > 0 && blocks < 1u << 31 && threads == function->record->threads, INVALID_VALUE);
  REQUIRE(!cooperative || blocks <= MULTIPROCESSORS * BLOCKS_PER_MULTIPROCESSOR, COOPERATIVE_LAUNCH_TOO_LARGE);
  int count = function->record->parameters;
  REQUIRE(count <= MOST_PARAMETERS && (parameters || !count), INVALID_VALUE);
  uintptr_t *arguments = calloc(count + 1, sizeof *arguments);
  for (int n = 0; n < count; n++) arguments[n] = *(uintptr_t *)parameters[n];
  stub_counts.launches++, stub_counts.cooperative_launches += cooperative;
  return enqueue(stream, (Work){LAUNCH, .cooperative = cooperative, .function = function, .blocks = blocks,
                                .threads = threads, .arguments = arguments});
}

/* Graphs */

int gpu_begin_capture(void *handle) {
  Object *stream = handle;
  REQUIRE(stream, CAPTURE_UNSUPPORTED);
  REQUIRE(is(stream, STREAM), INVALID_HANDLE);
  REQUIRE(!stream->is_capturing, ILLEGAL_STATE);
  stream->is_capturing = 1, stream->captured = (Queue){0};
  return OK;
}

int gpu_end_capture(void *handle, void **graph) {
  Object *stream = handle;
  REQUIRE(is(stream, STREAM) && graph, INVALID_VALUE);
  REQUIRE(stream->is_capturing, ILLEGAL_STATE);
  stream->is_capturing = 0;
  ((Object *)(*graph = create(GRAPH)))->captured = stream->captured;
  return OK;
}

int gpu_instantiate(void **executable, void *graph) {
  REQUIRE(executable && is(graph, GRAPH), INVALID_VALUE);
  ((Object *)(*executable = create(EXECUTABLE)))->captured = ((Object *)graph)->captured;
  return OK;
}

int gpu_launch_graph(void *executable, void *stream) {
  REQUIRE(is(executable, EXECUTABLE), INVALID_VALUE);
  Queue *captured = &((Object *)executable)->captured;
  for (size_t n = 0; n < captured->count; n++) {
    REQUIRE(captured->items[n].kind != LAUNCH || is(captured->items[n].function, FUNCTION), INVALID_HANDLE);
    TRY(enqueue(stream, captured->items[n]));
  }
  stub_counts.graph_launches++;
  return OK;
}

int gpu_destroy_graph(void *graph, int is_executable) {
  REQUIRE(is(graph, is_executable ? EXECUTABLE : GRAPH), INVALID_VALUE);
  return destroy(graph);
}
