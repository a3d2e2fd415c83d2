/* A 3 x 3 convolution and its gradients by Winograd's F(2 x 2, 3 x 3), in float32. winograd.py builds this file.
 *
 * A tile of 2 x 2 results takes 16 products for each pair of channels, not 36. Images and filters are each
 * transformed to 16 matrices, a block at a time. The smaller side is transformed once and shared; each task
 * transforms its own blocks of the other. It returns nonzero if it ran out of memory or a result is not finite. */
#include "products.h"
#include "vector.h"

enum { POINTS = 16, TILES = 4 * TILE_ROWS, IMAGES = 0, FILTERS = 1 };
enum { GAP = 16 }; /* floats between matrices, which would otherwise compete for the same cache lines */

enum { CHUNK = 128 }; /* The weight's gradient adds up so many tiles at a time. */
enum { PLAIN, FLIPPED, FOR_WEIGHT }; /* The last writes `weight`, given the cotangent as `out`. */

struct convolution {
  struct tensor image, weight, bias, out;
  i64 padding[2], mode;
};

struct job_state {
  struct convolution given;
  i64 across, per_image, tiles, channels; /* tiles in a row, an image and all; padded input channels */
  i64 blocks[2], matrix[2];               /* on each side: how many blocks, and floats for each of a block's matrices */
  i64 chunk, first_chunk;                 /* as numbers of tiles */
  int shared_side, failed;
  f32 *shared;
};

#define UNROLLED(name, count) _Pragma("GCC unroll 4") for (int name = 0; name < count; name++)

/* The addresses of a tile's square of pixels, row by row. Those outside the tensor are null. */
INLINE void locate(const struct job_state *job, const struct tensor *t, i64 tile, const i64 padding[2], u32 side,
                   const f32 **pixels) {
  i64 top = tile % job->per_image / job->across * 2 - padding[0], left = tile % job->across * 2 - padding[1];
  const f32 *start = t->data + tile / job->per_image * t->stride[0];
  for (u32 point = 0; point < side * side; point++) {
    i64 y = top + point / side, x = left + point % side;
    int inside = (u64)y < (u64)t->size[2] && (u64)x < (u64)t->size[3];
    pixels[point] = inside ? start + y * t->stride[2] + x * t->stride[3] : 0;
  }
}

static void transform_images(const struct job_state *job, i64 first, i64 end, f32 *to) {
  const struct tensor *image = &job->given.image;
  i64 width = round_up(image->size[1], TILE_COLUMNS);
  for (i64 tile = first; tile < end; tile++, to += job->channels) {
    const f32 *pixels[POINTS];
    locate(job, image, tile, job->given.padding, 4, pixels);
    for (i64 channel = 0, matrix = job->matrix[IMAGES]; channel < width; channel += LANES) {
      vf32 d[POINTS], half[POINTS];
      for (i64 point = 0, step = image->stride[1], count = image->size[1] - channel; point < POINTS; point++)
        d[point] = pixels[point] ? load_some(pixels[point] + channel * step, step, count) : (vf32){0};
      UNROLLED(x, 4) {
        half[x] = d[x] - d[8 + x], half[4 + x] = d[4 + x] + d[8 + x];
        half[8 + x] = d[8 + x] - d[4 + x], half[12 + x] = d[4 + x] - d[12 + x];
      }
      UNROLLED(y, 4) {
        f32 *row = to + 4 * y * matrix + channel;
        store_f32(row, half[4 * y] - half[4 * y + 2]);
        store_f32(row + matrix, half[4 * y + 1] + half[4 * y + 2]);
        store_f32(row + 2 * matrix, half[4 * y + 2] - half[4 * y + 1]);
        store_f32(row + 3 * matrix, half[4 * y + 1] - half[4 * y + 3]);
      }
    }
  }
}

