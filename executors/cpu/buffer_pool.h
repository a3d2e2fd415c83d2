/* An allocator for large kernel outputs that spares them page faults. buffers.py builds this file as a source.
 *
 * It wraps torch's CPU allocator and only delays giving blocks back, so a storage made with it is resizable, and
 * a block returns here exactly when its storage dies. An idle block is memory that torch's own operators cannot
 * use. So a size is kept only while it keeps being asked for again soon after it was freed. A huge block,
 * which malloc would not keep, may wait for the next call, but then the pool does not grow for its sake. */
#include "vector.h"

typedef __SIZE_TYPE__ byte_count;
extern int madvise(void *, byte_count, int), pthread_mutex_trylock(void *), pthread_mutex_unlock(void *);

enum {
  HEADER_BYTES = 64, /* holds the block's size, and keeps torch's alignment */
  SOON = 16,         /* allocations */
  NEXT_CALL = 1024,
  HUGE_BYTES = 16 << 20,
  SLIGHT_BYTES = 96 << 20, /* The pool may always hold this much, in use or not. */
  MOST_IDLE_BLOCKS = 16,
  MOST_IDLE_BYTES = 512 << 20,
  SIZE_CLASSES = 64 * 16,
  MOST_CREDIT = 4,
  HUGE_PAGE = 2 << 20,
  ADVISE_HUGE_PAGES = 14,
};

/* c10::DataPtr and c10::Allocator in the Itanium C++ ABI. `pool_open` checks the layout before it is used. */
struct data_pointer { char *data; void (*deleter)(void *); void *context; u64 device; };
struct allocator_methods {
  void *offset_to_top, *type_info, *destructors[2];
  struct data_pointer (*allocate)(void *self, byte_count size);
  void *others[5];
};
struct allocator { void **methods; };

struct idle_block { char *start; byte_count size; i64 freed_at; };
struct size_record { i64 freed_at; int credit; };

static struct {
  u64 mutex[8]; /* Only ever tried: a thread that finds it taken, even in a forked child, goes to torch. */
  struct allocator self, *inner;
  struct allocator_methods methods, inner_methods;
  void (*inner_free)(void *);
  byte_count least_bytes, idle_bytes, used_bytes, most_used_bytes;
  i64 now; /* counts allocations */
  int idle_count;
  struct idle_block idle[MOST_IDLE_BLOCKS]; /* oldest first */
  struct size_record sizes[SIZE_CLASSES];
} pool;

/* Sixteen classes to each doubling of size. */
static int class_shift(byte_count size) { return 59 - __builtin_clzll(size); }
static byte_count class_size(byte_count size) { return (((size - 1) >> class_shift(size)) + 1) << class_shift(size); }
static struct size_record *record_of(byte_count size) {
  return &pool.sizes[class_shift(size) * 16 + (size >> class_shift(size)) % 16];
}

static char *take_idle(int position) {
  char *start = pool.idle[position].start;
  pool.idle_bytes -= pool.idle[position].size;
  pool.idle_count--;
  for (int i = position; i < pool.idle_count; i++) pool.idle[i] = pool.idle[i + 1];
  return start;
}

static void drop(int position) { pool.inner_free(take_idle(position)); }
static i64 patience(byte_count size) { return size < HUGE_BYTES ? SOON : NEXT_CALL; }

static char *reuse(byte_count size) {
  pool.now++;
  for (int i = pool.idle_count - 1; i >= 0; i--)
    if (pool.now - pool.idle[i].freed_at > patience(pool.idle[i].size)) {
      record_of(pool.idle[i].size)->credit = -MOST_CREDIT; /* It was kept for nothing. */
      drop(i);
    }
  struct size_record *record = record_of(size);
  if (record->freed_at && pool.now - record->freed_at <= patience(size) && record->credit < MOST_CREDIT) record->credit++;
  for (int i = pool.idle_count - 1; i >= 0; i--)
    if (pool.idle[i].size == size) return take_idle(i);
  /* Make room rather than grow, unless this is one more block of a loop that is still filling the pool. */
  byte_count target = record->credit > 0 ? pool.idle_bytes : pool.idle_bytes > size ? pool.idle_bytes - size : 0;
  byte_count used = __atomic_load_n(&pool.used_bytes, __ATOMIC_RELAXED) + size;
  pool.most_used_bytes = GREATER(pool.most_used_bytes, used);
  for (int i = 0; i < pool.idle_count;) {
    int is_waiting = pool.idle[i].size >= HUGE_BYTES && (pool.now - pool.idle[i].freed_at > SOON || record->credit <= 0);
    if (is_waiting ? used + pool.idle_bytes > GREATER(pool.most_used_bytes, SLIGHT_BYTES) : pool.idle_bytes > target) drop(i);
    else i++;
  }
  return 0;
}

