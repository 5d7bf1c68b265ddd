from otptorch.native.gpu.cuda_collectives import *  # noqa: F403
