// The GEMM on the CPU. For each run of K under one pair of scales, a tile's operands are widened to FP32, multiplied
// and summed in the order of K, and the sums are added to the totals times their two scales. Products of FP8 or BF16
// values are exact in FP32, so a row's bits depend neither on its neighbours nor on whether the multiply and add are
// fused.
#include "cpu.h"
#include "formats.h"

// B is widened a panel at a time, transposed, so that a vector holds one k of neighbouring columns.
enum { PANEL_COLUMNS = 16, PANEL_ROWS = 6 };

typedef struct {
  _Alignas(32) float values[SCALE_BLOCK][PANEL_COLUMNS];
  float scales[PANEL_COLUMNS];
} Panel;

typedef struct {
  _Alignas(32) float values[SCALE_BLOCK];
  float scale;
} Row;

typedef float Totals[GEMM_TILE_COLUMNS];

// Up to 128 values of an operand's rows.
typedef struct {
  const uint8_t* bytes;
  int64_t row_bytes;
  int k_size;
  bool fp8;
} Block;

INLINE float value_at(Block block, int row, int k) {
  const uint8_t* line = block.bytes + row * block.row_bytes;
  return block.fp8 ? from_e4m3(line[k]) : from_bf16(((const uint16_t*)line)[k]);
}

static void widen_row(Block a, int row, Row* wide) {
  for (int k = 0; k < a.k_size; k++) wide->values[k] = value_at(a, row, k);
}

static void widen_panel(Block b, int first, int columns, Panel* panel) {
  for (int column = 0; column < PANEL_COLUMNS; column++) {
    for (int k = 0; k < b.k_size; k++) panel->values[k][column] = column < columns ? value_at(b, first + column, k) : 0;
  }
}

static void multiply(const Row* a, const Panel* b, int rows, int k_size, Totals* totals, int first_column) {
  for (int row = 0; row < rows; row++) {
    float sums[PANEL_COLUMNS] = {0}, *total = totals[row] + first_column;
    for (int k = 0; k < k_size; k++) {
      for (int i = 0; i < PANEL_COLUMNS; i++) sums[i] += a[row].values[k] * b->values[k][i];
    }
    for (int i = 0; i < PANEL_COLUMNS; i++) total[i] = fmaf(a[row].scale * b->scales[i], sums[i], total[i]);
  }
}

#ifdef __x86_64__
#include "gemm_avx2.h"
#define CHOOSE(name) (avx2 ? name##_avx2 : name)
#else
#define CHOOSE(name) name
#endif

static Block block_of(Operand operand, int64_t first, int64_t k) {
  const int size = operand.scales ? 1 : 2, k_size = k - first < SCALE_BLOCK ? k - first : SCALE_BLOCK;
  return (Block){(const uint8_t*)operand.values + first * size, operand.row_stride * size, k_size, size == 1};
}

// Every E2M1 value is an E4M3 one.
static Block unpack_fp4(Operand operand, int rows, int64_t first, int64_t k, uint8_t (*codes)[SCALE_BLOCK]) {
  static const uint8_t e4m3[16] = {0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C,
                                   0x80, 0xB0, 0xB8, 0xBC, 0xC0, 0xC4, 0xC8, 0xCC};
  const int k_size = k - first < SCALE_BLOCK ? k - first : SCALE_BLOCK;
  for (int row = 0; row < rows; row++) {
    const uint8_t* pairs = (const uint8_t*)operand.values + row * operand.row_stride + first / 2;
    for (int i = 0; i < k_size / 2; i++)
      codes[row][2 * i] = e4m3[pairs[i] & 0xF], codes[row][2 * i + 1] = e4m3[pairs[i] >> 4];
  }
  return (Block){codes[0], SCALE_BLOCK, k_size, true};
}

// Only blocks that have scales are ever cut, so a value is a byte.
static Block part_of(Block block, int first, int k_size) {
  block.bytes += first, block.k_size = block.k_size - first < k_size ? block.k_size - first : k_size;
  return block;
}

