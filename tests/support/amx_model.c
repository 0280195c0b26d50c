/* A model of AMX's instructions for palette 1, after volume 2 of Intel's Software Developer's Manual.

   Each function stands in for the LLVM intrinsic of its name. Where a chip would fault, the model notes why
   and does nothing. Memory is touched exactly where a chip touches it, so guard pages work as they would. */

#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64 };

typedef struct {
  int rows, row_bytes;
  uint8_t data[MOST_ROWS][MOST_BYTES];
} Tile;

static _Thread_local struct {
  int is_configured, start_row;
  Tile tiles[TILES];
} state;

/* What the tests read. */
const char *_Atomic amx_first_fault;
atomic_long amx_products, amx_configurations, amx_threads_holding_tiles;

static int fault(const char *why) {
  const char *none = 0;
  atomic_compare_exchange_strong(&amx_first_fault, &none, why);
  return 1;
}

void amx_tilerelease(void) {
  amx_threads_holding_tiles -= state.is_configured;
  memset(&state, 0, sizeof state);
}

static int row_bytes_in(const uint8_t *configuration, int tile) {
  return configuration[16 + 2 * tile] | configuration[17 + 2 * tile] << 8;
}

static int is_bad_configuration(const uint8_t *bytes) {
  if (bytes[0] != 1) return fault("#GP: no such palette");
  for (int at = 2; at < 64; at++) {
    int is_reserved = at < 16 || (at >= 32 && at < 48) || at >= 56;
    if (is_reserved && bytes[at]) return fault("#GP: a reserved byte is not zero");
  }
  for (int tile = 0; tile < TILES; tile++) {
    int rows = bytes[48 + tile], row_bytes = row_bytes_in(bytes, tile);
    if (rows > MOST_ROWS || row_bytes > MOST_BYTES) return fault("#GP: a tile is too large");
    if (!rows != !row_bytes) return fault("#GP: a tile has rows or columns, but not both");
  }
  return 0;
}

void amx_ldtilecfg(const uint8_t *bytes) {
  if (bytes[0] && is_bad_configuration(bytes)) return;
  amx_tilerelease();
  if (!bytes[0]) return;
  amx_configurations++;
  amx_threads_holding_tiles++;
  state.is_configured = 1;
  state.start_row = bytes[1];
  for (int tile = 0; tile < TILES; tile++) {
    state.tiles[tile].rows = bytes[48 + tile];
    state.tiles[tile].row_bytes = row_bytes_in(bytes, tile);
  }
}

static int is_unusable(uint8_t number) {
  if (!state.is_configured) return fault("#UD: the tiles are not configured");
  if (number >= TILES || !state.tiles[number].rows) return fault("#UD: the tile is not configured");
  return 0;
}

static int lacks_words(uint8_t number) {
  if (is_unusable(number)) return 1;
  return state.tiles[number].row_bytes % 4 && fault("#UD: a row is not a whole number of words");
}

static int cannot_move(uint8_t number) {
  if (lacks_words(number)) return 1;
  return state.start_row >= state.tiles[number].rows && fault("#UD: the start row is beyond the tile");
}

void amx_tilezero(uint8_t number) {
  if (is_unusable(number)) return;
  memset(state.tiles[number].data, 0, sizeof state.tiles[number].data);
  state.start_row = 0;
}

void amx_tileloadd64(uint8_t number, const uint8_t *base, int64_t stride) {
  if (cannot_move(number)) return;
  Tile *tile = &state.tiles[number];
  for (int row = state.start_row; row < MOST_ROWS; row++) {
    memset(tile->data[row], 0, MOST_BYTES);
    if (row < tile->rows) memcpy(tile->data[row], base + row * stride, tile->row_bytes);
  }
  state.start_row = 0;
}

/* It differs only in a hint to the caches. */
void amx_tileloaddt164(uint8_t number, const uint8_t *base, int64_t stride) {
  amx_tileloadd64(number, base, stride);
}

void amx_tilestored64(uint8_t number, uint8_t *base, int64_t stride) {
  if (cannot_move(number)) return;
  Tile *tile = &state.tiles[number];
  for (int row = state.start_row; row < tile->rows; row++)
    memcpy(base + row * stride, tile->data[row], tile->row_bytes);
  state.start_row = 0;
}

