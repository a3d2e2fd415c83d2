/* What the hand-written kernels share: tensors with their layouts, and a product of matrices in the cache. */
#include "vector.h"

struct tensor { f32 *data; i64 size[4], stride[4]; }; /* `data` is null for None */

enum { TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES };

INLINE i64 round_up(i64 count, i64 unit) { return (count + unit - 1) / unit * unit; }
INLINE f32 *aligned(void *memory) { return (f32 *)(((u64)memory + 63) & -64); }
INLINE void *scratch_for(i64 floats) { return __builtin_malloc(floats * sizeof(f32) + 63); }
INLINE int all_finite(vf32 total) { return !any(isnan_f32(total * 0)); }

/* The first `count` lanes, which may be none or more than all. */
INLINE vf32 load_some(const f32 *p, i64 stride, i64 count) {
  if (count >= LANES) return stride == 1 ? load_f32(p) : load_f32_strided(p, stride);
  return load_f32_strided_n(p, stride, GREATER(count, 0));
}
INLINE void store_some(f32 *p, i64 stride, vf32 x, i64 count) {
  if (count >= LANES && stride == 1) store_f32(p, x);
  else store_f32_strided_n(p, stride, x, LESSER(count, LANES));
}

#define EACH_ROW(F) F(0) F(1) F(2) F(3) F(4) F(5)
/* Rows past the end repeat the last one. */
#define START_ROW(r)                                                                                  \
  const f32 *a##r = a + LESSER(row + r, rows - 1) * a_row;                                            \
  vf32 left##r = {0}, right##r = {0};
#define STEP_ROW(r)                                                                                   \
  factor = load_f32_splat(a##r + at);                                                                 \
  left##r = fma_f32(factor, left, left##r);                                                           \
  right##r = fma_f32(factor, right, right##r);
#define FINISH_ROW(r)                                                                                 \
  if (row + r < rows) {                                                                               \
    f32 *to = c + (row + r) * c_row + column;                                                         \
    store_f32(to, adds ? left##r + load_f32(to) : left##r);                                           \
    store_f32(to + LANES, adds ? right##r + load_f32(to + LANES) : right##r);                         \
  }

/* c = a b, or with `adds` c += a b. `columns` is a multiple of TILE_COLUMNS, and `depth` is at least 1. */
OUTLINE void multiply(i64 rows, i64 columns, i64 depth, const f32 *a, i64 a_row, i64 a_step, const f32 *b,
                      i64 b_row, f32 *c, i64 c_row, int adds) {
  for (i64 column = 0; column < columns; column += TILE_COLUMNS)
    for (i64 row = 0; row < rows; row += TILE_ROWS) {
      EACH_ROW(START_ROW)
      const f32 *from = b + column, *end = from + depth * b_row;
      i64 at = 0;
      do {
        vf32 left = load_f32(from), right = load_f32(from + LANES), factor;
        EACH_ROW(STEP_ROW)
        at += a_step;
      } while ((from += b_row) != end);
      EACH_ROW(FINISH_ROW)
    }
}
