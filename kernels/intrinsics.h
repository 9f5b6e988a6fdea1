// Picks the vendor's intrinsics. Each header defines the names that the portable kernels use.
#pragma once

#if defined(ITFS_EMULATED)
#include <emulated.h>
#elif defined(__AMDGCN__)
#include "amd.h"
#else
#include "nvidia.h"
#endif
