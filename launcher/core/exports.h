// An operation's three exported calls (run, describe a plan, list tactics), built on its checks and back end.
#pragma once
#include "core/arguments.h"
#include "core/knobs.h"

namespace itfs {

inline bool is_empty(const itfs_moe_args& args) { return args.tokens == 0; }
inline bool is_empty(const itfs_gemm_args& args) { return args.m == 0; }

inline int call(const Args* given) {
  Args args;
  ITFS_TRY(read_arguments(given, args));
  ITFS_TRY(check_sizes(args));
  if (is_empty(args)) return 0;
  ITFS_TRY(check_memory(args, workspace_bytes(args)));
  return run(args);
}

#ifdef ITFS_GPU
inline int count_processors(int device, int& processors) {
  Gpu gpu;
  ITFS_TRY(gpu.open(device, nullptr));
  processors = gpu.processors();
  return 0;
}
#endif

inline int read_for_planning(const Args* given, Args& args, int& processors) {
  ITFS_TRY(read_arguments(given, args));
  ITFS_TRY(check_sizes(args));
  ITFS_REQUIRE(processors >= 0, "processors must not be negative, got %d", processors);
  return processors ? 0 : count_processors(args.device, processors);
}

inline int describe(const Args* given, int processors, itfs_plan* result) {
  Args args;
  ITFS_REQUIRE(result, "plan is NULL");
  ITFS_TRY(read_for_planning(given, args, processors));
  Knobs knobs(args.tactic);
  Plan plan;
  ITFS_TRY(make_plan(args, processors, knobs, plan));
  result->tactic = knobs.tactic();
  result->workspace_bytes = workspace_bytes(args);
  describe(plan, result->description, sizeof result->description);
  return 0;
}

// Lists the default tactic, then each mainloop's default and every tactic that differs from it in one knob.
inline int list_tactics(const Args* given, int processors, int64_t* tactics, int32_t* count) {
  Args args;
  ITFS_REQUIRE(tactics && count, "tactics and count must not be NULL");
  ITFS_TRY(read_for_planning(given, args, processors));
  int found = 0;
  const auto add = [&](i64 tactic, Knobs& knobs) {
    Plan plan;
    args.tactic = tactic;
    if (make_plan(args, processors, knobs, plan)) return false;
    bool is_new = found < *count;
    for (int i = 0; i < found; ++i) is_new &= tactics[i] != knobs.tactic();
    if (is_new) tactics[found++] = knobs.tactic();
    return true;
  };
  for (int mainloop = ITFS_MAINLOOP_AUTO; mainloop <= ITFS_MAINLOOP_TILE; ++mainloop) {
    Knobs base(mainloop);
    if (!add(mainloop, base)) continue;
    for (int knob = 0; knob < base.count(); ++knob) {
      for (int value = 0; value < base.options(knob); ++value) {
        Knobs varied(base.varied(knob, value));
        add(base.varied(knob, value), varied);
      }
    }
  }
  *count = found;
  return 0;
}

}  // namespace itfs
