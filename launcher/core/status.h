// Errors, as a status and a message.
#pragma once
#include <stdarg.h>
#include <stdio.h>

#include "common/types.h"

// Returns from the caller if `call` gives a status other than OK.
#define ITFS_TRY(call)                            \
  do {                                            \
    if (const int status = (call)) return status; \
  } while (0)

// Refuses the call, with a printf-style message, unless `condition` holds.
#define ITFS_REQUIRE(condition, ...)                                              \
  do {                                                                            \
    if (!(condition)) return ::itfs::fail(ITFS_STATUS_BAD_ARGUMENT, __VA_ARGS__); \
  } while (0)

namespace itfs {

static __thread char last_error[512];

__attribute__((format(printf, 2, 3))) inline int fail(int status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return status;
}

}  // namespace itfs

extern "C" const char* itfs_last_error(void) { return itfs::last_error; }