static void transform_filters(const struct job_state *job, i64 block, f32 *to) {
  const struct tensor *weight = &job->given.weight;
  i64 offsets[9], matrix = job->matrix[FILTERS];
  for (int tap = 0; tap < 9; tap++)
    offsets[job->given.mode == FLIPPED ? 8 - tap : tap] = tap / 3 * weight->stride[2] + tap % 3 * weight->stride[3];
  for (i64 lane = 0; lane < TILE_COLUMNS; lane += LANES)
    for (i64 channel = 0, filter = block * TILE_COLUMNS + lane; channel < weight->size[1]; channel++) {
      const f32 *taps = weight->data + filter * weight->stride[0] + channel * weight->stride[1];
      vf32 g[9], half[12];
      for (i64 tap = 0, step = weight->stride[0], count = weight->size[0] - filter; tap < 9; tap++)
        g[tap] = load_some(taps + offsets[tap], step, count);
      UNROLLED(x, 3) {
        half[x] = g[x], half[3 + x] = (g[x] + g[6 + x] + g[3 + x]) * 0.5f;
        half[9 + x] = g[6 + x], half[6 + x] = (g[x] + g[6 + x] - g[3 + x]) * 0.5f;
      }
      UNROLLED(y, 4) {
        f32 *row = to + 4 * y * matrix + channel * TILE_COLUMNS + lane;
        vf32 ends = half[3 * y] + half[3 * y + 2];
        store_f32(row, half[3 * y]);
        store_f32(row + matrix, (ends + half[3 * y + 1]) * 0.5f);
        store_f32(row + 2 * matrix, (ends - half[3 * y + 1]) * 0.5f);
        store_f32(row + 3 * matrix, half[3 * y + 2]);
      }
    }
}

/* Writes the results for one block of tiles and one of filters, and returns their sum. */
static vf32 convolve(const struct job_state *job, const i64 block[2], f32 *const operand[2]) {
  const struct tensor *out = &job->given.out, *bias = &job->given.bias;
  _Alignas(64) f32 products[TILES][POINTS][TILE_COLUMNS];
  i64 first = block[IMAGES] * TILES, tiles = LESSER(TILES, job->tiles - first);
  for (int point = 0; point < POINTS; point++)
    multiply(tiles, TILE_COLUMNS, job->given.image.size[1], operand[IMAGES] + point * job->matrix[IMAGES],
             job->channels, 1, operand[FILTERS] + point * job->matrix[FILTERS], TILE_COLUMNS, products[0][point],
             POINTS * TILE_COLUMNS, 0);
  vf32 total = {0};
  for (i64 lane = 0; lane < TILE_COLUMNS; lane += LANES) {
    i64 filter = block[FILTERS] * TILE_COLUMNS + lane, count = out->size[1] - filter;
    vf32 start = bias->data ? load_some(bias->data + filter * bias->stride[0], bias->stride[0], count) : (vf32){0};
    i64 image = first / job->per_image, top = first % job->per_image / job->across * 2, left = first % job->across * 2;
    for (i64 tile = 0; tile < tiles; tile++) {
      vf32 half[8], results[4];
      UNROLLED(x, 4) {
        vf32 upper = load_f32(products[tile][4 + x] + lane), lower = load_f32(products[tile][8 + x] + lane);
        half[x] = load_f32(products[tile][x] + lane) + upper + lower;
        half[4 + x] = upper - lower - load_f32(products[tile][12 + x] + lane);
      }
      UNROLLED(y, 2) {
        results[2 * y] = half[4 * y] + half[4 * y + 1] + half[4 * y + 2] + start;
        results[2 * y + 1] = half[4 * y + 1] - half[4 * y + 2] - half[4 * y + 3] + start;
      }
      f32 *plane = out->data + image * out->stride[0] + filter * out->stride[1];
      for (u32 point = 0; point < 4; point++) {
        i64 y = top + point / 2, x = left + point % 2;
        if (y >= out->size[2] || x >= out->size[3]) continue;
        store_some(plane + y * out->stride[2] + x * out->stride[3], out->stride[1], results[point], count);
        total += results[point];
      }
      if ((left += 2) >= out->size[3]) left = 0, top += 2;
      if (top >= out->size[2]) top = 0, image++;
    }
  }
  return total;
}

static void transform(const struct job_state *job, int side, i64 block, f32 *to) {
  if (side == IMAGES) transform_images(job, block * TILES, LESSER((block + 1) * TILES, job->tiles), to);
  else transform_filters(job, block, to);
}

static void transform_shared(void *argument, int task, int tasks) {
  const struct job_state *job = argument;
  i64 side = job->shared_side, count = job->blocks[side];
  for (i64 block = count * task / tasks; block < count * (task + 1) / tasks; block++)
    transform(job, side, block, job->shared + block * POINTS * job->matrix[side]);
}

static void convolve_share(void *argument, int task, int tasks) {
  struct job_state *job = argument;
  int shared = job->shared_side, own = !shared;
  void *memory = scratch_for(POINTS * job->matrix[own]);
  if (!memory) { job->failed = 1; return; }
  i64 block[2] = {-1, -1}, count = job->blocks[IMAGES] * job->blocks[FILTERS];
  f32 *operand[2];
  operand[own] = aligned(memory);
  vf32 total = {0};
  for (i64 item = count * task / tasks; item < count * (task + 1) / tasks; item++) {
    if (block[own] != item / job->blocks[shared])
      transform(job, own, block[own] = item / job->blocks[shared], operand[own]);
    block[shared] = item % job->blocks[shared];
    operand[shared] = job->shared + block[shared] * POINTS * job->matrix[shared];
    total += convolve(job, block, operand);
  }
  if (!all_finite(total)) job->failed = 1;
  __builtin_free(memory);
}

