/* Products and copies of matrices in the cache, as products.h declares them. anchors.py builds this file. */
#include "products.h"
#include "vector.h"

void copy_in_tiles(f32 *to, i64 to_row, const f32 *from, i64 from_row, i64 from_column, i64 rows, i64 columns) {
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

void multiply_in_tiles(i64 rows, i64 columns, i64 depth, const f32 *a, i64 a_row, i64 a_step, const f32 *b,
                       i64 b_row, f32 *c, i64 c_row, int adds, struct wanted wanted) {
  for (i64 width; columns > 0; columns -= width, b += width, c += width) {
    i64 vectors = tile_width(columns) / LANES;
    while (rows == TILE_ROWS(1) && rows % TILE_ROWS(vectors)) vectors /= 2; /* A narrower tile has no idle rows. */
    width = vectors * LANES;
    (vectors == 1 ? multiply_1 : vectors == 2 ? multiply_2 : vectors == 3 || WIDEST == 3 ? multiply_3 : multiply_4)(
        rows, LESSER(width, columns), depth, a, a_row, a_step, b, b_row, c, c_row, adds, wanted);
  }
}
