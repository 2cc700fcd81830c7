"""What the GPU kernels accept and set aside. Planning reads this without importing torch."""

OLDEST_ARCHITECTURE = (8, 0)
ATTENTION_BYTES = 64 << 20  # the partial results of split keys
WRAPPER_BYTES = 9 << 20  # FlashInfer's schedule, for each graph and for the other steps
GRAPH_TOKENS = 16  # the largest decode batch that is replayed
EXPAND_TOKENS = 384  # of one sequence in a step: from here on, MLA expands the keys
