/* Bernoulli draws from the Mersenne Twister, a whole block at a time. masks.py builds this file as a source. */
#include "vector.h"

enum { WORDS = 624, MIDDLE = 397 };

/* How the bytes of torch's `Generator.get_state()` start. `left - 1` words, from `next` on, are unused. */
struct generator { u64 seed; int left, seeded; u64 next, words[WORDS]; };

typedef u32 lanes __attribute__((vector_size(REGISTER_BYTES), aligned(4), may_alias));
typedef u64 pairs __attribute__((vector_size(REGISTER_BYTES), aligned(4), may_alias));
typedef u8 flags __attribute__((vector_size(REGISTER_BYTES / 8), aligned(1), may_alias));
enum { STEP = REGISTER_BYTES / 4 };

#define AT(pointer) (*(lanes *)(pointer))

/* `words` has room for a second block. Written behind the first, the recurrence needs no wrapping. */
static void twist(u32 *words) {
  for (int i = 0; i < WORDS; i += STEP) {
    lanes mixed = (AT(words + i) & 0x80000000u) | (AT(words + i + 1) & 0x7fffffffu);
    AT(words + WORDS + i) = AT(words + i + MIDDLE) ^ (mixed >> 1) ^ (-(mixed & 1) & 0x9908b0dfu);
  }
  for (int i = 0; i < WORDS; i += STEP) AT(words + i) = AT(words + WORDS + i);
}

INLINE lanes tempered(lanes y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680u;
  y ^= (y << 15) & 0xefc60000u;
  return y ^ (y >> 18);
}

/* Two words, the high one first, make a number whose low 53 bits are compared with `threshold`. */
INLINE flags below(const u32 *words, u64 threshold) {
  pairs both = (pairs)tempered(AT(words));
  pairs number = (both << 32 | both >> 32) & ((1ull << 53) - 1);
  return __builtin_convertvector((number - threshold) >> 63, flags);
}

void draw(struct generator *generator, u8 *mask, i64 count, u64 threshold) {
  u32 space[1 + 2 * WORDS + STEP] = {0}, *words = space + 1;
  for (int i = 0; i < WORDS; i++) words[i] = generator->words[i];
  i64 next = WORDS + 1 - generator->left;
  while (count) {
    if (next >= WORDS - 1) { /* A last, odd word moves in front of the new block. */
      words[-1] = words[WORDS - 1];
      twist(words);
      next -= WORDS;
    }
    i64 ready = (WORDS - next) / 2 < count ? (WORDS - next) / 2 : count, i = 0;
    for (; i + STEP / 2 <= ready; i += STEP / 2) *(flags *)(mask + i) = below(words + next + 2 * i, threshold);
    flags rest = below(words + next + 2 * i, threshold);
    for (int lane = 0; i + lane < ready; lane++) mask[i + lane] = rest[lane];
    mask += ready, count -= ready, next += 2 * ready;
  }
  for (int i = 0; i < WORDS; i++) generator->words[i] = words[i];
  generator->next = next;
  generator->left = WORDS + 1 - next;
}