static int cannot_multiply(uint8_t c, uint8_t a, uint8_t b) {
  if (c == a || c == b || a == b) return fault("#UD: a product names one tile twice");
  if (lacks_words(c) || lacks_words(a) || lacks_words(b)) return 1;
  const Tile *sums = &state.tiles[c], *left = &state.tiles[a], *right = &state.tiles[b];
  if (sums->rows != left->rows || sums->row_bytes != right->row_bytes || left->row_bytes / 4 != right->rows)
    return fault("#UD: the shapes of a product do not match");
  amx_products++;
  state.start_row = 0;
  return 0;
}

/* Sums wrap. */
static void multiply_bytes(uint8_t c, uint8_t a, uint8_t b, int is_left_signed, int is_right_signed) {
  if (cannot_multiply(c, a, b)) return;
  Tile *sums = &state.tiles[c], *left = &state.tiles[a], *right = &state.tiles[b];
  for (int m = 0; m < sums->rows; m++)
    for (int n = 0; n < sums->row_bytes; n += 4) {
      uint32_t sum;
      memcpy(&sum, &sums->data[m][n], 4);
      for (int k = 0; k < left->row_bytes; k++) {
        uint8_t x = left->data[m][k], y = right->data[k / 4][n + k % 4];
        sum += (is_left_signed ? (int8_t)x : x) * (is_right_signed ? (int8_t)y : y);
      }
      memcpy(&sums->data[m][n], &sum, 4);
    }
}

void amx_tdpbssd(uint8_t c, uint8_t a, uint8_t b) { multiply_bytes(c, a, b, 1, 1); }
void amx_tdpbsud(uint8_t c, uint8_t a, uint8_t b) { multiply_bytes(c, a, b, 1, 0); }
void amx_tdpbusd(uint8_t c, uint8_t a, uint8_t b) { multiply_bytes(c, a, b, 0, 1); }
void amx_tdpbuud(uint8_t c, uint8_t a, uint8_t b) { multiply_bytes(c, a, b, 0, 0); }

static float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static float from_bf16(const uint8_t *bytes) {
  uint32_t bits = (uint32_t)(bytes[0] | bytes[1] << 8) << 16;
  float x;
  memcpy(&x, &bits, 4);
  return flushed(x);
}

/* Its subnormals count. */
static float from_f16(const uint8_t *bytes) {
  int bits = bytes[0] | bytes[1] << 8, exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent ? (1024 + fraction) * (float)(1u << exponent) * 0x1p-25f : fraction * 0x1p-24f;
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

/* The first and second halves of the words are summed apart, from zero, in fused steps that round to nearest.
   Then those two are added, and then the old sum. Every step flushes subnormals. */
static void multiply_pairs(uint8_t c, uint8_t a, uint8_t b, float (*widen)(const uint8_t *)) {
  if (cannot_multiply(c, a, b)) return;
  Tile *sums = &state.tiles[c], *left = &state.tiles[a], *right = &state.tiles[b];
  int columns = sums->row_bytes / 4;
  float rights[MOST_ROWS][MOST_BYTES / 2];
  for (int k = 0; k < right->rows; k++)
    for (int n = 0; n < 2 * columns; n++) rights[k][n] = widen(&right->data[k][2 * n]);
  for (int m = 0; m < sums->rows; m++) {
    float halves[MOST_BYTES / 2] = {0}, sum;
    for (int k = 0; k < right->rows; k++) {
      /* A double holds each product exactly, and is wide enough that rounding twice is as rounding once. */
      double pair[2] = {widen(&left->data[m][4 * k]), widen(&left->data[m][4 * k + 2])};
      for (int n = 0; n < 2 * columns; n++) halves[n] = flushed(pair[n % 2] * rights[k][n] + halves[n]);
    }
    for (int n = 0; n < columns; n++) {
      memcpy(&sum, &sums->data[m][4 * n], 4);
      sum = flushed(flushed(sum) + flushed(halves[2 * n] + halves[2 * n + 1]));
      memcpy(&sums->data[m][4 * n], &sum, 4);
    }
  }
}

void amx_tdpbf16ps(uint8_t c, uint8_t a, uint8_t b) { multiply_pairs(c, a, b, from_bf16); }
void amx_tdpfp16ps(uint8_t c, uint8_t a, uint8_t b) { multiply_pairs(c, a, b, from_f16); }
