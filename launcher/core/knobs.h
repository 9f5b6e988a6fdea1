// A tactic's low byte is a mainloop. Each of that mainloop's knobs has a fixed place in the bits above,
// which holds 1 + the index of a value, or zero to leave the choice to the plan's heuristic.
#pragma once
#include "common/matmul.h"
#include "core/status.h"

namespace itfs {

constexpr int kMainloopBits = 8, kTacticBits = 63, kMostKnobValues = 8;

struct Knob {
  int shift, bits, count;
  int values[kMostKnobValues];
};

// A knob that is set separately for a layer's two matmuls. A GEMM uses down's place.
struct MatmulKnob {
  Knob up, down;

  const Knob& operator[](const Matmul& mm) const { return mm.activation != kNoActivation ? up : down; }
};

// Never defined, so that the compiler's error names the cause.
void a_tactic_has_no_room_for_this_knob();

// Assigns each knob its bits in a tactic. A mainloop's knobs are the members of a constexpr struct that
// derives from this.
struct KnobLayout {
  int end = kMainloopBits;

  template <int kCount> constexpr Knob add(const int (&values)[kCount]) {
    static_assert(kCount >= 2 && kCount <= kMostKnobValues);
    Knob knob = {end, 32 - __builtin_clz(kCount), kCount, {}};
    for (int i = 0; i < kCount; ++i) knob.values[i] = values[i];
    if ((end += knob.bits) > kTacticBits) a_tactic_has_no_room_for_this_knob();
    return knob;
  }

  template <int kCount> constexpr MatmulKnob add_for_each_matmul(const int (&values)[kCount]) {
    const Knob up = add(values);
    return {up, add(values)};
  }

  constexpr Knob add_switch() { return add({0, 1}); }
};

// Gives a plan each knob's value, from the caller's tactic or else the plan's own preference. It records the
// values as a tactic that leaves no choice open.
class Knobs {
 public:
  explicit Knobs(i64 tactic) : asked_(tactic) {}

  int mainloop(int preferred) { return chosen_ = asked_ & 255 ? asked_ & 255 : preferred; }

  // One of the knob's values, or of its first `offered`. `preferred` must be among them.
  int choose(const Knob& knob, int preferred, int offered = kMostKnobValues) {
    const int options = lesser(offered, knob.count);
    const i64 place = i64((1 << knob.bits) - 1) << knob.shift;
    int index = int((asked_ & place) >> knob.shift) - 1;
    if (index < 0) {
      for (index = 0; index < options && knob.values[index] != preferred;) ++index;
    }
    if (index >= options) return in_range_ = false, preferred;
    if (!(used_ & place)) questions_[count_++] = {knob.shift, options};
    used_ |= place;
    chosen_ |= i64(index + 1) << knob.shift;
    return knob.values[index];
  }

  // False if the tactic sets a knob past its last value, or one that this call's plan doesn't ask about.
  bool understood() const { return in_range_ && !(asked_ & ~used_); }
  i64 tactic() const { return chosen_; }

  // The knobs that the plan asked about, in that order.
  int count() const { return count_; }
  int options(int question) const { return questions_[question].options; }
  // The tactic that fixes one of them and leaves the rest to the heuristic.
  i64 varied(int question, int index) const {
    return (chosen_ & 255) | i64(index + 1) << questions_[question].shift;
  }

 private:
  struct Question {
    int shift, options;
  };

  i64 asked_;
  i64 chosen_ = 0, used_ = 255;
  Question questions_[(kTacticBits - kMainloopBits) / 2];  // a knob takes at least two bits
  int count_ = 0;
  bool in_range_ = true;
};

}  // namespace itfs
