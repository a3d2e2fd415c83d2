/* What the kernels of anchors share: their arguments, and products and copies of matrices in the cache. */
#ifndef TC_PRODUCTS_H
#define TC_PRODUCTS_H
#include "vector.h"

enum { FLOAT32, BFLOAT16, FLOAT16, INT8 };
struct tensor { f32 *data; i64 size[4], stride[4], type; }; /* `data` is null for None */

/* Finishes a block of a result in place. `row` and `column` say where it starts. epilogues.py writes these. */
typedef void (*epilogue_function)(const i64 *operands, f32 *block, i64 block_row, i64 row, i64 rows, i64 column,
                                  i64 columns);

/* The argument of an anchor's kernel, as anchors.py packs it. A kernel returns nonzero to leave it to torch. */
struct anchor {
  struct tensor out, a, b;
  i64 stride[2], padding[2], dilation[2], spread[2]; /* `spread` puts zeros between the pixels of `a` */
  epilogue_function epilogue;
  i64 operands[];
};

/* A tile of a product stays in registers. It is one to WIDEST vectors wide, and PANEL is best. */
#if defined(TC_AVX512) || defined(__aarch64__)
#define TILE_ROWS(vectors) ((vectors) == 4 ? 6 : 8)
enum { PANEL = 4, WIDEST = 4, UNROLLED_WIDTH = 0 };
#else
#define TILE_ROWS(vectors) (10 - 2 * (vectors))
enum { PANEL = 2, WIDEST = 3, UNROLLED_WIDTH = PANEL }; /* With so few sums, a loop's own steps show. */
#endif
enum { WHOLE_TILES = 24, LINE = 16 }; /* rows that every tile divides; floats in a cache line */
enum { STRIP = 2 * WHOLE_TILES };     /* A large product takes so many rows at a time, and prefetches the next. */

/* Addresses that later steps will read. A product fetches a few at a time, so its arithmetic hides the wait.
 * With no such list, it fetches the rows of `a` and of the result that follow its own. */
struct wanted { u64 *next, *end; };
enum { WANTED_AT_ONCE = 4 };

#define UNROLLED(name, count) _Pragma("GCC unroll 16") for (int name = 0; name < count; name++)

INLINE i64 pieces(i64 count, i64 unit) { return (count + unit - 1) / unit; }
INLINE i64 round_up(i64 count, i64 unit) { return pieces(count, unit) * unit; }
struct range { i64 first, end; };
INLINE struct range share_of(i64 count, i64 unit, i64 share, i64 shares) {
  i64 units = pieces(count, unit);
  return (struct range){units * share / shares * unit, LESSER(units * (share + 1) / shares * unit, count)};
}
INLINE f32 *aligned(void *memory) { return (f32 *)(((u64)memory + 63) & -64); }
INLINE void *scratch_for(i64 floats) { return __builtin_malloc(floats * sizeof(f32) + 63); }
INLINE f32 *take(f32 **memory, i64 floats) { return (*memory += floats) - floats; }
INLINE void clear(f32 *to, i64 floats) { __builtin_memset(to, 0, floats * sizeof(f32)); }
INLINE int all_finite(vf32 total) { return !any(isnan_f32(total * 0)); }
/* Waking the threads, and fetching what they wrote, takes longer than a few products do. */
INLINE int tasks_for(i64 products) { return products < LANES << 17 ? 1 : max_threads(); }

/* Symbolic sizes may turn out empty or unequal. Torch then gives its result, or its error. */
INLINE int can_convolve(const struct tensor *image, const struct tensor *result, i64 channels) {
  const i64 *given = image->size, *made = result->size;
  return given[1] == channels && given[0] == made[0] && made[0] && given[2] && given[3] && made[2] > 0 && made[3] > 0;
}