static int keep(char *start, byte_count size) {
  struct size_record *record = record_of(size);
  record->freed_at = pool.now;
  if (record->credit <= 0 || size > MOST_IDLE_BYTES) return 0;
  while (pool.idle_count == MOST_IDLE_BLOCKS || pool.idle_bytes + size > MOST_IDLE_BYTES) drop(0);
  pool.idle[pool.idle_count++] = (struct idle_block){start, size, pool.now};
  pool.idle_bytes += size;
  return 1;
}

static void free_block(void *data) {
  char *start = (char *)data - HEADER_BYTES;
  int kept = 0;
  __atomic_fetch_sub(&pool.used_bytes, *(byte_count *)start, __ATOMIC_RELAXED);
  if (pthread_mutex_trylock(pool.mutex) == 0) {
    kept = keep(start, *(byte_count *)start);
    pthread_mutex_unlock(pool.mutex);
  }
  if (!kept) pool.inner_free(start);
}

/* `used` of the block's bytes will be written. A huge page past them would only add to the resident size. */
static char *new_block(byte_count size, byte_count used) {
  char *start = pool.inner_methods.allocate(pool.inner, size + HEADER_BYTES).data; /* may throw */
  u64 first = ((u64)start + HUGE_PAGE - 1) & -(u64)HUGE_PAGE, end = ((u64)start + used) & -(u64)HUGE_PAGE;
  if (first < end) madvise((void *)first, end - first, ADVISE_HUGE_PAGES);
  *(byte_count *)start = size;
  return start;
}

static struct data_pointer allocate_block(void *self, byte_count wanted) {
  if (wanted < pool.least_bytes || wanted >> 48) return pool.inner_methods.allocate(pool.inner, wanted);
  byte_count size = class_size(wanted);
  char *start = 0;
  if (pthread_mutex_trylock(pool.mutex) == 0) {
    start = reuse(size);
    pthread_mutex_unlock(pool.mutex);
  }
  if (!start) start = new_block(size, wanted);
  __atomic_fetch_add(&pool.used_bytes, size, __ATOMIC_RELAXED);
  struct data_pointer result = pool.inner_methods.allocate(pool.inner, 0); /* for its device */
  result.data = result.context = start + HEADER_BYTES;
  result.deleter = free_block;
  return result;
}

/* The pool as a c10::Allocator, or null if `inner` is not laid out as expected. */
void *pool_open(struct allocator *inner, byte_count least_bytes) {
  if (pool.self.methods) return &pool.self;
  struct allocator_methods methods = *(struct allocator_methods *)(inner->methods - 2);
  struct data_pointer probe = methods.allocate(inner, 1);
  if (!probe.data || probe.context != probe.data || !probe.deleter || (u8)probe.device != 0) return 0;
  probe.deleter(probe.context);
  pool.inner = inner;
  pool.inner_free = probe.deleter;
  pool.least_bytes = least_bytes;
  pool.methods = pool.inner_methods = methods;
  pool.methods.allocate = allocate_block;
  pool.self.methods = pool.methods.destructors;
  return &pool.self;
}

/* Whether the pool was free to be emptied. */
int pool_release(void) {
  if (pthread_mutex_trylock(pool.mutex) != 0) return 0;
  while (pool.idle_count) drop(0);
  pool.most_used_bytes = 0;
  __builtin_memset(pool.sizes, 0, sizeof pool.sizes);
  pthread_mutex_unlock(pool.mutex);
  return 1;
}

byte_count pool_idle_bytes(void) { return pool.idle_bytes; }
