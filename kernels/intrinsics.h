// Picks the vendor's intrinsics. Each header defines the same names, and nothing else differs.
#pragma once

#if defined(ITFS_EMULATED)
#include <emulated.h>
#elif defined(__AMDGCN__)
#include "amd.h"
#else
#include "nvidia.h"
#endif
