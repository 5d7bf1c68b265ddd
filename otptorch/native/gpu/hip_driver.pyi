from otptorch.native.gpu.cuda_driver import *  # noqa: F403
