// From a batch's ids to a model's input: padded rows with the template's tokens, masks and offsets.
//
// An elementwise kernel, with no shared memory or barrier. Grid: one thread per output position, which finds its row by
// binary search in the plan from transformers/batch_encoding.py.
#pragma once
#include "tiling.cuh"

// A part of the template, or the padding.
struct RowPart {
  i64 text;  // 0 or 1, or else one of the two values below
  i64 token, type_id;
};
constexpr i64 ONE_TOKEN = -1, PADDING = -2;

// The rows lie end to end. An output that is not wanted is null.
// `plan` holds where each row starts and the last ends; for each text of a row, the rows' first ids and then their
// counts; and the parts.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
pad_rows(const i64* plan, i64 rows, i64 texts, i64 part_count, const int* ids, const i64* token_offsets,
         i64* input_ids, i64* token_type_ids, i64* attention_mask, i64* special_tokens_mask, i64* offset_mapping) {
  const i64 position = i64(blockIdx.x) * TILE_THREADS + threadIdx.x;
  if (position >= plan[rows]) return;
  const i64 row = Batch{plan, rows}.first_from(position + 1) - 1;
  const i64 *firsts = plan + rows + 1 + row, *counts = firsts + texts * rows;
  const RowPart* part = reinterpret_cast<const RowPart*>(plan + rows + 1 + 2 * texts * rows);

  i64 pads = plan[row + 1] - plan[row] - (part_count - 1 - texts);
  for (int text = 0; text < texts; ++text) pads -= counts[text * rows];
  const auto size = [&] { return part->text == PADDING ? pads : part->text == ONE_TOKEN ? 1 : counts[part->text * rows]; };
  i64 within = position - plan[row];
  for (; within >= size(); ++part) within -= size();

  const bool is_text = part->text >= 0;
  const i64 source = is_text ? firsts[part->text * rows] + within : 0;
  input_ids[position] = is_text ? ids[source] : part->token;
  if (token_type_ids) token_type_ids[position] = part->type_id;
  if (attention_mask) attention_mask[position] = part->text != PADDING;
  if (special_tokens_mask) special_tokens_mask[position] = !is_text;
  for (int side = 0; offset_mapping && side < 2; ++side)
    offset_mapping[2 * position + side] = is_text ? token_offsets[2 * source + side] : 0;
}