/* ---- The weight's gradient. Transformed cotangents take the place of the filters, and tiles are summed over. ---- */

INLINE i64 row_length(i64 channels) { return round_up(channels, TILE_COLUMNS) + GAP; }

static void transform_chunk(void *argument, int task, int tasks) {
  const struct job_state *job = argument;
  const struct tensor *out = &job->given.out;
  i64 count = LESSER(CHUNK, job->tiles - job->chunk), first = count * task / tasks, end = count * (task + 1) / tasks;
  transform_images(job, job->chunk + first, job->chunk + end, job->shared + first * job->channels);
  for (i64 tile = first, matrix = job->matrix[FILTERS], step = out->stride[1]; tile < end; tile++) {
    const f32 *pixels[4];
    locate(job, out, job->chunk + tile, (i64[]){0, 0}, 2, pixels);
    f32 *to = job->shared + POINTS * job->matrix[IMAGES] + tile * row_length(out->size[1]);
    for (i64 filter = 0; filter < out->size[1]; filter += LANES) {
      vf32 d[4];
      for (int point = 0; point < 4; point++)
        d[point] = pixels[point] ? load_some(pixels[point] + filter * step, step, out->size[1] - filter) : (vf32){0};
      vf32 half[] = {d[0], d[1], d[0] + d[2], d[1] + d[3], d[0] - d[2], d[1] - d[3], -d[2], -d[3]};
      UNROLLED(y, 4) {
        f32 *row = to + 4 * y * matrix + filter;
        store_f32(row, half[2 * y]);
        store_f32(row + matrix, half[2 * y] + half[2 * y + 1]);
        store_f32(row + 2 * matrix, half[2 * y] - half[2 * y + 1]);
        store_f32(row + 3 * matrix, -half[2 * y + 1]);
      }
    }
  }
}

/* Adds to the taps of one filter and a vector of channels, and returns their sum. */
static vf32 add_to_taps(const struct job_state *job, i64 filter, i64 channel, const f32 *products) {
  const struct tensor *weight = &job->given.weight;
  vf32 half[12], taps[9], total = {0};
  UNROLLED(x, 4) {
    vf32 upper = load_f32(products + (4 + x) * TILE_COLUMNS), lower = load_f32(products + (8 + x) * TILE_COLUMNS);
    half[x] = load_f32(products + x * TILE_COLUMNS) + (upper + lower) * 0.5f, half[4 + x] = (upper - lower) * 0.5f;
    half[8 + x] = load_f32(products + (12 + x) * TILE_COLUMNS) + (upper + lower) * 0.5f;
  }
  UNROLLED(y, 3) {
    vf32 mean = (half[4 * y + 1] + half[4 * y + 2]) * 0.5f;
    taps[3 * y] = half[4 * y] + mean, taps[3 * y + 2] = half[4 * y + 3] + mean;
    taps[3 * y + 1] = (half[4 * y + 1] - half[4 * y + 2]) * 0.5f;
  }
  for (i64 tap = 0, step = weight->stride[1], count = weight->size[1] - channel; tap < 9; tap++) {
    f32 *to = weight->data + filter * weight->stride[0] + channel * step + tap * weight->stride[3];
    vf32 sum = job->chunk > job->first_chunk ? taps[tap] + load_some(to, step, count) : taps[tap];
    store_some(to, step, sum, count);
    total += sum;
  }
  return total;
}