static void find_scales(Operand operand, int rows, const uint32_t** words) {
  for (int i = 0; operand.scales && i < rows; i++) {
    const int row = (operand.first_scale_row + i) / operand.scale_rows;
    words[i] = operand.scales +
               (operand.shuffled_stride
                    ? row / 128 * operand.shuffled_stride + (row % 32 * 4 + row % 128 / 32) * operand.scale_row_stride
                    : row * operand.scale_row_stride);
  }
}

INLINE float scale_of(const Operand* operand, const uint32_t* const* words, int row, int64_t index) {
  if (!operand->scales) return 1;
  if (!operand->packed) return from_bits(words[row][index * operand->scale_word_stride]);
  const uint32_t byte = words[row][index / 4 * operand->scale_word_stride] >> index % 4 * 8 & 0xFF;
  if (operand->e4m3_scales) return from_e4m3(byte);
  return byte == 0xFF ? NAN : from_bits(byte << 23);
}

// As on a GPU, the product is rounded to the output's type before it is added.
static void write_row(Output d, int row, Totals totals, int columns) {
  for (int i = 0; i < columns; i++) totals[i] *= d.gain;
  float* wide = (float*)d.data + row * d.row_stride;
  uint16_t* narrow = (uint16_t*)d.data + row * d.row_stride;
  for (int i = 0; i < columns; i++) {
    if (d.fp32) {
      wide[i] = d.accumulates ? wide[i] + totals[i] : totals[i];
    } else {
      narrow[i] = to_bf16(d.accumulates ? from_bf16(narrow[i]) + from_bf16(to_bf16(totals[i])) : totals[i]);
    }
  }
}

void gemm_tile(bool avx2, Operand a, Operand b, Output d, int rows, int columns, int64_t k) {
  _Alignas(32) Totals totals[GEMM_TILE_ROWS];
  Row a_rows[GEMM_TILE_ROWS];
  Panel panel;
  uint8_t a_codes[GEMM_TILE_ROWS][SCALE_BLOCK], b_codes[GEMM_TILE_COLUMNS][SCALE_BLOCK];
  const uint32_t *a_words[GEMM_TILE_ROWS], *b_words[GEMM_TILE_COLUMNS];
  const int accum_k = a.scale_k < b.scale_k ? a.scale_k : b.scale_k;
  memset(totals, 0, rows * sizeof(Totals));
  find_scales(a, rows, a_words), find_scales(b, columns, b_words);

  Block a_block, b_block;
  for (int64_t first = 0; first < k; first += accum_k) {
    if (first % SCALE_BLOCK == 0) {
      a_block = a.fp4 ? unpack_fp4(a, rows, first, k, a_codes) : block_of(a, first, k);
      b_block = b.fp4 ? unpack_fp4(b, columns, first, k, b_codes) : block_of(b, first, k);
    }
    const Block a_part = part_of(a_block, first % SCALE_BLOCK, accum_k),
                b_part = part_of(b_block, first % SCALE_BLOCK, accum_k);
    const int64_t a_index = first / a.scale_k, b_index = first / b.scale_k;
    for (int row = 0; row < rows; row++) {
      CHOOSE(widen_row)(a_part, row, &a_rows[row]);
      a_rows[row].scale = scale_of(&a, a_words, row, a_index);
    }
    for (int column = 0; column < columns; column += PANEL_COLUMNS) {
      CHOOSE(widen_panel)(b_part, column, columns - column, &panel);
      for (int i = 0; i < PANEL_COLUMNS; i++) {
        panel.scales[i] = column + i < columns ? scale_of(&b, b_words, column + i, b_index) : 0;
        // The hardware cannot follow 128 rows at once.
        const uint8_t* next = b_part.bytes + (column + i) * b_part.row_bytes + (b_part.fp8 ? 1 : 2) * SCALE_BLOCK;
        for (int line = 0; line < (b_part.fp8 ? 2 : 4); line++) __builtin_prefetch(next + 64 * line, 0, 2);
      }
      CHOOSE(multiply)(a_rows, &panel, rows, b_part.k_size, totals, column);
    }
  }
  for (int row = 0; row < rows; row++) write_row(d, row, totals[row], columns);
}
