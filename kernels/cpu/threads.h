// A pool of threads that share numbered tasks. No result may depend on which thread runs a task.
#pragma once
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace itfs::cpu {

class Pool {
 public:
  using Task = void (*)(const void* context, int64_t index);

  void run(int threads, int64_t count, Task task, const void* context) {
    const int wanted = (count < threads ? int(count) : threads) - 1;
    if (wanted <= 0 || !acquire()) {  // a caller that finds the pool busy works alone
      for (int64_t index = 0; index < count; ++index) task(context, index);
      return;
    }
    const int seats = hire(wanted);
    task_ = task, context_ = context, count_ = count, next_ = 0, finished_ = 0;
    __atomic_store_n(&seats_, seats, __ATOMIC_RELEASE);
    wake(&seats_, seats);
    drain();
    // Workers that have not woken by now are not waited for.
    const int joined = seats - __atomic_exchange_n(&seats_, 0, __ATOMIC_ACQ_REL);
    for (int done; (done = load(&finished_)) != joined;) wait_while(&finished_, done);
    __atomic_store_n(&user_, 0, __ATOMIC_RELEASE);
  }

 private:
  static constexpr int kSpins = 20000;  // some microseconds: enough to bridge the steps of one call

  static int load(const int* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

  static bool replace(int* word, int from, int to) {
    return __atomic_compare_exchange_n(word, &from, to, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);
  }

  static void wake(int* word, int threads) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads); }

  static void wait_while(int* word, int value) {
    for (int spin = 0; spin < kSpins; ++spin)
      if (load(word) != value) return;
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, nullptr);
  }

  // The lock holds a process id, so a forked child sees that neither it nor the workers are its own.
  bool acquire() {
    const int process = getpid(), user = load(&user_);
    if (user == process || !replace(&user_, user, process)) return false;
    if (process_ != process) process_ = process, workers_ = 0;
    return true;
  }

  // Returns how many of the wanted workers there are: the system may refuse more threads.
  int hire(int wanted) {
    if (workers_ >= wanted) return wanted;
    sigset_t all, before;  // workers inherit the mask, so signals stay with the program's own threads
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; workers_ < wanted && pthread_create(&thread, nullptr, work, this) == 0;)
      ++workers_;
    sigprocmask(SIG_SETMASK, &before, nullptr);
    return workers_;
  }

  static void* work(void* self) {
    Pool& pool = *static_cast<Pool*>(self);
    for (;;) {
      const int seats = load(&pool.seats_);
      if (seats == 0) {
        wait_while(&pool.seats_, 0);
      } else if (replace(&pool.seats_, seats, seats - 1)) {
        pool.drain();
        __atomic_fetch_add(&pool.finished_, 1, __ATOMIC_RELEASE);
        wake(&pool.finished_, 1);
      }
    }
  }

  void drain() {
    for (int64_t index; (index = __atomic_fetch_add(&next_, 1, __ATOMIC_RELAXED)) < count_;)
      task_(context_, index);
  }

  int user_ = 0, process_ = 0, workers_ = 0, seats_ = 0, finished_ = 0;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0, next_ = 0;
};

static Pool pool;

// `requested` is a call's `device` field: 0 means every core that this thread may run on.
inline int thread_count(int requested) {
  if (requested > 0) return requested;
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

template <class Body>
void parallel_for(int threads, int64_t count, const Body& body) {
  const auto task = [](const void* context, int64_t index) { (*static_cast<const Body*>(context))(index); };
  pool.run(threads, count, task, &body);
}

}  // namespace itfs::cpu