static void correlate_chunk(void *argument, int task, int tasks) {
  struct job_state *job = argument;
  const i64 *size = job->given.weight.size, panels = (size[1] + TILE_COLUMNS - 1) / TILE_COLUMNS;
  const i64 count = (size[0] + TILES - 1) / TILES * panels;
  const f32 *cotangents = job->shared + POINTS * job->matrix[IMAGES];
  _Alignas(64) f32 products[TILES][POINTS][TILE_COLUMNS];
  vf32 total = {0};
  for (i64 item = count * task / tasks; item < count * (task + 1) / tasks; item++) {
    i64 first = item / panels * TILES, filters = LESSER(TILES, size[0] - first), channel = item % panels * TILE_COLUMNS;
    for (int point = 0; point < POINTS; point++)
      multiply(filters, TILE_COLUMNS, LESSER(CHUNK, job->tiles - job->chunk), cotangents + point * job->matrix[FILTERS] + first,
               1, row_length(size[0]), job->shared + point * job->matrix[IMAGES] + channel, job->channels,
               products[0][point], POINTS * TILE_COLUMNS, 0);
    for (i64 filter = 0; filter < filters; filter++)
      for (i64 lane = 0; lane < TILE_COLUMNS && channel + lane < size[1]; lane += LANES)
        total += add_to_taps(job, first + filter, channel + lane, products[filter][0] + lane);
  }
  if (!all_finite(total)) job->failed = 1;
}

/* The gradient from the job's tiles. `tasks` share each chunk. */
static int correlate(struct job_state *job, int tasks) {
  void *memory = scratch_for(POINTS * (job->matrix[IMAGES] + job->matrix[FILTERS]));
  if (!memory) return 1;
  job->shared = aligned(memory);
  for (job->chunk = job->first_chunk; job->chunk < job->tiles; job->chunk += CHUNK) {
    parallel(transform_chunk, job, tasks);
    parallel(correlate_chunk, job, tasks);
  }
  __builtin_free(memory);
  return job->failed;
}

/* Each task takes its own tiles, and leaves their gradient in `shared`, as [task, filter, tap, channel]. */
static void correlate_share(void *argument, int task, int tasks) {
  struct job_state *job = argument, own = *job;
  struct tensor *weight = &own.given.weight;
  weight->stride[0] = 9 * weight->size[1], weight->stride[1] = 1, weight->stride[3] = weight->size[1];
  weight->data = job->shared + task * weight->size[0] * weight->stride[0];
  own.first_chunk = job->tiles * task / tasks, own.tiles = job->tiles * (task + 1) / tasks;
  if (correlate(&own, 1)) job->failed = 1;
}

static void add_shares(void *argument, int task, int tasks) {
  const struct job_state *job = argument;
  const struct tensor *weight = &job->given.weight;
  i64 rows = 9 * weight->size[0], channels = weight->size[1];
  for (i64 row = rows * task / tasks; row < rows * (task + 1) / tasks; row++)
    for (i64 channel = 0; channel < channels; channel += LANES) {
      vf32 sum = {0};
      FOR_LANES(tasks) sum += load_some(job->shared + (i * rows + row) * channels + channel, 1, channels - channel);
      f32 *to = weight->data + row / 9 * weight->stride[0] + channel * weight->stride[1] + row % 9 * weight->stride[3];
      store_some(to, weight->stride[1], sum, channels - channel);
    }
}

static int find_weight_gradient(struct job_state *job) {
  const i64 *size = job->given.weight.size;
  job->channels = row_length(size[1]);
  job->matrix[IMAGES] = CHUNK * job->channels + GAP, job->matrix[FILTERS] = CHUNK * row_length(size[0]) + GAP;
  int tasks = max_threads();
  if (job->tiles < 2 * CHUNK * tasks) return correlate(job, tasks);
  if (!(job->shared = scratch_for(tasks * 9 * size[0] * size[1]))) return 1;
  parallel(correlate_share, job, tasks);
  if (!job->failed) parallel(add_shares, job, tasks);
  __builtin_free(job->shared);
  return job->failed;
}

int kernel(const struct convolution *given) {
  struct job_state job = {*given, (given->out.size[3] + 1) / 2};
  job.per_image = (given->out.size[2] + 1) / 2 * job.across;
  job.tiles = job.per_image * given->out.size[0];
  if (given->mode == FOR_WEIGHT) return find_weight_gradient(&job);
  job.channels = round_up(given->image.size[1], TILE_COLUMNS);
  job.blocks[IMAGES] = (job.tiles + TILES - 1) / TILES;
  job.blocks[FILTERS] = (given->out.size[1] + TILE_COLUMNS - 1) / TILE_COLUMNS;
  job.matrix[IMAGES] = TILES * job.channels + GAP, job.matrix[FILTERS] = TILE_COLUMNS * job.channels + GAP;
  job.shared_side = job.tiles < given->out.size[1] ? IMAGES : FILTERS;
  void *memory = scratch_for(job.blocks[job.shared_side] * POINTS * job.matrix[job.shared_side]);
  if (!memory) return 1;
  job.shared = aligned(memory);
  parallel(transform_shared, &job, max_threads());
  parallel(convolve_share, &job, max_threads());
  __builtin_free(memory);
  return job.failed;
}
