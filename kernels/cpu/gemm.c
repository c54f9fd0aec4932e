// The GEMM on the CPU. For each 128 values of K, a tile's operands are widened to FP32, multiplied and summed in the
// order of K, and the sums are added to the totals times their two scales. Products of FP8 or BF16 values are exact in
// FP32, so a row's bits depend neither on its neighbours nor on whether the multiply and add are fused.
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
  int depth;
  bool fp8;
} Block;

INLINE float value_at(Block block, int row, int k) {
  const uint8_t* line = block.bytes + row * block.row_bytes;
  return block.fp8 ? from_e4m3(line[k]) : from_bf16(((const uint16_t*)line)[k]);
}

static void widen_row(Block a, int row, Row* wide) {
  for (int k = 0; k < a.depth; k++) wide->values[k] = value_at(a, row, k);
}

static void widen_panel(Block b, int first, int columns, Panel* panel) {
  for (int column = 0; column < PANEL_COLUMNS; column++) {
    for (int k = 0; k < b.depth; k++) panel->values[k][column] = column < columns ? value_at(b, first + column, k) : 0;
  }
}

static void multiply(const Row* a, const Panel* b, int rows, int depth, Totals* totals, int first_column) {
  for (int row = 0; row < rows; row++) {
    float sums[PANEL_COLUMNS] = {0}, *total = totals[row] + first_column;
    for (int k = 0; k < depth; k++) {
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
  const int size = operand.scales ? 1 : 2, depth = k - first < SCALE_BLOCK ? k - first : SCALE_BLOCK;
  return (Block){(const uint8_t*)operand.values + first * size, operand.row_stride * size, depth, size == 1};
}

INLINE float scale_of(Operand operand, int row, int64_t block) {
  if (!operand.scales) return 1;
  const uint32_t* words = operand.scales + row * operand.scale_row_stride;
  if (!operand.packed) return from_bits(words[block * operand.scale_word_stride]);
  return from_bits((words[block / 4 * operand.scale_word_stride] >> block % 4 * 8 & 0xFF) << 23);
}

// As on a GPU, the product is rounded to the output's type before it is added.
static void write_row(Output d, int row, const Totals totals, int columns) {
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
  memset(totals, 0, rows * sizeof(Totals));

  for (int64_t first = 0, block = 0; first < k; first += SCALE_BLOCK, block++) {
    const Block a_block = block_of(a, first, k), b_block = block_of(b, first, k);
    for (int row = 0; row < rows; row++) {
      CHOOSE(widen_row)(a_block, row, &a_rows[row]);
      a_rows[row].scale = scale_of(a, row, block);
    }
    for (int column = 0; column < columns; column += PANEL_COLUMNS) {
      CHOOSE(widen_panel)(b_block, column, columns - column, &panel);
      for (int i = 0; i < PANEL_COLUMNS; i++) {
        panel.scales[i] = column + i < columns ? scale_of(b, column + i, block) : 0;
        // The hardware cannot follow 128 rows at once.
        const uint8_t* next = block_of(b, first + SCALE_BLOCK, k).bytes + (column + i) * b_block.row_bytes;
        for (int line = 0; line < (b_block.fp8 ? 2 : 4); line++) __builtin_prefetch(next + 64 * line, 0, 2);
      }
      CHOOSE(multiply)(a_rows, &panel, rows, b_block.depth, totals, column);
    }
  }
  for (int row = 0; row < rows; row++) write_row(d, row, totals[row], columns);
}
