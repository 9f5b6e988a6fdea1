// Prints where each lane of a wave reads the staged mainloop's x and w, as the kernels work it out.
#include "staged/operands.h"

using namespace itfs;

template <Dtype kOperand> void print_places() {
  using Layout = StagedLayout<kLargeTile, kOperand>;
  emulator::current.threads = Layout::kThreads;
  for (emulator::running = 0; emulator::running < kLanes; ++emulator::running) {
    const typename StepOperands<Layout>::Places places({}, 0);
    printf("%u %u\n", places.x, places.w);
  }
}

int main() { print_places<ITFS_OPERAND>(); }
