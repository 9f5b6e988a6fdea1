// A tactic is a mainloop and a setting for each knob that its plan asks about, in order: a byte,
// then four bits a knob. Zero leaves the choice to the plan's heuristic.
#pragma once
#include "core/status.h"

namespace itfs {

class Knobs {
 public:
  explicit Knobs(i64 tactic) : asked_(tactic) {}

  int mainloop(int preferred) { return chosen_ = asked_ & 255 ? asked_ & 255 : preferred; }

  // One of 0 to options - 1.
  int choose(int preferred, int options) {
    const int asked = asked_ >> shift_of(count_) & 15;
    const int value = asked && asked <= options ? asked - 1 : preferred;
    chosen_ |= i64(value + 1) << shift_of(count_);
    in_range_ &= asked <= options;
    options_[count_++] = options;
    return value;
  }

  // One of `values`, which hold `preferred`.
  template <int kCount> int choose_among(int preferred, const int (&values)[kCount]) {
    int index = 0;
    while (values[index] != preferred) ++index;
    return values[choose(index, kCount)];
  }

  bool understood() const { return in_range_ && asked_ >> shift_of(count_) == 0; }
  i64 tactic() const { return chosen_; }
  int count() const { return count_; }
  int options(int knob) const { return options_[knob]; }
  // The tactic that fixes one knob and leaves the rest to the heuristic.
  i64 varied(int knob, int value) const { return (chosen_ & 255) | i64(value + 1) << shift_of(knob); }

 private:
  static int shift_of(int knob) { return 8 + 4 * knob; }

  const i64 asked_;
  i64 chosen_ = 0;
  int count_ = 0, options_[13];
  bool in_range_ = true;
};

}  // namespace itfs
