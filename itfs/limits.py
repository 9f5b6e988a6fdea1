"""The sizes that a MoE layer may have. The operations check tensors against them, the commands configs."""

MAX_TOKENS = 2**24 - 1
MAX_TOPK = 32
MAX_EXPERTS = 1024  # in one call's weights
MAX_GLOBAL_EXPERTS = 4096  # over all ranks
MAX_SIZE = 65536  # hidden or intermediate
BLOCK_SIZES = (32, 64, 128)  # the sides of a block of weights that share a scale