/* Copies a matrix of any layout to rows that are `to_row` apart. */
OUTLINE void copy_matrix(f32 *to, i64 to_row, const f32 *from, i64 from_row, i64 from_column, i64 rows, i64 columns) {
  i64 row = 0, whole = columns / LANES * LANES;
  if (from_column == 1) {
    for (; row < rows; row++, to += to_row, from += from_row)
      if (columns == PANEL * LANES) UNROLLED(v, PANEL) store_f32(to + v * LANES, load_f32(from + v * LANES));
      else for (i64 at = 0; at < columns; at += LANES) store_some(to + at, load_some(from + at, columns - at), columns - at);
    return;
  }
  for (; from_row == 1 && row + LANES <= rows; row += LANES)
    for (i64 at = 0; at < whole; at += LANES) {
      vf32 square[LANES];
      UNROLLED(i, LANES) square[i] = load_f32(from + (at + i) * from_column + row);
      transpose_f32(square);
      UNROLLED(i, LANES) store_f32(to + (row + i) * to_row + at, square[i]);
    }
  for (i64 squares = row, row = whole == columns ? squares : 0; row < rows; row++) {
    for (i64 at = 0; row >= squares && at < whole; at += LANES)
      store_f32(to + row * to_row + at, load_f32_strided(from + row * from_row + at * from_column, from_column));
    for (i64 at = whole; at < columns; at++) to[row * to_row + at] = from[row * from_row + at * from_column];
  }
}

/* How many of the `columns` that are left the next tile takes, so that none is needlessly narrow. */
INLINE i64 tile_width(i64 columns) {
  i64 vectors = pieces(columns, LANES);
  return LANES * (vectors <= WIDEST ? vectors : vectors == WIDEST + 1 ? pieces(vectors, 2) : PANEL);
}

#ifdef TC_AVX /* Otherwise GCC may load a vector again for each of its uses. */
#define KEEP(x) __asm__("" : "+v"(x));
#else
#define KEEP(x)
#endif
#if defined(TC_AVX) && !defined(TC_AVX512) /* With no register to spare, GCC would move and spill the sums. */
#define ADD_PRODUCT(sum, a, b) __asm__("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
#define ADD_PRODUCT(sum, a, b) sum = fma_f32(a, b, sum)
#endif
#define EACH_VECTOR(F, r) F(0, r) F(1, r) F(2, r) F(3, r)
#define EACH_ROW(F) F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7)
#define START_SUM(v, r) vf32 sum##r##v = {0};
/* Rows past the end repeat the last one. */
#define START_ROW(r)                                                                                  \
  const f32 *a##r = a + LESSER(row + r, rows - 1) * a_row;                                            \
  EACH_VECTOR(START_SUM, r)
#define PREFETCH_TILE(first) \
  UNROLLED(r, ROWS) UNROLLED(v, VECTORS) __builtin_prefetch(c + (first + r) * c_row + v * LANES, 1);
#define PREFETCH_ROW(r) if (r < ROWS) __builtin_prefetch(a##r + ahead);
#define LOAD_VECTOR(v, r) vf32 b##v = {0}; if (v < VECTORS) { b##v = load_f32(from + v * LANES); KEEP(b##v) }
#define STEP_SUM(v, r) if (v < VECTORS) ADD_PRODUCT(sum##r##v, factor, b##v);
#define STEP_ROW(r) if (r < ROWS) { vf32 factor = load_f32_splat(a##r + at); EACH_VECTOR(STEP_SUM, r) }
#define STEP(a_step, b_row) EACH_VECTOR(LOAD_VECTOR, 0) EACH_ROW(STEP_ROW) at += a_step, from += b_row;
#define PUT(v, r) if (v < VECTORS) store_f32(to + v * LANES, adds ? sum##r##v + load_f32(to + v * LANES) : sum##r##v);
#define FINISH_ROW(r) if (r < ROWS) { EACH_VECTOR(PUT, r) to += to_row; }

