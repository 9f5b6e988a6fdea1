// Picks the vendor's intrinsics. Each header defines the names that the portable kernels use.
#pragma once

#if ITFS_AMD
#include "arch/amd.h"
#else
#include "arch/nvidia.h"
#endif
