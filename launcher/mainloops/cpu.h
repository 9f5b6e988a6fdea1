// The CPU back end has one way to do each call.
#pragma once
#include "core/knobs.h"

namespace itfs {

struct Plan {};

inline int count_processors(int, int&) { return 0; }

inline int make_plan(const Args& args, int, Knobs&, Plan&) {
  ITFS_REQUIRE(args.tactic == 0, "tactic must be 0 on the CPU");
  return 0;
}

inline void describe(const Plan&, char* text, int size) { snprintf(text, size, "cpu"); }

}  // namespace itfs