/* Writes a tile that hangs over the edge of the result. */
OUTLINE void put_part(f32 *c, i64 c_row, const f32 *tile, i64 rows, i64 columns, int adds) {
  for (; rows--; c += c_row, tile += WIDEST * LANES)
    for (i64 at = 0; at < columns; at += LANES) {
      vf32 sum = load_f32(tile + at);
      store_some(c + at, adds ? sum + load_some(c + at, columns - at) : sum, columns - at);
    }
}

#define TILES_OF_WIDTH(vectors)                                                                       \
  OUTLINE void multiply_##vectors(i64 rows, i64 columns, i64 depth, const f32 *a, i64 a_row, i64 a_step, \
                                  const f32 *b, i64 b_row, f32 *c, i64 c_row, int adds_all,           \
                                  struct wanted wanted) {                                             \
    enum { VECTORS = vectors, ROWS = TILE_ROWS(vectors) };                                            \
    _Alignas(64) f32 part[ROWS * WIDEST * LANES];                                                     \
    const i64 least_unrolled = a_step == 1 && b_row == VECTORS * LANES ? LINE : depth + 1;            \
    for (i64 row = 0; row < rows; row += ROWS) {                                                      \
      EACH_ROW(START_ROW)                                                                             \
      if (!wanted.end) PREFETCH_TILE(row + STRIP)                                                     \
      const f32 *from = b;                                                                            \
      for (i64 at = 0, left_over = depth; left_over > 0; left_over -= LINE) {                         \
        i64 ahead = at + ROWS * a_row;                                                                \
        if (!wanted.end) { EACH_ROW(PREFETCH_ROW) }                                                   \
        else if (left_over == 2 * LINE) { PREFETCH_TILE(row) }                                        \
        if (wanted.next < wanted.end) UNROLLED(i, WANTED_AT_ONCE) __builtin_prefetch((void *)*wanted.next++, 0, 2); \
        if (VECTORS == UNROLLED_WIDTH && left_over >= least_unrolled) {                               \
          UNROLLED(i, LINE) { STEP(1, VECTORS * LANES) }                                              \
        } else {                                                                                      \
          const f32 *end = from + LESSER(left_over, LINE) * b_row;                                    \
          do { STEP(a_step, b_row) } while (from != end);                                             \
        }                                                                                             \
      }                                                                                               \
      int is_whole = row + ROWS <= rows && columns == VECTORS * LANES, adds = adds_all && is_whole;   \
      f32 *to = is_whole ? c + row * c_row : part;                                                    \
      i64 to_row = is_whole ? c_row : WIDEST * LANES;                                                 \
      if (adds) { EACH_ROW(FINISH_ROW) } else { EACH_ROW(FINISH_ROW) }                                \
      if (!is_whole) put_part(c + row * c_row, c_row, part, LESSER(ROWS, rows - row), columns, adds_all); \
    }                                                                                                 \
  }
TILES_OF_WIDTH(1) TILES_OF_WIDTH(2) TILES_OF_WIDTH(3) TILES_OF_WIDTH(4)

/* c = a b, or with `adds` c += a b. The rows of `b` are distinct, and are read in whole vectors. */
OUTLINE void multiply_fetching(i64 rows, i64 columns, i64 depth, const f32 *a, i64 a_row, i64 a_step, const f32 *b,
                               i64 b_row, f32 *c, i64 c_row, int adds, struct wanted wanted) {
  for (i64 width; columns > 0; columns -= width, b += width, c += width) {
    i64 vectors = tile_width(columns) / LANES;
    while (rows == TILE_ROWS(1) && rows % TILE_ROWS(vectors)) vectors /= 2; /* A narrower tile has no idle rows. */
    width = vectors * LANES;
    (vectors == 1 ? multiply_1 : vectors == 2 ? multiply_2 : vectors == 3 || WIDEST == 3 ? multiply_3 : multiply_4)(
        rows, LESSER(width, columns), depth, a, a_row, a_step, b, b_row, c, c_row, adds, wanted);
  }
}
#define multiply(...) multiply_fetching(__VA_ARGS__, (struct wanted){0})

#endif
