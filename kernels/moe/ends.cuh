// Where each expert's packed rows end.
#pragma once

#include "common/basics.cuh"
#include "common/search.cuh"

struct ExpertEnds {
  FIELDS(ExpertEnds);  // expertEndsParams in pkg/moe/form_launch.go

  int end_of(int expert) const { return min(ends[expert], capacity); }
  int rows_in_use() const { return end_of(experts - 1); }

  // A row of padding gets the next expert.
  int expert_of(int row) const {
    return first_above(row, experts - 1, [&](int expert) { return ends[expert]; });
  }
};
