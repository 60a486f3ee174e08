"""The purposes that memory can serve."""

WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER = "optimizer"
ACTIVATIONS = "activations"
DATA = "data"
MAIN = (WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, DATA)

# These add up to the role `other`.
INDICES = "indices"  # of sparse weights
BUFFERS = "buffers"
TEMPORARIES = "temporaries"
WORKSPACES = "workspaces"  # on a GPU: blocks that belong to no tensor that Python can see
UNSPLIT = "unsplit"  # what a step makes and drops, where the framework does not say what for
ARRAYS = "arrays"  # that outlive a step, where the weights are not known
OTHERS = (INDICES, BUFFERS, TEMPORARIES, WORKSPACES, UNSPLIT, ARRAYS)
