/* Products of int8 weights with a few rows of floats, as in decoding. The weights go from memory to registers:
 * with so few uses for each, writing it out as a float would take longer than the arithmetic. */
#include "products.h"

enum { MOST_DOTTED = 12, DOT_WEIGHTS = 4, DOT_INPUTS = 3 };

INLINE vf32 load_codes(const i8 *codes) {
#ifdef TC_AVX /* One instruction loads and widens, which compilers do not find. */
  vi32 wide;
  __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const i8 (*)[LANES])codes));
  return f32_from_i32(wide);
#else
  return f32_from_i8(load_i8(codes));
#endif
}

#define EACH_WEIGHT(F) F(0) F(1) F(2) F(3)
/* Rows past the end repeat the last one. */
#define START_DOTS(r)                                                \
  const i8 *w##r = weights + LESSER(r, height - 1) * weights_row;    \
  vf32 first##r = {0}, second##r = {0}, third##r = {0};
#define STEP_DOTS(r)                                                 \
  {                                                                  \
    vf32 w = load_codes(w##r + at);                                  \
    first##r = fma_f32(w, x0, first##r);                             \
    if (INPUTS > 1) second##r = fma_f32(w, x1, second##r);           \
    if (INPUTS > 2) third##r = fma_f32(w, x2, third##r);             \
  }
#define FINISH_DOTS(r)                                               \
  if (r < height) {                                                  \
    out[r] = reduce_sum_f32(first##r);                               \
    if (INPUTS > 1) out[out_row + r] = reduce_sum_f32(second##r);    \
    if (INPUTS > 2) out[2 * out_row + r] = reduce_sum_f32(third##r); \
  }

#define DOTS_OF(inputs)                                                                                \
  OUTLINE void dots_##inputs(i64 height, i64 depth, const i8 *weights, i64 weights_row, const f32 *x,  \
                             i64 x_row, f32 *out, i64 out_row) {                                       \
    enum { INPUTS = inputs };                                                                          \
    EACH_WEIGHT(START_DOTS)                                                                            \
    const i8 *ahead = weights + 2 * DOT_WEIGHTS * weights_row;                                         \
    for (i64 at = 0; at < depth; at += LANES) {                                                        \
      __builtin_prefetch(ahead + DOT_WEIGHTS * at);                                                    \
      vf32 x0 = load_f32(x + at), x1 = load_f32(x + (INPUTS > 1) * x_row + at);                        \
      vf32 x2 = load_f32(x + (INPUTS - 1) * x_row + at);                                               \
      EACH_WEIGHT(STEP_DOTS)                                                                           \
    }                                                                                                  \
    EACH_WEIGHT(FINISH_DOTS)                                                                           \
  }
DOTS_OF(1) DOTS_OF(2) DOTS_OF(3)

/* out[i][r] is the dot product of x[i] and weights[r]. `depth` is a multiple of LANES. */
static void dot_products(i64 rows, i64 inputs, i64 depth, const i8 *weights, i64 weights_row, const f32 *x, i64 x_row,
                         f32 *out, i64 out_row) {
  for (i64 row = 0; row < rows; row += DOT_WEIGHTS)
    for (i64 input = 0, count; input < inputs; input += count) {
      count = inputs - input == 4 ? 2 : LESSER(DOT_INPUTS, inputs - input);
      (count == 1 ? dots_1 : count == 2 ? dots_2 : dots_3)(rows - row, depth, weights + row * weights_row, weights_row,
                                                           x + input * x_row, x_row, out + input * out_row + row, out_row);
    }
}
